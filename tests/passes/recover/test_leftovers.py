"""A recurrent loop that stays a loop is never left so in silence."""

import pytest

import lstmconv
from lstmconv import ops
from tests.passes.recover.cells import Cell, Style, layer, looped
from tests.support import exported


class Damped(Cell):
    def __call__(self, x, state):
        h, c = super().__call__(x, state)
        return h, ops.Unary("sin")(c)


@pytest.mark.parametrize(
    ("cell", "why"),
    [
        (Cell(Style("rnn", squash=ops.Unary("sin"))), "its equations are not those"),
        (Damped(), "state is changed between"),
    ],
)
def test_it_gets_a_note_and_fused_refuses_it(cell, why, tmp_path):
    source, target = tmp_path / "m.onnx", tmp_path / "o.tflite"
    exported(layer(cell, looped), source)
    inspection = lstmconv.inspect(source)
    assert why in " ".join(inspection.notes)
    assert "native" not in {each.result for each in inspection.targets}
    assert why in " ".join(lstmconv.convert(source, target, verify=False).notes)
    with pytest.raises(lstmconv.UnsupportedError, match=why):
        lstmconv.convert(source, target, lstm="fused")
