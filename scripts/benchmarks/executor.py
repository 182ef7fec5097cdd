"""The NumPy executor, through `lstmconv.run` on a loaded model."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from onnx.reference import ReferenceEvaluator

import lstmconv
from benchmarks.measuring import Row, label, milliseconds
from benchmarks.models import SIZES, on_onnxruntime, random, stacked_lstm


def measure(folder: Path) -> Iterator[Row]:
    for sizes in SIZES:
        batch, steps, inputs, units = sizes
        path, x = stacked_lstm(folder / "m.onnx", *sizes), random(steps, batch, inputs)
        if units <= 128:
            name, peer = (
                "`onnx.reference`",
                partial(ReferenceEvaluator(str(path)).run, None, {"x0": x}),
            )
        else:
            name, peer = "onnxruntime", on_onnxruntime(path, x)
        times = milliseconds({"ours": partial(lstmconv.run, lstmconv.load(path), x), "peer": peer})
        yield Row(label(sizes), times["ours"], times["peer"], "ms", name)
