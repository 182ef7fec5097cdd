"""Run what lstmconv writes on older LiteRT and on other readers of ONNX. Linux only.

    python scripts/other_runtimes.py                          # everything
    python scripts/other_runtimes.py --runtime tract --corpus models --match gru
    python scripts/other_runtimes.py my.onnx                  # these models, in place of ours

The right outputs are those of the installed LiteRT and onnxruntime. It exits with 1 if any file is
wrong with no note that warned of it. The runtimes are installed under `.benchmark` on first use,
the two of TFLite with a `python3.11` from the path, or from $PYTHON311.
"""

import argparse
import hashlib
import itertools
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"
sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
from benchmarks import peers
from portability import corpus, player

import lstmconv
from lstmconv.executor import real
from lstmconv.formats.catalog import target_format
from lstmconv.ir import F16, Array, Model
from lstmconv.runtimes.catalog import MICRO
from lstmconv.verification.inputs.probes import InputGenerator, ProbeSpec
from lstmconv.verification.models import ModelUnderTest
from lstmconv.verification.runner import Runner
from tests.support import imported

CORPORA = {"models": corpus.models, "layers": corpus.layers, "operators": corpus.operators}
OUTCOMES = ("right", "refuses", "fails", "crashes", "warned", "wrong")
# Up, down, past the length at which a loop stacks in blocks, and back.
_PROBES = [
    ProbeSpec("resized", steps=steps, batch=batch, padded=batch == 3)
    for steps, batch in [(7, 2), (9, 3), (4, 1), (70, 2), (7, 2)]
]
# The largest error, as a share of the largest output. Kernels round in their own ways.
_EXACT, _HALF, _ROUNDED = 1e-4, 2e-2, 5e-2


def prepared(
    entries: Iterable[corpus.Entry], suffix: str, root: Path
) -> Iterator[tuple[str, Path]]:
    """A folder for each distinct file that lstmconv agrees to write."""
    seen = set()
    for name, write in entries:
        path = Path(tempfile.mkdtemp(dir=root), f"model{suffix}")
        try:
            notes, calls = write(path)
        except (lstmconv.UnsupportedError, lstmconv.UsageError):
            continue
        digest = hashlib.sha256(path.read_bytes()).digest()
        if digest not in seen and _record(name, path, calls):
            seen.add(digest)
            path.with_name("notes.txt").write_text("\n".join(notes).lower())
            yield name, path.parent


def _generated(model: Model) -> Iterator[corpus.Calls]:
    """Then without the ragged ones, in which axes that the model needs equal may differ."""
    probes = [InputGenerator(model).make(spec) for spec in _PROBES]
    for kept in (probes, [each for each in probes if not each.spec.padded]):
        yield [call for probe in kept for call in probe.calls]


def _record(name: str, path: Path, calls: corpus.Calls | None) -> bool:
    """Save the calls and their outputs, unless the file is not for the installed runtime."""
    model, (format_, _) = imported(path), target_format(path)
    runner = Runner.real(ModelUnderTest(name=path.name, format=format_, path=path, model=model))
    if runner.runtime is MICRO:
        return False
    for tried in [calls] if calls else _generated(model):
        calls = [[np.asarray(x, v.dtype) for x, v in zip(c, model.input_values)] for c in tried]
        (results,) = runner.run([{"calls": calls, "feedback": {}, "resets": 0}])
        if not isinstance(results, str):
            break
    if isinstance(results, str):
        if not runner.known_gap(results):
            print(f"{name} is left out, as {runner.runtime} fails: {results}", file=sys.stderr)
        return False
    types = [v.type for node in model.graph.walk() for v in (*node.operands, *node.outputs)]
    rounds = model.graph.rounds or any(each.quantization for each in types)
    share = _ROUNDED if rounds else _HALF if any(t.dtype == F16 for t in types) else _EXACT
    arrays = {f"x{n}_{k}": x for n, call in enumerate(calls) for k, x in enumerate(call)}
    for k, value in enumerate(model.output_values):
        arrays |= {f"y{n}_{k}": call[k] for n, call in enumerate(results)}
        q = value.type.quantization
        peak = max(
            np.abs(np.nan_to_num(real(call[k], value.type) * 1.0)).max(initial=0)
            for call in results
        )
        arrays[f"bound{k}"] = (
            max(share * peak / q.scale, 1) if q else share * peak * value.type.is_float
        )
    inputs, outputs = ([port.name for port in side] for side in (model.inputs, model.outputs))
    np.savez(path.parent / "calls.npz", count=len(calls), inputs=inputs, outputs=outputs, **arrays)
    return True


