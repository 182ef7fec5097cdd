"""The types in which a target declares which non-recurrent nodes it supports."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lstmconv.ir import DType, Node, Replacement, Value
from lstmconv.ops import Cast


class ElementType(NamedTuple):
    dtype: DType
    quantized: bool = False

    @classmethod
    def of(cls, value: Value) -> ElementType:
        return cls(value.dtype, value.type.quantization is not None)

    def __str__(self) -> str:
        return f"quantized {self.dtype}" if self.quantized else str(self.dtype)


_PLAIN = {
    "f16": "float16", "f32": "float32", "f64": "float64", "bool": "bool", "i8": "int8",
    "u8": "uint8", "i16": "int16", "u16": "uint16", "i32": "int32", "i64": "int64",
}  # fmt: skip
ELEMENT_TYPES = {
    **{name: ElementType(np.dtype(dtype)) for name, dtype in _PLAIN.items()},
    **{
        f"q{name}": ElementType(np.dtype(_PLAIN[name]), quantized=True)
        for name in ("i8", "u8", "i16", "u16", "i32", "i64")
    },
}
"""Maps short names to element types. The names of quantized types start with q."""
TYPE_NAMES = {type_: name for name, type_ in ELEMENT_TYPES.items()}
ANY = " ".join(ELEMENT_TYPES)


@dataclass(frozen=True)
class Condition:
    """A further requirement of a kernel, with a rewrite for the nodes that do not meet it."""

    text: str
    holds: Callable[[Node[Any]], object]
    remedy: Callable[[Node[Any]], Replacement] = lambda node: None


@dataclass(frozen=True)
class Kernel:
    """Describes the nodes that one runtime's kernel for an op accepts."""

    types: str
    """Lists the short names of the element types that the data operands may have."""
    rank: int | None = None
    operands: int | None = None
    outputs: str = ANY
    """Lists the element types that an op which converts types can produce."""
    when: tuple[Condition, ...] = ()
    otherwise: Kernel | None = None
    """This further kernel is tried for the nodes that the first does not accept."""

    def takes(self, type_: ElementType) -> bool:
        return TYPE_NAMES[type_] in self.types.split()

    def unsupported(self, node: Node[Any]) -> Unsupported | None:
        unsupported = self._own_unsupported(node)
        if unsupported and self.otherwise and not self.otherwise.unsupported(node):
            return None
        return unsupported

    def _own_unsupported(self, node: Node[Any]) -> Unsupported | None:
        given, made = element_type(node), ElementType.of(node.output)
        if not self.takes(given):
            return Unsupported("type", f"of {given}", self)
        if TYPE_NAMES[made] not in self.outputs.split():
            return Unsupported("type", f"from {given} to {made}", self)
        for condition in self.when:
            if not condition.holds(node):
                return Unsupported("condition", f"unless {condition.text}", self, condition)
        if self.rank and any(value.rank > self.rank for value in (*node.operands, *node.outputs)):
            return Unsupported("rank", f"above rank {self.rank}", self)
        if self.operands and len(node.operands) > self.operands:
            return Unsupported("operands", f"with over {self.operands} inputs", self)
        return None


@dataclass(frozen=True)
class Unsupported:
    """The reason why a target cannot run a node."""

    kind: Literal["op", "lacked", "type", "condition", "rank", "operands"]
    text: str = ""
    kernel: Kernel = Kernel("")
    condition: Condition | None = None


def element_type(node: Node[Any]) -> ElementType:
    """Return the type that selects a node's kernel. A cast sees only the stored numbers."""
    value = next(iter(node.data_operands), node.output)
    return ElementType(value.dtype) if isinstance(node.op, Cast) else ElementType.of(value)
