"""The table of decompositions."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from lstmconv.ir import Node, OpKey, OpTable, Replacement
from lstmconv.passes.target import Target

Decomposition: TypeAlias = Callable[[Node[Any], Target], Replacement]
"""Rewrites a node whose op or element type the target lacks. Its result is legalized in turn."""
DECOMPOSITIONS = OpTable[Decomposition]()
decomposes = DECOMPOSITIONS.register
Rewrite = TypeVar("Rewrite", bound=Callable[[Node[Any]], Replacement])


def always_decomposes(*keys: OpKey) -> Callable[[Rewrite], Rewrite]:
    """Register a decomposition that needs no target, and so can also be a condition's remedy."""

    def register(rewrite: Rewrite) -> Rewrite:
        decomposes(*keys)(lambda node, target: rewrite(node))
        return rewrite

    return register