def outcome(folder: Path, runtime: str) -> tuple[str, str]:
    """A wrong result counts even if a later call fails."""
    calls, results, message = (
        np.load(folder / "calls.npz"),
        folder / f"{runtime}.npz",
        folder / f"{runtime}.txt",
    )
    got = np.load(results) if results.exists() else {}
    for key in (key for key in calls if key[0] == "y" and (key in got or not message.exists())):
        call, output = key[1:].split("_")
        if any(np.isnan(calls[each]).any() for each in calls if each.startswith(f"y{call}_")):
            continue  # such as a softmax with everything masked, for which no result is right
        if fault := _fault(got.get(key), calls[key], calls[f"bound{output}"]):
            warned = runtime in (folder / "notes.txt").read_text()
            return "warned" if warned else "wrong", f"output {output} of call {call} {fault}"
    kind, _, why = message.read_text().partition(" ") if message.exists() else ("right", "", "")
    return kind, why


def _fault(got: Array | None, expected: Array, bound: Array) -> str:
    if got is None:
        return "is missing"
    if np.squeeze(got).shape != np.squeeze(expected).shape:  # OpenCV pads shapes with 1s
        return f"has the shape {got.shape}, not {expected.shape}"
    ours, theirs = (each.ravel().astype(np.longdouble) for each in (got, expected))
    close = np.allclose(ours, theirs, 0, bound)
    return "" if close else f"is off by {np.abs(ours - theirs).max():.3g}, over {bound:.3g}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="*", type=Path, help="models to convert, in place of ours")
    parser.add_argument("--runtime", action="append", choices=player.RUNTIMES, help="repeatable")
    parser.add_argument("--corpus", action="append", choices=CORPORA, help="repeatable")
    parser.add_argument("--match", default="", help="only the files whose names have this")
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in")
    given = parser.parse_args()
    corpora = {name: CORPORA[name] for name in given.corpus or CORPORA}
    corpora = {"given": lambda: corpus.models(given.sources)} if given.sources else corpora
    counts: dict[tuple[str, str], Counter[str]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        (root := given.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        for title, suffix in itertools.product(corpora, (".tflite", ".onnx")):
            chosen = given.runtime or player.RUNTIMES
            runtimes = [name for name in chosen if player.RUNTIMES[name][1] == suffix]
            entries = (each for each in corpora[title]() if given.match in each[0])
            files = dict(prepared(entries, suffix, root)) if runtimes else {}
            for runtime in runtimes:
                counts[runtime, title] = _survey(runtime, files, bool(given.keep))
    print(f"\n| Runtime | Files | {' | '.join(map(str.title, OUTCOMES))} |\n{'| --- ' * 8}|")
    for (runtime, title), count in sorted(counts.items()):
        cells = " | ".join(str(count[each]) for each in OUTCOMES)
        print(f"| {runtime} | {count.total()} {title} | {cells} |")
    return int(any(count["wrong"] for count in counts.values()))


def _survey(runtime: str, files: dict[str, Path], kept: bool) -> Counter[str]:
    """Print each file that is not right."""
    command = [peers.program(player.RUNTIMES[runtime][0]), player.__file__, runtime]
    subprocess.run(command, input="\n".join(map(str, files.values())), text=True, check=True)
    outcomes = {name: outcome(folder, runtime) for name, folder in files.items()}
    for name, (kind, why) in outcomes.items():
        if kind != "right":
            place = f" ({files[name]})" if kept else ""
            print(f"{runtime} {kind}: {name}{place}: {why[:300]}", flush=True)
    return Counter(kind for kind, _ in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
