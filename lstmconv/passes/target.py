"""What a target supports natively, as data. Legalization, `inspect` and the docs all read this."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import DType, Model, Node, Op, OpTable, Value
from lstmconv.ir.rewrite import Rule
from lstmconv.ops import Bidirectional
from lstmconv.ops.quantized import Quantized
from lstmconv.ops.recurrent import (
    Lstm,
    Operands,
    Recurrent,
)
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.kernels import ElementType, Kernel, Unsupported

Form = Literal["auto", "fused", "loop", "unrolled", "fastest"]


Pair = Callable[[Node[Recurrent], Node[Recurrent]], bool]


@dataclass(frozen=True, kw_only=True)
class Integers:
    """How a target computes in integers."""

    unsupported_reason: Callable[[Lstm, Operands[Value], DType], str] = lambda op, o, dtype: ""
    """Why its integer LSTM operator cannot run a layer, although it has the layer's features."""
    int16: bool = True
    hybrid: bool = False
    """Dense layers and convolutions can round a float input as it arrives."""
    per_channel: bool = True
    """Each row of a dense layer's weights may have its own scale."""
    other_cells: Literal["floats", "unrolled", "loop"] = "floats"
    """What becomes of a cell with no integer operator. Loops compute in 16 bits."""
    stateful_unsupported_reason: str = ""
    """Why its integer LSTM operator must start from zeros and keep no state, if it must."""


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    cells: Mapping[type[Recurrent], frozenset[Feature]]
    """The ops that have an operator here, and the features that each operator takes."""
    kernels: OpTable[Kernel]
    """The other ops that it runs. An integer op is listed as its float op, on quantized types."""
    substitutes: Mapping[DType, DType | None] = field(default_factory=dict)
    """Element types that it lacks altogether, each with its stand-in if one will do."""
    preparations: Sequence[Callable[[Model, Diagnostics], Model]] = ()
    """Its own passes, which run first."""
    lowerings: Sequence[Rule] = ()
    """They put its own operators in the place of nodes that it supports."""
    integer_lowerings: Sequence[Rule] = ()
    """Likewise, once integer ops have been fused."""
    pairs: Pair = lambda forward, backward: False
    """Whether one operator can run these two directions, with their auxiliary input."""
    merges: Pair = lambda forward, backward: True
    """Whether that operator can also join the two output sequences."""
    loops: bool = True
    low_memory: bool = False
    """Its loops are to save memory rather than time."""
    whiles: bool = False
    """Even without `loops`, a loop that ends on a condition is kept."""
    branches: bool = True
    dynamic_shapes: bool = True
    data_batches: bool = True
    """A recurrent operator's batch may depend on the data."""
    hidden_state: bool = False
    float16_weights: bool = True
    integers: Integers = field(default_factory=Integers)
    absorbs_projection: bool = False
    """Multiply a projection into the other weights, which is exact but cannot be undone."""

    def unsupported(self, node: Node[Any]) -> Unsupported | None:
        """Why it cannot run a node. Recurrent ops are judged by `cells`, before this is asked."""
        if isinstance(node.op, Recurrent | Bidirectional):
            return None
        if isinstance(node.op, Quantized) and node.op.inner:
            node = Node(node.op.inner, node.inputs, [node.output.type])
        kernel = self.kernels.find(node.op)
        return kernel.unsupported(node) if kernel else Unsupported("op")

    def supports(self, node: Node[Any]) -> bool:
        return self.unsupported(node) is None

    def has(self, op: Op, dtype: DType) -> bool:
        """Whether it has a kernel for this op on plain tensors of this type."""
        kernel = self.kernels.find(op)
        return bool(kernel and kernel.takes(ElementType(dtype)))
