"""`--expected` settles a resize only with outputs that tell its readings apart."""

import numpy as np
import pytest

import lstmconv
from lstmconv.errors import AmbiguousSizeError
from tests.support import OnnxRuntime, assert_same, normal, onnx_file

WEIGHTS = {"w": normal(1, 16, 3), "r": normal(1, 16, 4)}
SHAPES = {"x": ("time", 2, 3)}


def mean(folder, steps, divisor=None):
    text = f"""(float[{steps},2,3] x) => (float[1,1,2,4] z) {{
        y = LSTM<hidden_size=4>(x, w, r) sum = ReduceSum(y, axes) z = Div(sum, n) }}"""
    n = np.float32(divisor or steps)
    return onnx_file(folder / f"mean{steps}.onnx", text, n=n, axes=[0], **WEIGHTS)


def shifted(folder, steps):
    """At one step, the shift could be the first row of a table, which no resize can extend."""
    text = f"""(float[{steps},2,3] x) => (float[{steps},1,2,4] y) {{
        a = Add(x, shift) y = LSTM<hidden_size=4>(a, w, r) }}"""
    return onnx_file(folder / f"shifted{steps}.onnx", text, shift=normal(1, 1, 3), **WEIGHTS)


def settled(source, network, steps):
    x = normal(steps, 2, 3)
    options = {"shapes": SHAPES, "inputs": x, "expected": OnnxRuntime(network)(x)[0]}
    return lstmconv.convert(source, source.with_name("out.onnx"), **options)


@pytest.mark.parametrize(("divisor", "reading"), [(None, "scales"), (10, "fixed")])
def test_outputs_at_a_new_size_choose_the_reading(divisor, reading, tmp_path):
    result = settled(mean(tmp_path, 10), mean(tmp_path, 5, divisor), 5)
    assert any(f"'{reading}'}} is the reading" in note for note in result.notes)
    x = normal(7, 2, 3)
    assert_same(OnnxRuntime(result.files[0])(x), OnnxRuntime(mean(tmp_path, 7, divisor))(x))


def test_outputs_at_a_new_size_confirm_the_only_reading_that_can_be_built(tmp_path):
    result = settled(shifted(tmp_path, 1), shifted(tmp_path, 5), 5)
    assert result.verification.verdict == "equivalent"


@pytest.mark.parametrize(("network", "steps"), [(mean, 10), (shifted, 1)])
def test_outputs_at_the_old_size_settle_nothing(network, steps, tmp_path):
    source = network(tmp_path, steps)
    with pytest.raises(AmbiguousSizeError):
        settled(source, source, steps)


def test_a_function_that_takes_only_the_old_size_settles_nothing(tmp_path):
    source = shifted(tmp_path, 1)
    with pytest.raises(AmbiguousSizeError):
        lstmconv.convert(source, format="onnx", shapes=SHAPES, expected=OnnxRuntime(source))
