"""The matrix kernels, at every remainder of their blocks and at their extremes."""

import itertools

import numpy as np
import pytest

from lstmconv import ops
from lstmconv.ir import F32, I8, I16, I32, U8, Quantization, TensorType, Value, constant
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.quantize.scales import symmetric_weights
from tests.formats.c.support import (
    CORTEX_M4,
    HERE_AND_ON_BOARD,
    OPTIMIZED,
    STRICT,
    assert_identical,
    executed,
    executed_as_c,
    model_with,
    needs_board,
    needs_compiler,
    play_model,
)
from tests.passes.quantize.support import random_stored
from tests.support import assert_same, normal

pytestmark = needs_compiler
SIZES = [
    *zip(itertools.cycle([1, 3, 4, 8, 13, 23]), [*range(1, 20), 503, 504, 505, 1100]),
    (1030, 6),
]
BUILDS = [
    *HERE_AND_ON_BOARD,
    pytest.param(f"{OPTIMIZED} -march=native", id="vectors"),
    pytest.param(f"{CORTEX_M4} -O0", id="unoptimized", marks=needs_board),
    pytest.param(
        f"arm-none-eabi-gcc -mcpu=cortex-m3 -mthumb -Os {STRICT}", id="cortex-m3", marks=needs_board
    ),
]


@pytest.mark.parametrize("compiler", BUILDS)
def test_float_products(compiler, tmp_path):
    calls = [[normal(2, columns) for _, columns in SIZES]]
    inputs = [Value(TensorType(F32, x.shape)) for x in calls[0]]
    offset = Quantization.of(0.002, 117)
    forms = itertools.cycle(
        [
            constant,
            constant,
            constant,
            lambda w: ops.dequantize(symmetric_weights(w, per_channel=True)),
            lambda w: ops.dequantize(ops.Quantize(U8, offset)(constant(w))),
        ]
    )
    results = [
        ops.dense(x, form(normal(*size, scale=0.1)), constant(normal(size[0])))
        for x, size, form in zip(inputs, SIZES, forms)
    ]
    model = model_with(inputs, results)
    assert_same(play_model(model, calls, tmp_path, compiler)[0], executed(model, calls)[0])


def integer_dense(x, weights, scale):
    steps = x.type.quantization.scale * np.array(weights.type.quantization.scales)
    bias = constant(np.round(normal(len(weights.data)) / steps), I32, Quantization.of(steps, 0, 0))
    return Quantized(ops.Dense(), ops.Quantize(x.dtype, Quantization.of(scale)))(x, weights, bias)


@pytest.mark.parametrize("compiler", BUILDS)
def test_integer_products_have_the_same_bytes_everywhere(compiler, tmp_path):
    rng, inputs, results = np.random.default_rng(0), [], []
    kinds = [(I8, Quantization.of(0.02, -9)), (I16, Quantization.of(1e-4))]
    for size, (dtype, q) in zip(SIZES, itertools.cycle([*kinds, kinds[1]])):
        inputs.append(Value(TensorType(dtype, (2, size[1]), q)))
        weights = symmetric_weights(normal(*size, scale=size[1] ** -0.5), per_channel=True)
        results.append(integer_dense(inputs[-1], weights, 2 * q.scale))
    model, calls = model_with(inputs, results), [[random_stored(rng, x.type) for x in inputs]]
    found = play_model(model, calls, tmp_path, compiler)
    assert_identical(found, executed_as_c(model, calls))
    for ours, theirs in zip(found[0], executed(model, calls)[0]):
        assert np.abs(ours.astype(int) - theirs).max() <= 1


@pytest.mark.parametrize("compiler", HERE_AND_ON_BOARD)
def test_no_sum_overflows_at_the_largest_inputs_and_weights(compiler, tmp_path):
    columns = 5000
    x = Value(TensorType(I16, (1, columns), Quantization.of(2**-15)))
    rows = np.broadcast_to(np.int8([[-128], [127], [-128], [127], [-128]]), (5, columns))
    weights = constant(rows, I8, Quantization.of(2**-7))
    result = ops.Quantize(I16, Quantization.of(0.25))
    model = model_with([x], [Quantized(ops.Dense(), result)(x, weights, None)])
    (found,) = play_model(model, [[np.full(x.shape, -32768, I16)]], tmp_path, compiler)
    assert found[0].tolist() == [[20000, -19844, 20000, -19844, 20000]]
