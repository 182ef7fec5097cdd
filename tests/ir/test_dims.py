import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lstmconv.errors import InvalidModelError
from lstmconv.ir import Symbol, dims

A, B = Symbol("a"), Symbol("b")
a, b = A.dim, B.dim


def test_formulas_cancel():
    assert (a * b * 6) // (b * 2) == 3 * a
    assert (a + 1) * (a - 1) - a * a == -1
    assert dims.divide((a + 2) * 12, a + 2) == 12
    assert dims.divide(a * 3, 2) is None


def test_an_axis_may_be_empty():
    assert dims.substitute(dims.minimum(a, 1), {A: 0}) == 0
    assert dims.if_filled(dims.minimum(a, 1), 2 * a) == 1
    assert dims.if_filled(dims.minimum(a, 1), a + b) != 1


def test_a_counter_is_below_its_trips_only_inside_its_loop():
    counter = dims.LoopCounter("t")
    with dims.counting(counter, a // 8):
        assert dims.minimum(8 * counter.dim + 8, a) == 8 * counter.dim + 8
        assert not dims.at_least(a, 8 * counter.dim + 9)
    assert not dims.at_least(a, counter.dim)


@pytest.mark.parametrize(("m", "n", "size"), [(1, 5, 5), (5, 1, 5), (1, 0, 0), (4, 4, 4)])
def test_either_axis_of_a_broadcast_may_be_one(m, n, size):
    assert dims.substitute(dims.broadcast((a,), (b,))[0], {A: m, B: n}) == size


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 50), st.integers(1, 50), st.integers(1, 7))
def test_substituting_agrees_with_integer_arithmetic(m, n, stride):
    formula = dims.maximum((a + 2 * b - 3) // stride + 1, b) * dims.minimum(a, 5)
    expected = max((m + 2 * n - 3) // stride + 1, n) * min(m, 5)
    assert dims.substitute(formula, {A: m, B: n}) == expected
    assert dims.lower_bound(formula) <= expected
    assert dims.at_least((a + stride - 1) // stride * stride, a)
    assert dims.at_least(a // stride * stride, a) == (stride == 1)


@pytest.mark.parametrize(("left", "right", "symbol", "size"), [(a, b, B, a), (42 * a, 84, A, 2)])
def test_unifying_reports_the_size_that_is_implied(left, right, symbol, size):
    with pytest.raises(dims.ImpliedSizeError) as caught:
        dims.unify(left, right, "why")
    assert (caught.value.symbol, caught.value.size) == (symbol, size)


def test_unifying_rejects_what_cannot_be_equal_and_trusts_what_may_be():
    with pytest.raises(InvalidModelError, match="why"):
        dims.unify(a + 1, a, "why")
    assert dims.unify(a * b, a * (b // 5) * 5, "why") == a * b
