"""Whole processes on small models."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks import peers
from benchmarks.measuring import FIXTURES, LSTMCONV, Row, usage
from benchmarks.models import many_branches


def measure(folder: Path) -> Iterator[Row]:
    source = shutil.copy(FIXTURES / "pytorch_last_step.onnx", folder)  # onnx2tf may rewrite it
    ours = usage(LSTMCONV, "convert", source, folder / "m.tflite", repeats=7)
    theirs = usage(peers.program("onnx2tf", "onnx2tf"), "-i", source, "-o", folder, folder=folder)
    yield Row("ONNX to TFLite, verified", ours.seconds, theirs.seconds, "s", "onnx2tf")
    yield Row("The same, peak memory", ours.megabytes, theirs.megabytes, "MB", "onnx2tf")

    large = many_branches(folder / "large.onnx")
    whole = usage(LSTMCONV, "convert", large, folder / "m.tflite")
    yield Row("1,000 nodes, verified", whole.seconds, ours.seconds, "s", "the small model")
    for name, model, converted in (("small model", source, ours), ("1,000 nodes", large, whole)):
        seen = usage(LSTMCONV, "inspect", model, repeats=7)
        yield Row(f"`inspect`, {name}", seen.seconds, converted.seconds, "s", "`convert`")

    source = FIXTURES / "keras3_last_step.tflite"
    ours = usage(LSTMCONV, "convert", source, folder / "m.onnx", repeats=7)
    tf2onnx = [peers.program("tf2onnx"), "-m", "tf2onnx.convert"]
    theirs = usage(*tf2onnx, "--tflite", source, "--output", folder / "peer.onnx")
    yield Row("Keras 3 TFLite to ONNX, verified", ours.seconds, theirs.seconds, "s", "tf2onnx")

    ours = usage(LSTMCONV, "--help", repeats=15)
    theirs = usage(sys.executable, "-c", "import typer", repeats=15)
    yield Row("`--help`", 1000 * ours.seconds, 1000 * theirs.seconds, "ms", "`import typer`")
