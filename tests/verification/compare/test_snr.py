"""Quantized models pass just above the bounds that docs/verification.md states, and fail below."""

import numpy as np
import pytest

from tests.support import normal
from tests.verification.compare.support import WHOLE_NUMBERS, codes, verified

NOISY = "q = QuantizeLinear(error, step, zero) e = DequantizeLinear(q, step, zero) z = Add(x, e)"
"""It rounds, and so is held to an SNR. An error of one size everywhere is one exact step."""
ROUNDED = "q = QuantizeLinear({}, step, zero) {} = DequantizeLinear(q, step, zero)"
SPREAD = WHOLE_NUMBERS.std()


def newly_quantized(x, error, folder, head="Max({0}, {0})", output=None, **weights):
    bodies = f"y = {head.format('x')}", f"{NOISY} y = {head.format('z')}"
    weights |= {"step": np.float32(np.abs(error).max()), "zero": np.int8(0)}
    return verified(folder, bodies, x, error, weights, output=output)


def with_head(x, error, folder, head="MatMul({}, w)"):
    """A head that hands each column on."""
    w = np.eye(x.shape[-1], dtype="float32")[::-1]
    return newly_quantized(x[:, None], np.float32(error)[..., None, :], folder, head, w=w)


def verdict_of(passes):
    return "within-bound" if passes else "different"


@pytest.mark.parametrize("snr_db", [19.9, 20.1])
def test_a_newly_quantized_model_needs_20_db(snr_db, tmp_path):
    found = newly_quantized(WHOLE_NUMBERS, SPREAD / 10 ** (snr_db / 20), tmp_path)
    assert (found.verdict, found.snr_db) == (verdict_of(snr_db > 20), pytest.approx(snr_db))
    assert [check.top_class_agreement for check in found.gates] == [None]


@pytest.mark.parametrize(
    ("columns", "small_db", "passes"), [(16, 3.2, True), (16, 2.8, False), (17, 2.8, True)]
)
def test_each_of_a_few_quantities_needs_3_db(columns, small_db, passes, tmp_path):
    x = np.repeat(WHOLE_NUMBERS[:, :1], columns, 1) * np.float32([1] + [100] * (columns - 1))
    found = with_head(x, np.full(columns, SPREAD / 10 ** (small_db / 20)), tmp_path)
    assert found.verdict == verdict_of(passes) and found.snr_db > 40


@pytest.mark.parametrize("ending", ["Add(scores, offset)", "Mul(scores, offset)"])
def test_a_head_is_found_behind_arithmetic_and_over_many_steps(ending, tmp_path):
    x = np.broadcast_to(WHOLE_NUMBERS[:, None, None] * np.float32([1] + [100] * 7), (8, 1, 17, 8))
    bodies = [
        f"{front} scores = MatMul({name}, w) y = {ending}"
        for front, name in [("", "x"), (NOISY, "z")]
    ]
    weights = {"w": np.eye(8, dtype="float32")[::-1], "offset": 1 + normal(17, 1, scale=0.01)}
    for error, verdict in [(SPREAD / 2, "within-bound"), (SPREAD, "different")]:
        weights |= {"step": np.float32(error), "zero": np.int8(0)}
        assert verified(tmp_path, bodies, x, error, weights).verdict == verdict


def test_8_bit_weights_alone_make_a_model_quantized(tmp_path):
    bodies = "y = Mul(x, w)", "narrow = DequantizeLinear(stored, step) y = Mul(x, narrow)"
    weights = {"w": np.full(8, 1.01, "float32"), "stored": np.full(8, 100, "int8")}
    found = verified(tmp_path, bodies, WHOLE_NUMBERS, 0, weights | {"step": np.float32(0.01)})
    assert (found.verdict, found.snr_db) == ("within-bound", pytest.approx(40, abs=0.5))


def test_columns_that_no_head_makes_are_judged_together(tmp_path):
    x = WHOLE_NUMBERS * np.float32([1] + [100] * 7)
    assert newly_quantized(x, 2 * SPREAD, tmp_path).verdict == "within-bound"


