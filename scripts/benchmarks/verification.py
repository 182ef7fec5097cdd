"""The cost of verification, beside that of release 0.1.0 from this repository's history.

$BENCHMARK_MODELS may list further large models, separated as the folders of $PATH are.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.measuring import FIXTURES, Row, Usage, usage
from benchmarks.models import from_text, many_branches, random

RELEASE, PEER = "1312c5e", "0.1.0"
WORDS, UNITS, FRAMES = 50_000, 32, 14_400


def measure(folder: Path) -> Iterator[Row]:
    archive = ["git", "archive", "-o", folder / "release.zip", RELEASE, "lstmconv"]
    subprocess.run(archive, check=True, cwd=FIXTURES.parent)
    shutil.unpack_archive(folder / "release.zip", folder / "release")

    def both(source: Path, *options: object, repeats: int = 3) -> list[Usage]:
        """Python takes the package from its working folder."""
        command = [sys.executable, "-m", "lstmconv", "convert", source, folder / "m.tflite"]
        roots = FIXTURES.parent, folder / "release"
        return [usage(*command, *options, repeats=repeats, folder=root) for root in roots]

    small = both(FIXTURES / "pytorch_last_step.onnx", repeats=7)
    yield Row("A small model", *(each.seconds for each in small), "s", PEER)
    more = filter(None, os.environ.get("BENCHMARK_MODELS", "").split(os.pathsep))
    for model in (many_branches(folder / "1,000 nodes.onnx"), *(Path(m).absolute() for m in more)):
        ratios = (a.seconds / b.seconds for a, b in zip(both(model), small))
        yield Row(f"{model.stem}, in times the small model", *ratios, "", PEER)

    wide = both(language_model(folder / "words.onnx"), repeats=1)
    yield Row(f"{WORDS:,} words, peak memory", *(each.megabytes for each in wide), "MB", PEER)

    runs = []
    for frames in (2, FRAMES):
        np.save(folder / "x.npy", random(frames, 1, 1, 6))
        runs.append(
            both(FIXTURES / "pytorch_streaming.onnx", "--inputs", folder / "x.npy", repeats=1)
        )
    seconds = (1000 * (b.seconds - a.seconds) / FRAMES for a, b in zip(*runs))
    yield Row(f"A stream of {FRAMES:,} frames, time a frame", *seconds, "ms", PEER)
    memory = (1000 * (b.megabytes - a.megabytes) / FRAMES for a, b in zip(*runs))
    yield Row("The same, memory a frame", *memory, "KB", PEER)


def language_model(path: Path) -> Path:
    graph = f"""(int64[T, B] tokens) => (float[T, 1, B, {WORDS}] scores) {{
        x = Gather(table, tokens)  y = LSTM<hidden_size = {UNITS}>(x, W, R)
        scores = MatMul(y, head)
    }}"""
    gates = {name: random(1, 4 * UNITS, UNITS, scale=0.15) for name in "WR"}
    return from_text(path, graph, table=random(WORDS, UNITS), head=random(UNITS, WORDS), **gates)
