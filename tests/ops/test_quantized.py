"""The executor against the real integer and hybrid kernels, on random cells."""

import os

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.executor import Executor
from lstmconv.ir import F32, I8, I16, U8, Environment, Quantization, TensorType, Value, constant
from lstmconv.ops.quantized import HybridLstm, HybridRnn
from tests.passes.quantize.cells import integer_cell, random_feeds
from tests.passes.quantize.support import litert, micro, model_of, operators, read, written

not_on_windows = pytest.mark.skipif(os.name == "nt", reason="LiteRT's build rounds otherwise there")


@pytest.mark.parametrize(
    ("dtype", "profile", "runtime", "count"),
    [
        (I8, "litert", litert, 40),
        pytest.param(U8, "litert", litert, 6, marks=not_on_windows),
        (I16, "ethos-u", micro, 15),
        (I8, "ethos-u", micro, 15),
    ],
    ids=["int8", "uint8", "16x8", "int8 on Micro"],
)
def test_integer_lstm_is_bit_exact(dtype, profile, runtime, count, thorough, tmp_path):
    for seed in range(count if thorough else count // 3):
        rng = np.random.default_rng(seed)
        model = integer_cell(rng, dtype, optional=profile == "litert")
        path = written(model, tmp_path / f"{seed}.tflite", profile=profile)
        assert sum("LSTM" in name for name in operators(path)) == 1
        real, readings = runtime(path), [model, read(path)]
        for _ in range(2):
            feeds = random_feeds(rng, model)
            for ours in readings:
                executor = Executor(
                    ours, None, Environment(rounding="micro" if runtime is micro else "litert")
                )
                np.testing.assert_equal(executor(feeds), real(feeds), f"seed {seed}")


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
