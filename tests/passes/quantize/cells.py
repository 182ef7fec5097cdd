"""Random integer LSTMs."""

import numpy as np

from lstmconv import ops
from lstmconv.ir import I8, I16, I32, I64, U8, Quantization, TensorType, Value, constant
from lstmconv.ops.quantized import IntegerLstm
from tests.passes.quantize.support import model_of, random_stored


def integer_cell(rng, dtype, optional=True):
    """Random sizes, scales, options and operands, with state in and out."""
    steps, batch, width, units = rng.integers(1, [7, 4, 40, 20]).tolist()
    steps = 1 if dtype == U8 else steps
    cifg, peephole, norm, projects = (rng.random(4) < 0.4) & (dtype == I8 and optional)
    outputs = int(rng.integers(1, 20)) if projects and not peephole else units
    time_major, levels = bool(rng.integers(2)), 2 ** (8 * dtype.itemsize)

    def activations(span):
        zero_point = rng.integers(-40, 40) if dtype == I8 else 0
        q = Quantization.of(span * rng.uniform(0.5, 1.5) / levels, zero_point)
        return Quantization.of(2**-7, 128) if dtype == U8 else q

    def weights(*shape, dtype=I8, peak=0.6):
        largest = np.iinfo(dtype).max
        q = Quantization.of(peak * rng.uniform(0.3, 2) / largest)
        return constant(rng.integers(-largest, largest, shape), dtype, q)

    def matrix(*shape):
        if dtype != U8:
            return weights(*shape)
        return constant(rng.integers(0, 256, shape), U8, Quantization.of(0.005, 121))

    def bias(size, scale):
        data = np.round(rng.normal(0, 0.5, size) / scale)
        return constant(data, I64 if dtype == I16 else I32, Quantization.of(scale))

    def gates(make, wanted=(0, 1, 2, 3)):
        return tuple(make(k) if k in wanted and (k or not cifg) else None for k in range(4))

    def scale_of(value):
        return value.type.quantization.scale

    shape = (steps, batch, width) if time_major else (batch, steps, width)
    hidden, product = activations(2), activations(2) if projects else None
    cell_scale = 2.0 ** (-11 if dtype == U8 else rng.integers(-15, -8))
    x = Value(TensorType(dtype, shape, activations(6)))
    h = Value(TensorType(dtype, (batch, outputs), hidden))
    c = Value(TensorType(I16, (batch, units), Quantization.of(cell_scale)))
    w = gates(lambda k: matrix(units, width))
    n = gates(lambda k: weights(units, dtype=I16, peak=1)) if norm else ()
    projection = weights(outputs, units) if projects else None
    operands = ops.Operands(
        x,
        w,
        gates(lambda k: matrix(units, outputs)),
        gates(
            lambda k: bias(units, scale_of(n[k]) / 1024 if norm else scale_of(x) * scale_of(w[k]))
        ),
        gates(lambda k: weights(units, dtype=I16), (0, 1, 3)) if peephole else (),
        n,
        projection=projection,
        projection_bias=projection and bias(outputs, product.scale * scale_of(projection)),
        h=h,
        c=c,
    )
    op = IntegerLstm(
        hidden=hidden,
        cell_scale=cell_scale,
        product=product,
        gate_scales=tuple(
            np.float32(rng.uniform(1e-4, 1e-3, 4) if norm else [2**-12] * 4).tolist()
        ),
        time_major=time_major,
        single_step=steps == 1,
        cell_clip=rng.choice([None, 0.7, 10]) if dtype != U8 else None,
        projection_clip=rng.choice([None, 0.5]) if projects else None,
    )
    return model_of({"x": x, "h": h, "c": c}, dict(zip(("y", "hn", "cn"), op.on(operands))))


def random_feeds(rng, model):
    return {p.name: random_stored(rng, v.type) for p, v in zip(model.inputs, model.input_values)}
