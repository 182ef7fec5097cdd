from dataclasses import replace

import pytest

from lstmconv.errors import InvalidModelError
from lstmconv.ir import constant
from lstmconv.ops import Lstm, Operands
from tests.support import normal


def array(*shape):
    return constant(normal(*shape))


def gates(*shape, without=()):
    return tuple(None if gate in without else array(*shape) for gate in range(4))


PLAIN = Operands(array(7, 2, 3), gates(5, 3), gates(5, 5), gates(5))
CIFG = Operands(PLAIN.x, gates(5, 3, without=[0]), gates(5, 5, without=[0]), gates(5, without=[0]))


def test_a_projection_sets_the_width_of_h_and_not_of_c():
    projected = replace(PLAIN, projection=array(4, 5), recurrent=gates(5, 4))
    assert [value.shape for value in Lstm().on(projected)] == [(7, 2, 4), (2, 4), (2, 5)]


@pytest.mark.parametrize(
    ("operands", "message"),
    [
        (replace(PLAIN, recurrent=CIFG.recurrent), "input gate's recurrent operand is missing"),
        (replace(CIFG, bias=PLAIN.bias), "input gate's bias operand must be omitted"),
        (replace(CIFG, norm=gates(5)), "input gate's norm operand must be omitted"),
        (replace(PLAIN, peephole=gates(5, without=[2, 3])), "output gate's peephole operand is"),
        (replace(PLAIN, projection_bias=array(5)), "projection_bias needs a projection"),
        (replace(PLAIN, aux_weights=gates(5, 3)), "aux and aux_weights must come together"),
        (replace(PLAIN, c=array(2, 4)), r"the c must have shape \[2, 5\], not \[2, 4\]"),
        (replace(PLAIN, h=constant(normal(2, 5).astype("float16"))), "the h is float16"),
    ],
)
def test_an_invalid_combination_names_the_operand(operands, message):
    with pytest.raises(InvalidModelError, match=message):
        Lstm().on(operands)
