"""Floats pass just inside the bounds that docs/verification.md states, and fail just outside."""

import numpy as np
import pytest

import lstmconv
from lstmconv.verification.compare.tolerance import FLOAT16, FLOAT32
from tests.support import normal, onnx_file
from tests.verification.compare.support import WHOLE_NUMBERS, codes, verified

on_both_sides = pytest.mark.parametrize(
    ("share", "verdict"), [(0.9, "equivalent"), (1.1, "different")]
)


def off_by(error, x, folder, dtype="float32", **options):
    bodies = "y = Max(x, x)", "y = Add(x, error)"
    return verified(folder, bodies, x.astype(dtype), error, **options)


@on_both_sides
@pytest.mark.parametrize(("dtype", "atol"), [("float32", 1e-5), ("float16", 4e-3)])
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


@pytest.mark.parametrize(("error", "verdict"), [(1e-4, "equivalent"), (2e-4, "different")])
def test_a_small_result_may_drift_by_the_rounding_of_its_large_parts(error, verdict, tmp_path):
    bodies = "high = Add(x, k) same = Abs(high) y = Sub(same, k)", "y = Add(x, error)"
    x = WHOLE_NUMBERS / 16 + np.float32(2**-7)
    assert verified(tmp_path, bodies, x, error, {"k": np.float32(300)}).verdict == verdict


@pytest.mark.parametrize(("error", "verdict"), [(1e-4, "equivalent"), (1e-3, "different")])
def test_a_result_may_drift_by_the_rounding_of_its_input(error, verdict, tmp_path):
    bodies = "y = Sin(x)", "sine = Sin(x) y = Add(sine, error)"
    assert verified(tmp_path, bodies, WHOLE_NUMBERS + 1000.5, error).verdict == verdict


@pytest.mark.parametrize(("share", "verdict"), [(0.7, "equivalent"), (1.5, "different")])
@pytest.mark.parametrize(("dtype", "noise"), [("float32", 2**-17), ("float16", 2**-8)])
def test_a_result_may_drift_by_noise_on_its_weights(dtype, noise, share, verdict, tmp_path):
    """Each result is 20.5 times a number less 19.5 times that number."""
    bodies = "y = MatMul(x, w)", "product = MatMul(x, w) y = Add(product, error)"
    w = np.zeros((8, 8), dtype)
    w[:2] = [[20.5], [-19.5]]
    x = np.repeat(WHOLE_NUMBERS[:, :1], 8, 1).astype(dtype)
    assert verified(tmp_path, bodies, x, share * 40 * noise * x, {"w": w}).verdict == verdict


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
    assert found.max_error == 0


def test_chaos_that_both_models_share_is_compared(tmp_path):
    found = verified(tmp_path, ["y = Sin(x)"] * 2, normal(2, 8, scale=3e6), 0)
    assert found.verdict == "equivalent" and "probes-chaotic" not in codes(found)


@pytest.mark.parametrize("steps", [1, 512, 1024, 5000])
@pytest.mark.parametrize("variation", [0, 0.1, 3, 1e4])
@pytest.mark.parametrize(
    ("tolerance", "atol", "rtol", "rounding"),
    [(FLOAT32, 1e-5, 1e-4, 2**-23), (FLOAT16, 4e-3, 4e-3, 2**-11)],
    ids=["float32", "float16"],
)
def test_the_formula_is_the_manuals(tolerance, atol, rtol, rounding, variation, steps):
    size, v = np.array([0.01, 1, 50]), 2 * variation
    relative = (rtol + min(steps, 1024) * rounding) * np.minimum(v, size)
    expected = atol * min(v, 1) + relative + 2 * rounding * size
    underflow = 2**-23 if tolerance is FLOAT16 else 2**-120
    np.testing.assert_allclose(tolerance.allowed(-size, steps, variation), expected + underflow)
