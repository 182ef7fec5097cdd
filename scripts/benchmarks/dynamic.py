"""`--quantize dynamic` on onnxruntime, beside the float model and onnxruntime's own quantizer."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnxruntime.quantization import quantize_dynamic

import lstmconv
from benchmarks.measuring import Row, label, milliseconds
from benchmarks.models import from_text, gru, on_onnxruntime, random, stacked_lstm

_LSTMS = [
    (1, 28, 28, 20),
    (1, 1, 24, 96),
    (1, 50, 48, 48),
    (1, 100, 40, 128),
    (1, 1, 256, 256),
    (1, 100, 256, 512),
    (16, 100, 128, 256),
]
_DENSE = [(1, 64, 64), (100, 256, 10), (100, 128, 128), (1, 512, 512), (100, 1024, 1024)]
"""Rows, inputs and outputs."""


def _models(path: Path) -> Iterator[tuple[str, Path, np.ndarray]]:
    for batch, steps, inputs, units in _LSTMS:
        name = f"LSTM, {label((batch, steps, inputs, units))}"
        yield name, stacked_lstm(path, batch, steps, inputs, units), random(steps, batch, inputs)
    yield f"GRU, {label((1, 1, 128, 128))}", gru(path, 1, 128, 128), random(1, 1, 128)
    for rows, inputs, outputs in _DENSE:
        graph = f"""(float[{rows}, {inputs}] x) => (float[{rows}, {outputs}] y) {{
            p = MatMul(x, w)  y = Add(p, b) }}"""
        weights = {"w": random(inputs, outputs, scale=inputs**-0.5), "b": random(outputs)}
        name = f"Dense, {rows} rows, {inputs} in, {outputs} out"
        yield name, from_text(path, graph, **weights), random(rows, inputs)


def measure(folder: Path) -> Iterator[Row]:
    logging.disable(logging.WARNING)  # the quantizer advises on each call
    for name, source, x in _models(folder / "m.onnx"):
        (ours,) = lstmconv.convert(source, folder / "ours.onnx", quantize="dynamic").files
        quantize_dynamic(source, folder / "theirs.onnx")
        files = {"ours": ours, "float": source, "quantize_dynamic": folder / "theirs.onnx"}
        times = milliseconds({k: on_onnxruntime(path, x) for k, path in files.items()}, 0.3)
        for peer in ("float", "quantize_dynamic"):
            yield Row(name, 1000 * times["ours"], 1000 * times[peer], "µs", peer)
