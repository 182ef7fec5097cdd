"""Each op that can surround an LSTM, quantized and run on each real runtime."""

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.executor import Executor
from lstmconv.formats.catalog import FORMATS
from lstmconv.formats.options import ExportOptions
from lstmconv.ir import F32, I32, TensorType, Value, constant
from lstmconv.ops.quantization import real_values
from lstmconv.passes.naming import INPUTS, OUTPUTS, assign_layers, name_layers
from lstmconv.passes.plan import Plan
from lstmconv.passes.quantize.calibrated import Calibrated
from tests.passes.quantize.support import (
    litert,
    micro,
    model_of,
    operators,
    ort,
    read,
    snr,
    written,
)

SHAPE = (2, 6, 8)


def weights(*shape):
    return constant(np.random.default_rng(0).normal(0, 0.4, shape), F32)


def window(op, size, stride=1, pads=(0, 0), **options):
    return op((size,), (stride,), (1,), pads[:1], pads[1:], **options)


LAYERS = {
    "dense_relu": lambda x: ops.relu(ops.dense(x, weights(5, 8), weights(5))),
    "dense_no_bias": lambda x: ops.dense(x, weights(5, 8)),
    "conv_relu6": lambda x: ops.relu6(
        window(ops.Conv, 3, 2, (2, 0))(x, weights(4, 3, 8), weights(4))
    ),
    "depthwise": lambda x: window(ops.Conv, 3, groups=8)(x, weights(8, 3, 1), None),
    "transposed": lambda x: window(ops.ConvTranspose, 5, 2, (1, 2), groups=2)(
        x, weights(6, 5, 4), weights(6)
    ),
    "max_pool": lambda x: window(ops.Pool, 3, 2, (1, 1))(x),
    "average_pool": lambda x: window(ops.Pool, 2, 2, kind="average")(x),
    "attention": lambda x: ops.matmul(ops.Softmax(2)(ops.matmul(x, ops.move_axis(x, 1, 2))), x),
    "softmax": ops.Softmax(1),
    "gate": lambda x: ops.mul(ops.sigmoid(x), ops.sub(1, ops.tanh(x))),
    "residual": lambda x: ops.add(x, ops.relu(x)),
    "leaky_relu": lambda x: ops.prelu(x, 0.2),
    "clip": ops.Clip(-0.5, 0.75),
    "relu1": ops.relu1,
    "mean": lambda x: ops.reduce("mean", x, [1]),
    "sum": lambda x: ops.reduce("sum", x, [1]),
    "max": lambda x: ops.reduce("max", x, [1]),
    "concat": lambda x: ops.concat([x, ops.tanh(x)], 2),
    "reverse": lambda x: ops.reverse(x, 1),
    "pad": ops.Pad((0, 1, 0), (0, 2, 0), value=0.5),
    "mirror": ops.Pad((0, 1, 0), (0, 2, 0), "reflect"),
    "tile": ops.Tile((1, 2, 1)),
    "broadcast": lambda x: ops.broadcast(ops.narrow(x, 1, 0, 1), SHAPE),
    "gather": lambda x: ops.Gather(1)(x, constant([3, 0, 4], I32)),
    "where": lambda x: ops.where(constant(np.arange(8) % 3 == 0), x, ops.tanh(x)),
    "unstack": lambda x: ops.stack([ops.tanh(ops.pick(x, 0, k)) for k in range(2)], 1),
}
IN_FLOATS = {
    "log_softmax": ops.Softmax(2, log=True),
    "hard_swish": ops.Unary("hard_swish"),
    "prelu": lambda x: ops.prelu(x, weights(8)),
    "min": lambda x: ops.reduce("min", x, [1]),
    "exp": ops.exp,
}
"""With one type or on one runtime at least."""
ROUTES = {
    "litert": ("m.tflite", "litert", litert),
    "micro": ("m.tflite", "micro", micro),
    "onnx": ("m.onnx", "litert", ort),
    "nnapi": ("m.nnapi.json", "litert", lambda path: Executor(read(path))),
}


@pytest.mark.parametrize("name", LAYERS | IN_FLOATS)
@pytest.mark.parametrize(
    ("route", "precision"),
    [(r, p) for r in ROUTES for p in ("int8", "int16x8") if (r, p) != ("nnapi", "int16x8")],
)
def test_layer(name, route, precision, tmp_path):
    file, profile, runtime = ROUTES[route]
    x = Value(TensorType(F32, SHAPE))
    model = model_of({"x": x}, {"y": (LAYERS | IN_FLOATS)[name](x)})
    samples = np.random.default_rng(1).uniform(-2, 2, (8, *SHAPE)).astype(F32)
    target = FORMATS[file.split(".")[1]].profile(ExportOptions(profile=profile))
    runs = [[{"x": each} for each in samples]]
    name_layers(model.graph)
    layers = [*assign_layers(model.graph).values(), INPUTS, OUTPUTS]
    plan = Plan(precisions=dict.fromkeys(layers, precision))
    integer = Calibrated(model, target, plan, runs, False, Diagnostics()).quantized(plan)
    path = written(integer, tmp_path / file, profile=profile)

    (given,), (result,) = integer.input_values, integer.output_values
    stored = ops.Quantize(given.dtype, given.type.quantization)(constant(samples[0])).data
    got = real_values(runtime(path)({"x": stored})["y"], result.type.quantization)
    assert snr(Executor(model)({"x": samples[0]})["y"], got) > 25
    if route in ("litert", "micro") and name in LAYERS and precision == "int8":
        assert "DEQUANTIZE" not in operators(path)
