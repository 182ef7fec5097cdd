"""The executor against the real integer and hybrid kernels, on random cells."""

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.executor import Executor
from lstmconv.ir import F32, I8, I16, I32, I64, U8, Quantization, TensorType, Value, constant
from lstmconv.ops.quantized import HybridLstm, HybridRnn, IntegerLstm
from tests.quantized.support import litert, micro, model_of, operators, random_stored, read, written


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


@pytest.mark.parametrize(
    ("dtype", "profile", "runtime", "count"),
    [(I8, "litert", litert, 60), (U8, "litert", litert, 10), (I16, "micro", micro, 25)],
    ids=["int8", "uint8", "16x8"],
)
def test_integer_lstm_is_bit_exact(dtype, profile, runtime, count, tmp_path):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        model = integer_cell(rng, dtype)
        path = written(model, tmp_path / f"{seed}.tflite", profile=profile)
        assert sum("LSTM" in name for name in operators(path)) == 1
        real = runtime(path)
        for _ in range(2):
            feeds = random_feeds(rng, model)
            for ours in (model, read(path)):
                np.testing.assert_equal(Executor(ours)(feeds), real(feeds), f"seed {seed}")


def test_int8_lstm_on_micro_differs_only_by_its_activations(tmp_path):
    rng = np.random.default_rng(0)
    model = integer_cell(rng, I8, optional=False)
    feeds = random_feeds(rng, model)
    y = micro(written(model, tmp_path / "m.tflite", profile="micro"))(feeds)["y"]
    assert np.abs(y.astype(int) - Executor(model)(feeds)["y"]).max() <= 2


@pytest.mark.parametrize("rounding", ["symmetric", "asymmetric"])
@pytest.mark.parametrize("kind", [HybridLstm, HybridRnn])
def test_hybrid_rounding_is_modelled(kind, rounding, tmp_path):
    rng = np.random.default_rng(1)

    def gates(*shape):
        stored = (rng.integers(-127, 127, shape) for _ in kind.gates)
        return tuple(ops.dequantize(constant(w, I8, Quantization.of(0.004))) for w in stored)

    x = Value(TensorType(F32, (4, 2, 9)))
    biases = tuple(constant(rng.normal(size=7), F32) for _ in kind.gates)
    y, *_ = kind(rounding=rounding).on(ops.Operands(x, gates(7, 9), gates(7, 7), biases))
    path = written(model_of({"x": x}, {"y": y}), tmp_path / "m.tflite")
    feeds = {"x": rng.normal(size=x.shape).astype(F32)}
    assert "DEQUANTIZE" not in operators(path)
    np.testing.assert_allclose(
        Executor(read(path))(feeds)["y"], litert(path)(feeds)["y"], atol=1e-5
    )
