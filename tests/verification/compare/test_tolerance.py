"""Floats pass just inside the bounds that docs/verification.md states, and fail just outside."""

import numpy as np
import pytest

import lstmconv
from tests.support import normal, onnx_file

WHOLE_NUMBERS = np.float32([np.roll(np.arange(-4, 4), k) for k in range(8)])
"""Eight calls. Nothing rounds such numbers, so they do not drift."""

on_both_sides = pytest.mark.parametrize(
    ("share", "verdict"), [(0.9, "equivalent"), (1.1, "different")]
)


def codes(found):
    return {note.code for note in found.diagnostics}


def off_by(error, x, folder, dtype="float32", **options):
    """Verifies a model that gives `x + error` against one that gives `x`."""
    type_ = {"float32": "float"}.get(dtype, dtype) + str(list(x.shape[1:]))
    text = f"({type_} x, {type_} error) => ({type_} y) {{ y = %s }}"
    exact = onnx_file(folder / "exact.onnx", text % "Max(x, x)")
    near = onnx_file(folder / "near.onnx", text % "Add(x, error)")
    inputs = {"x": x.astype(dtype), "error": np.broadcast_to(error, x.shape).astype(dtype)}
    return lstmconv.verify(exact, near, inputs=inputs, **options)


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 1e-5), ("float16", 4e-3)])
@on_both_sides
def test_a_zero_may_be_off_by_atol(dtype, atol, share, verdict, tmp_path):
    error = share * atol * (WHOLE_NUMBERS == 0)
    assert off_by(error, WHOLE_NUMBERS, tmp_path, dtype).verdict == verdict


@on_both_sides
def test_a_large_number_may_be_off_by_rtol(share, verdict, tmp_path):
    x = 100 * WHOLE_NUMBERS
    assert off_by(share * 1e-4 * x, x, tmp_path).verdict == verdict


@on_both_sides
def test_an_offset_hides_no_more_than_its_rounding(share, verdict, tmp_path):
    allowed = 1e-5 + 1e-4 * 2 * 7 + 2 * 2**-23 * 1000
    assert off_by(share * allowed, 1000 + WHOLE_NUMBERS, tmp_path).verdict == verdict


@on_both_sides
def test_a_tiny_output_is_held_to_its_own_range(share, verdict, tmp_path):
    x = WHOLE_NUMBERS / 2**20
    allowed = 1e-5 * 2 * np.ptp(x)
    assert off_by(share * allowed * (x == 0), x, tmp_path).verdict == verdict


@pytest.mark.parametrize(("share", "verdict"), [(0.9, "within-bound"), (1.1, "different")])
@pytest.mark.parametrize("given", [{"atol": 0.1}, {"rtol": 0.01}, {"atol": 0.1, "rtol": 0.01}])
def test_a_given_tolerance_is_taken_as_it_is(given, share, verdict, tmp_path):
    x = 100 + WHOLE_NUMBERS
    allowed = given.get("atol", 1e-5) + given.get("rtol", 1e-4) * x
    assert off_by(share * allowed, x, tmp_path, **given).verdict == verdict


@pytest.mark.parametrize(("least", "verdict"), [(39.9, "within-bound"), (40.1, "different")])
def test_the_snr_counts_only_what_varies(least, verdict, tmp_path):
    error = WHOLE_NUMBERS.std() / 100
    found = off_by(error, WHOLE_NUMBERS + 10 * np.arange(8), tmp_path, min_snr=least)
    assert found.verdict == verdict
    assert (found.snr_db, found.max_error) == pytest.approx((40, error), rel=1e-3)
    assert [check.calls for check in found.gates] == [8]


def amid_chaos(x, error, folder):
    """The twin rounds otherwise, which changes the first four rows wholly unless they are 0."""
    text = """(float[8, 16] x, float[8, 16] error) => (float[8, 16] y) {
        angle = Mul(x, rate) sine = Sin(angle) y = %s
    }"""
    rate = np.float32([[3e6]] * 4 + [[1]] * 4)
    model = onnx_file(folder / "model.onnx", text % "Identity(sine)", rate=rate)
    twin = onnx_file(folder / "twin.onnx", text % "Add(sine, error)", rate=np.nextafter(rate, 0))
    return lstmconv.verify(model, twin, inputs={"x": x, "error": error})


def last_elements(count, size=0.01):
    return np.float32(size * (np.arange(128) >= 128 - count)).reshape(1, 8, 16)


@pytest.mark.parametrize(
    ("wrong", "verdict"),
    [(0, "equivalent"), (16, "equivalent"), (17, "different"), (64, "different")],
)
def test_beside_chaos_three_quarters_of_the_calm_elements_must_pass(wrong, verdict, tmp_path):
    found = amid_chaos(normal(1, 8, 16), last_elements(wrong), tmp_path)
    assert found.verdict == verdict
    assert ("probes-chaotic" in codes(found)) == (verdict == "equivalent")
    assert (found.max_error < 1e-5) == (verdict == "equivalent")


@pytest.mark.parametrize(("wrong", "verdict"), [(0, "equivalent"), (1, "different")])
def test_chaos_in_one_call_excuses_nothing_in_the_next(wrong, verdict, tmp_path):
    x = normal(2, 8, 16)
    x[1, :4] = 0
    error = np.concatenate([last_elements(0), last_elements(wrong)])
    assert amid_chaos(x, error, tmp_path).verdict == verdict


def test_an_output_that_is_all_chaos_does_not_pass(tmp_path):
    x = normal(1, 8, 16)
    x[:, 4:] *= 3e6
    found = amid_chaos(x, last_elements(0), tmp_path)
    assert (found.verdict, [check.calls for check in found.gates]) == ("different", [0])
