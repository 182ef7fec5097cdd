"""Every op, in every element type, is right in C or is a known gap."""

import shutil
import subprocess

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.formats.c.target import STANDALONE
from lstmconv.ir import F16, F32, I8, I16, I32, I64, Quantization, TensorType, Value
from lstmconv.passes.kernels import ELEMENT_TYPES
from lstmconv.passes.retype import uses_dtype
from tests.formats import test_ordinary_ops
from tests.formats.c.support import (
    HERE_AND_ON_BOARD,
    STRICT,
    assert_identical,
    executed,
    executed_as_c,
    model_with,
    needs_compiler,
    play_model,
)
from tests.passes.legalize.examples import EXAMPLES
from tests.passes.legalize.gaps import FIXED_SIZES, MOVE, ONLY_READ, PLAIN_QUANTIZE, Gap, known
from tests.passes.legalize.test_kernels import example, name_of
from tests.support import assert_same, legalized, normal

pytestmark = needs_compiler
WIDE = Gap(
    "only a bias is quantized so widely",
    "qi32 qi64",
    but=f"{ONLY_READ}, {MOVE}, Pad *, TopK*, Where",
)
GAPS = {"c": [FIXED_SIZES, PLAIN_QUANTIZE, WIDE]}
USUAL_TYPES = "f32", "i32", "bool", "qi8", "qi16"
GROUPS = 12
"""Examples share a program, as most of a test's time goes into linking."""


def written_examples(key, types):
    for short in types:
        made = example(key, ELEMENT_TYPES[short], 3)
        if made and not uses_dtype(made[0], F16):
            gap = known(GAPS, "c", name_of(key), short, 3)
            try:
                legalized(made[0], STANDALONE)
            except UnsupportedError:
                assert gap, f"{name_of(key)} in {short} is refused"
            else:
                assert not gap, f"{name_of(key)} in {short} is no gap now"
                yield f"{name_of(key)} in {short}", *made


@pytest.mark.parametrize("group", range(GROUPS))
def test_an_op_is_right_in_every_type(group, thorough, tmp_path):
    keys, types = [*EXAMPLES][group::GROUPS], ELEMENT_TYPES if thorough else USUAL_TYPES
    examples = [each for key in keys for each in written_examples(key, types)]
    names = [name for name, model, _ in examples for _ in model.outputs]
    model = model_with(
        [value for _, model, _ in examples for value in model.input_values],
        [value for _, model, _ in examples for value in model.output_values],
    )
    calls = [[array for _, _, arrays in examples for array in arrays]]
    (found,), (expected,) = play_model(model, calls, tmp_path), executed(model, calls)
    (exact,) = executed_as_c(model, calls)
    if shutil.which("clang"):
        subprocess.run(
            ["clang", *STRICT.split(), "-fsyntax-only", tmp_path / "m.standalone.c"], check=True
        )
    for name, value, ours, theirs, bits in zip(names, model.output_values, found, expected, exact):
        if value.type.is_float:
            np.testing.assert_allclose(ours, theirs, 2e-5, 2e-5, err_msg=name)
        else:
            steps = 0 if not value.type.quantization else 1 if value.dtype.itemsize == 1 else 4
            assert np.abs(ours.astype(object) - theirs.astype(object)).max() <= steps, name
            assert value.dtype == "uint16" or np.array_equal(ours, bits), name  # it uses floats


@pytest.mark.sampled
@pytest.mark.parametrize("graph", test_ordinary_ops.GRAPHS)
def test_an_onnx_graph_gives_what_onnxruntime_does(graph, tmp_path):
    source = test_ordinary_ops.build(tmp_path / "source.onnx", graph, "2, 4, 9")
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", require_runtime=True).verification
    assert found.verdict == "equivalent"


@pytest.mark.parametrize("dtype", [I32, I64])
def test_integer_arithmetic_is_defined_at_its_edges(dtype, tmp_path):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    edges = np.array([low, -7, -1, 0, 1, 7, high], dtype)
    a, b = Value(TensorType(dtype, (7, 1))), Value(TensorType(dtype, (7,)))
    functions = ops.add, ops.sub, ops.mul, ops.div, ops.floor_divide, ops.mod, ops.less
    results = [
        *(f(a, b) for f in functions),
        ops.neg(b),
        ops.absolute(b),
        ops.equal(b, b),
        ops.less(b, low),
    ]
    model, calls = model_with([a, b], results), [[edges[:, None], edges]]
    assert_identical(play_model(model, calls, tmp_path), executed(model, calls))


@pytest.mark.parametrize("compiler", HERE_AND_ON_BOARD)
def test_activations_keep_their_digits_and_their_nans(compiler, tmp_path):
    sizes = np.geomspace(1e-20, 80, 500)
    x = np.float32([*sizes, *-sizes, 0, 1e30, -1e30, np.inf, -np.inf, np.nan])
    given = Value(TensorType(F32, x.shape))
    functions = (
        ops.sigmoid,
        ops.tanh,
        ops.relu6,
        lambda v: ops.maximum(v, 1),
        lambda v: ops.minimum(1, v),
    )
    model = model_with([given], [f(given) for f in functions])
    (found,), (expected,) = play_model(model, [[x]], tmp_path, compiler), executed(model, [[x]])
    for ours, theirs in zip(found, expected):
        np.testing.assert_allclose(ours, theirs, 5e-7, 1e-37)


def test_floats_that_no_integer_holds_are_converted_safely(tmp_path):
    x = np.float32([np.nan, np.inf, -np.inf, 1e30, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 2.6])
    given = Value(TensorType(F32, x.shape))
    rounded = ops.Quantize(I8, Quantization.of(1, 3))(given)
    model = model_with([given], [rounded, *(ops.cast(given, each) for each in (I16, I32, I64))])
    ((stored, *casts),) = play_model(model, [[x]], tmp_path)
    assert stored.tolist() == [-128, 127, -128, 127, 1, 1, 3, 3, 5, 5, 6]
    assert [each[4:].tolist() for each in casts] == [[-2, -1, 0, 0, 1, 2, 2]] * 3


def test_a_long_sum_keeps_its_digits(tmp_path):
    x = 100 + normal(2, 150_001)
    given = Value(TensorType(F32, x.shape))
    model = model_with([given], [ops.reduce("mean", given, axes) for axes in ([1], [0, 1])])
    (found,) = play_model(model, [[x]], tmp_path)
    assert_same(found, [x.mean(1, float), x.mean(dtype=float)], 1e-6)


def test_integers_that_are_one_float_tie_for_the_maximum(tmp_path):
    x = Value(TensorType(I32, (2,), Quantization.of(0.5)))
    model = model_with([x], [ops.ArgReduce("max", 0)(ops.dequantize(x))])
    assert play_model(model, [[np.int32([2**28, 2**28 + 1])]], tmp_path) == [[0]]
