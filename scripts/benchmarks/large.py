"""Large models with `--no-verify`, beside a copy of the same file."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import lstmconv
from benchmarks.measuring import LSTMCONV, Row, Usage, usage
from benchmarks.models import on_litert, on_onnxruntime, random, stacked_lstm

SUFFIXES = {"ONNX": ".onnx", "TFLite": ".tflite", "NNAPI": ".nnapi.json"}
UNITS = 1976  # four layers of these make 500 MB


def measure(folder: Path) -> Iterator[Row]:
    source = stacked_lstm(folder / "source.onnx", 1, 4, UNITS, UNITS, layers=4)
    megabytes = source.stat().st_size / 1e6
    for suffix in (".tflite", ".nnapi.json"):
        lstmconv.convert(source, folder / f"source{suffix}", verify=False)
    copy = afresh(folder, "/bin/cp", source, folder / "out.copy").seconds
    for (first, a), (second, b) in itertools.permutations(SUFFIXES.items(), 2):
        ours = afresh(
            folder, LSTMCONV, "convert", folder / f"source{a}", folder / f"out{b}", "--no-verify"
        )
        yield Row(f"{first} to {second}, {megabytes:.0f} MB", ours.seconds, copy, "s", "`cp`")
        yield Row("The same, peak memory", ours.megabytes, megabytes, "MB", "the file")
    for path in folder.iterdir():
        path.unlink()
    yield from over_2_gb(folder)


def afresh(folder: Path, *command: object) -> Usage:
    """The best of three runs, each with no older output and no writes pending."""
    runs = []
    for _ in range(3):
        for path in folder.glob("out.*"):
            path.unlink()
        os.sync()
        runs.append(usage(*command, repeats=1))
    return min(runs, key=lambda run: run.seconds)


def over_2_gb(folder: Path) -> Iterator[Row]:
    """There and back, with each result checked on its real runtime."""
    source, x = (
        stacked_lstm(folder / "source.onnx", 1, 4, UNITS, UNITS, layers=18),
        random(4, 1, UNITS),
    )
    weights = folder / "source.onnx.data"
    copy = usage("/bin/cp", weights, folder / "copy", repeats=1).seconds
    (folder / "copy").unlink()
    expected = on_onnxruntime(source, x)()
    for name, target, runtime in [
        ("ONNX to TFLite", folder / "there.tflite", on_litert),
        ("TFLite to ONNX", folder / "back.onnx", on_onnxruntime),
    ]:
        ours = usage(LSTMCONV, "convert", source, target, "--no-verify", repeats=1)
        np.testing.assert_allclose(runtime(target, x)(), expected, atol=1e-5)
        what = f"{name}, {weights.stat().st_size / 1e9:.2f} GB, right on its runtime"
        yield Row(what, ours.seconds, copy, "s", "`cp`")
        source = target
