"""Models to measure, and the runtimes to call them on."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

SIZES = [(1, 28, 28, 20), (1, 100, 40, 128), (1, 100, 256, 512), (16, 100, 128, 256)]
"""Batch, steps, inputs and units."""
Call = Callable[[], np.ndarray]


def random(*shape: int, scale: float = 1) -> np.ndarray:
    return (np.random.default_rng(shape).random(shape, "float32") - 0.5) * (2 * scale)


def stacked_lstm(
    path: Path, batch: int, steps: int, inputs: int, units: int, layers: int = 1
) -> Path:
    """Time major, with nothing around the LSTM nodes but the squeeze between them."""
    nodes, weights = [], [onnx.numpy_helper.from_array(np.int64([1]), "axis")]
    for k in range(layers):
        shapes = {
            "W": (1, 4 * units, units if k else inputs),
            "R": (1, 4 * units, units),
            "B": (1, 8 * units),
        }
        for name, shape in shapes.items():
            array = random(*shape, scale=units**-0.5 * (1 + k / layers))
            weights.append(onnx.numpy_helper.from_array(array, f"{name}{k}"))
        operands = [f"x{k}", *(f"{name}{k}" for name in shapes)]
        nodes.append(onnx.helper.make_node("LSTM", operands, [f"y{k}"], hidden_size=units))
        nodes.append(onnx.helper.make_node("Squeeze", [f"y{k}", "axis"], [f"x{k + 1}"]))
    x = onnx.helper.make_tensor_value_info("x0", 1, [steps, batch, inputs])
    y = onnx.helper.make_tensor_value_info(f"x{layers}", 1, [steps, batch, units])
    graph = onnx.helper.make_graph(nodes, "stack", [x], [y])
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", 14)], ir_version=8
    )
    for tensor in weights:
        model.graph.initializer.add().CopyFrom(tensor)
    is_huge = 32 * units * units * layers > 2e9
    onnx.save(model, path, save_as_external_data=is_huge, location=f"{path.name}.data")
    return path


def on_onnxruntime(path: Path, x: np.ndarray) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feeds = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feeds)[0]


def on_litert(path: Path, x: np.ndarray) -> Call:
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    given, result = (
        interpreter.get_input_details()[0]["index"],
        interpreter.get_output_details()[0]["index"],
    )

    def call() -> np.ndarray:
        interpreter.set_tensor(given, x)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return call
