"""Lowers a legal model to the few ops that the writer has rules for.

Verification matches the legal model, in which layers are whole. This last step is checked by
running the compiled code.
"""

from lstmconv.formats.c.lowering import cells, floats, integers
from lstmconv.ir import Model
from lstmconv.passes.simplify import TIDY_RULES, loops, simplify


def lowered(model: Model) -> Model:
    # Tidying joins the gates' weights, and drops each sequence that nothing reads.
    steps = (cells.as_loop, loops.inline_single_trip, loops.drop_unused_values)
    model = simplify(model, (*TIDY_RULES, *steps))
    return simplify(model, (*floats.RULES, integers.in_fixed_point))