@pytest.mark.parametrize(
    ("snr_db", "gap", "passes"), [(10.2, 10, True), (9.8, 10, False), (10.2, 2, False)]
)
def test_steady_gaps_between_scores_count_from_10_db_on(snr_db, gap, passes, tmp_path):
    x = WHOLE_NUMBERS + np.float32(gap * np.arange(8))
    found = with_head(x, np.full(8, SPREAD / 10 ** (snr_db / 20)), tmp_path)
    assert found.verdict == verdict_of(passes)


@pytest.mark.parametrize("head", ["MatMul({}, w)", "Softmax({})"])
def test_the_share_of_calls_with_the_same_top_class_is_given(head, tmp_path):
    error = np.zeros((8, 8))
    error[:2] = -2 * (WHOLE_NUMBERS[:2] == 3)
    found = with_head(WHOLE_NUMBERS, error, tmp_path, head)
    assert [(check.output, check.top_class_agreement) for check in found.gates] == [("y", 0.75)]


@pytest.mark.parametrize("wrong", [4, 5])
def test_one_class_index_in_ten_may_differ(wrong, tmp_path):
    x = np.tile(WHOLE_NUMBERS, (5, 1))
    error = -2 * (x == 3) * (np.arange(40) < wrong)[:, None]
    found = newly_quantized(x, error, tmp_path, "ArgMax({})", "int64[1]")
    assert found.verdict == verdict_of(wrong == 4)


def quantized_already(x, error, folder, **options):
    bodies = [ROUNDED.format("x", "y"), f"z = Add(x, error) {ROUNDED.format('z', 'y')}"]
    weights = {"step": np.float32(1), "zero": np.int8(0)}
    return verified(folder, bodies, x, error, weights, **options)


@pytest.mark.parametrize(
    ("steps", "options", "verdict"),
    [
        (0, {}, "equivalent"),
        (2, {}, "within-bound"),
        (3, {}, "different"),
        (1, {"min_snr": 20}, "different"),
    ],
)
def test_an_output_that_is_rounded_may_be_off_by_two_steps(steps, options, verdict, tmp_path):
    assert quantized_already(WHOLE_NUMBERS, steps, tmp_path, **options).verdict == verdict


def behind_rounding(x, errors, folder):
    """The error is added after the rounding, where it is no number of steps."""
    bodies = [
        f"{ROUNDED.format('x', 'r')} y = {end}" for end in ("Mul(r, two)", "Sum(r, r, error)")
    ]
    weights = {"step": np.float32(1), "zero": np.int8(0), "two": np.float32(2)}
    return verified(folder, bodies, x, 2 * np.float32(errors), weights)


@pytest.mark.parametrize("snr_db", [39.9, 40.1])
def test_a_model_that_was_finely_quantized_needs_40_db(snr_db, tmp_path):
    found = behind_rounding(WHOLE_NUMBERS, SPREAD / 10 ** (snr_db / 20), tmp_path)
    assert found.verdict == verdict_of(snr_db > 40)


@pytest.mark.parametrize(("own_db", "least_db"), [(30, 21), (24, 15), (16, 10)])
@pytest.mark.parametrize("margin", [-0.2, 0.2])
def test_a_coarse_model_needs_9_db_less_than_its_own_snr(own_db, least_db, margin, tmp_path):
    x = WHOLE_NUMBERS + np.float32(SPREAD / 10 ** (own_db / 20))
    found = behind_rounding(x, SPREAD / 10 ** ((least_db + margin) / 20), tmp_path)
    assert found.verdict == verdict_of(margin > 0)
    assert "reference-noisy" not in codes(found)


@pytest.mark.parametrize("wrong", [4, 5])
def test_one_call_in_five_may_go_astray(wrong, tmp_path):
    x, errors = np.round(3 * normal(20, 8)), 50 * (np.arange(20) < wrong)[:, None]
    assert behind_rounding(x, errors, tmp_path).verdict == verdict_of(wrong == 4)


def test_no_call_with_a_nan_is_spared(tmp_path):
    ends = "y = Add(r, r)", "root = Sqrt(error) y = Sum(r, r, root)"
    bodies = [f"{ROUNDED.format('x', 'r')} {end}" for end in ends]
    x, errors = np.round(3 * normal(20, 8)), np.where(np.arange(20) == 7, -1, 0)[:, None]
    found = verified(tmp_path, bodies, x, errors, {"step": np.float32(1), "zero": np.int8(0)})
    assert found.verdict == "different"
