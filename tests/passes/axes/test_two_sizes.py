"""A network that was built at one size and then resized gives what it gives if built at the other.

`python -m tests.passes.axes.test_two_sizes 2000` prints the figures of a longer run.
"""

import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

import lstmconv
from tests.passes.axes.networks import ImpossibleError, Network, sizes_for
from tests.passes.stream.stacks import WIDTH, streamed
from tests.support import OnnxRuntime, assert_same, converted, runtime

MODES = ("fixed", "dynamic", "fixed", "dynamic", "stream")
FORMS = ("auto", "auto", "loop", "unrolled")
TOLERANCE = 2e-4


def judge(seed, folder):
    """Raise `ImpossibleError` if there is no such network, and `UnsupportedError` if refused."""
    mode, (old, new) = MODES[seed % len(MODES)], sizes_for(seed)
    network = Network(seed, *old, streams=mode == "stream")
    if mode == "stream":
        new = old[0], network.stride * (new[1] + 12)
    other = Network(seed, *new, streams=mode == "stream")
    network.need(old != new)
    source = network.save(folder / "m.onnx")
    if seed % 7 == 0 and not network.has_idle_slice:  # a converter leaves no trace of that
        source = converted(source, folder / "m.tflite", lstm=FORMS[seed // 7 % len(FORMS)])
    target = folder / ("o.onnx", "o.tflite")[seed // 5 % 2]
    if mode == "stream":
        return judge_stream(network, other, source, target)
    rows = new[0] if mode == "fixed" or old[0] == new[0] else "batch"
    shapes = {"x": (rows, new[1] if mode == "fixed" else "time", WIDTH)}
    shapes |= {"n": (rows,)} if network.is_masked else {}
    session = runtime(converted(source, target, shapes=shapes))
    assert_same(session(*other.inputs()), expected(other, folder), TOLERANCE)
    for steps in (0, 1, new[1] + 1, new[1] + 2) if mode == "dynamic" else ():
        with suppress(ImpossibleError):
            judge_call(session, Network(seed, new[0], steps), folder)
    return None


def expected(network, folder):
    session = OnnxRuntime(network.save(folder / "other.onnx"), checked=False)
    return session(*network.inputs())


def judge_call(session, network, folder):
    """On an empty sequence, a call may fail. It may not give other numbers."""
    # onnxruntime ends the process if a GRU has no steps.
    is_empty = network.has_empty_layer
    network.need(
        not is_empty or not (network.steps or network.has_head or isinstance(session, OnnxRuntime))
    )
    try:
        right = [np.empty((network.batch, 0, WIDTH))] if is_empty else expected(network, folder)
        found = session(*network.inputs())
    except Exception:
        network.need(network.shape[1])
        raise
    assert_same(found, right, TOLERANCE)


def judge_stream(network, other, source, target):
    frames = network.stride
    result = lstmconv.convert(source, target, stream=frames, verify=False)
    if "size-assumed" in {note.code for note in result.diagnostics}:
        network.need(network.shape[1] % frames == 0)
        other = network  # the file's own length has settled a reading
    (x,), (right,) = other.inputs(), expected(other, target.parent)
    calls = streamed(runtime(target), result, x, frames, axis=1)
    if network.has_head:
        network.need(not any("look-ahead" in note for note in result.notes))
        assert_same(calls[-1:], [right], TOLERANCE)
    else:
        found = np.concatenate(calls, 1)[:, result.delay :]
        count = min(found.shape[1], right.shape[1])
        assert_same([found[:, :count]], [right[:, :count]], TOLERANCE)


def verdicts(count, folder, first=0):
    """Yield the seed and the verdict of each of `count` resizes that are possible."""
    for seed in range(first, first + 10 * count):
        try:
            judge(seed, folder)
            verdict = "right"
        except ImpossibleError:
            continue
        except lstmconv.UnsupportedError as error:
            verdict = f"refused: {error.problems[0].why}"
        except Exception as error:  # noqa: BLE001 (the runtimes raise many kinds)
            verdict = f"wrong: {type(error).__name__} {' '.join(str(error).split())[:200]}"
        yield seed, verdict
        if not (count := count - 1):
            return


def test_none_is_wrong_and_few_are_refused(thorough, tmp_path):
    found = dict(verdicts(500 if thorough else 120, tmp_path))
    assert not {seed: text for seed, text in found.items() if text.startswith("wrong")}
    assert sum(text != "right" for text in found.values()) <= 0.15 * len(found)


if __name__ == "__main__":
    totals = Counter()
    with tempfile.TemporaryDirectory() as name:
        for seed, verdict in verdicts(int(sys.argv[1]), Path(name), *map(int, sys.argv[2:])):
            totals[MODES[seed % len(MODES)], verdict.partition(":")[0]] += 1
            if verdict != "right":
                print(seed, verdict, flush=True)
    print(*(f"{mode} {verdict}: {n}" for (mode, verdict), n in sorted(totals.items())), sep="\n")
