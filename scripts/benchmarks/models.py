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


def from_text(path: Path, graph: str, **weights: np.ndarray) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> graph {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    onnx.save(model, path)
    return path


def gru(path: Path, steps: int | str, inputs: int, units: int, every_step: bool = True) -> Path:
    outputs, shape = ("all", f"{steps}, 1, {units}") if every_step else ("rest, all", f"1, {units}")
    graph = f"""(float[{steps}, 1, {inputs}] x) => (float[{shape}] y) {{
        {outputs} = GRU<hidden_size = {units}, linear_before_reset = 1>(x, w, r, b)
        y = Squeeze(all, axis)
    }}"""
    shapes = {"w": (1, 3 * units, inputs), "r": (1, 3 * units, units), "b": (1, 6 * units)}
    weights = {name: random(*shape, scale=units**-0.5) for name, shape in shapes.items()}
    return from_text(path, graph, axis=np.int64([int(every_step)]), **weights)


def many_branches(path: Path, count: int = 125, width: int = 16) -> Path:
    """An LSTM behind residual blocks of eight nodes, with the shape arithmetic of exporters."""
    blocks = (
        f"""s{k} = Shape(x{k})  n{k} = Slice(s{k}, zero, two)  t{k} = Concat<axis = 0>(n{k}, rest)
        p{k} = MatMul(x{k}, m{k})  q{k} = Reshape(p{k}, t{k})  a{k} = Tanh(q{k})
        u{k} = Mul(a{k}, share)  x{k + 1} = Add(x{k}, u{k})"""
        for k in range(count)
    )
    graph = f"""(float[T, B, {width}] x0) => (float[T, 1, B, {width}] y) {{
        {" ".join(blocks)}  y = LSTM<hidden_size = {width}>(x{count}, w, r)
    }}"""
    matrices = random(count, width, width, scale=width**-0.5)
    weights = {f"m{k}": matrix for k, matrix in enumerate(matrices)}
    weights |= dict(zip("wr", random(2, 1, 4 * width, width, scale=width**-0.5)))
    sizes = {"zero": np.int64([0]), "two": np.int64([2]), "rest": np.int64([-1])}
    return from_text(path, graph, share=np.array(0.1, "float32"), **sizes, **weights)


def on_onnxruntime(path: Path, x: np.ndarray) -> Call:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feeds = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feeds)[0]


def on_litert(path: Path, x: np.ndarray) -> Call:
    interpreter = Interpreter(str(path), num_threads=1)
    given, result = (
        interpreter.get_input_details()[0]["index"],
        interpreter.get_output_details()[0]["index"],
    )

    interpreter.resize_tensor_input(given, x.shape)
    interpreter.allocate_tensors()

    def call() -> np.ndarray:
        interpreter.set_tensor(given, x)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return call
