"""The table of decompositions."""

from collections.abc import Callable
from typing import Any, TypeAlias

from lstmconv.ir import Node, OpTable, Replacement
from lstmconv.passes.target import Target

Decomposition: TypeAlias = Callable[[Node[Any], Target], Replacement]
"""For a node whose op or element type the target lacks. Its result is legalized in turn."""
DECOMPOSITIONS = OpTable[Decomposition]()
decomposes = DECOMPOSITIONS.register
