import numpy as np
import pytest

from lstmconv import WriteError
from lstmconv.verification import outputs
from lstmconv.verification.compare.signal import Signal
from lstmconv.verification.outputs import Outputs
from tests.support import normal


def test_calls_come_back_as_they_went_in():
    calls = [[normal(1 + k // 700, 200, seed=k), np.array(k)] for k in range(1500)]
    held = Outputs(iter(calls))
    assert len(held) == 1500 and 3 < len(list(held.blocks(0))) < 20
    for found in (list(held), [held[k] for k in range(1500)], [*held[:3], *held[3:]]):
        assert all(
            np.array_equal(a, b) for pair in zip(calls, found, strict=True) for a, b in zip(*pair)
        )


def test_the_signal_does_not_depend_on_the_blocks():
    rows = 100 + normal(60, 2, 5).astype(float)
    signal = Signal.of(np.split(rows, [1, 25]), ("batch", 5))
    assert signal.power == pytest.approx(rows.reshape(-1, 5).var(0).mean())
    assert signal.variation.ravel() == pytest.approx(np.ptp(rows.reshape(-1, 5), 0))


def test_a_full_disk_is_named(monkeypatch):
    def fail(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(outputs.SpooledTemporaryFile, "write", fail)
    with pytest.raises(WriteError, match="No space left"):
        Outputs([[normal(3)]])
