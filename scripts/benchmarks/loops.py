"""A GRU of dynamic length, as a loop on LiteRT and as onnxruntime's operator."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

import lstmconv
from benchmarks.measuring import Row, label, milliseconds
from benchmarks.models import gru, on_litert, on_onnxruntime, random


def measure(folder: Path) -> Iterator[Row]:
    for inputs, units in ((40, 128), (128, 128), (256, 256)):
        source = gru(folder / "m.onnx", "steps", inputs, units)
        (target,) = lstmconv.convert(source, folder / f"{inputs}.tflite").files
        for steps in (1, 10, 100, 1000):
            x = random(steps, 1, inputs)
            calls = {"ours": on_litert(target, x), "peer": on_onnxruntime(source, x)}
            assert np.allclose(calls["ours"](), calls["peer"](), atol=1e-4)
            times = milliseconds(calls, seconds=0.5)
            sizes = label((1, steps, inputs, units))
            yield Row(sizes, times["ours"], times["peer"], "ms", "onnxruntime")
