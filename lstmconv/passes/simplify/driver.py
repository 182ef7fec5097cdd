"""The simplifier's rules, in the order in which they are tried."""

from collections.abc import Iterable

from lstmconv.ir import Model, Rule, rewrite
from lstmconv.passes.simplify import arithmetic, blocks, layout, loops, recurrent, slices

RULES = (
    *arithmetic.RULES,
    *slices.RULES,
    *layout.RULES,
    *loops.RULES,
    blocks.merge_blocks,
    *recurrent.RULES,
)
TIDY_RULES = (*arithmetic.TIDY_RULES, *slices.RULES, *layout.RULES)
"""These add no new kind of op and leave recurrent ops alone, so they are safe while legalizing."""


def simplify(model: Model, rules: Iterable[Rule] = RULES) -> Model:
    return model.with_graph(rewrite(model.graph, rules))


def tidy(model: Model) -> Model:
    return simplify(model, TIDY_RULES)
