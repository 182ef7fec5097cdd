"""What a target supports natively, as data. The planner, the legalizer and the docs read this."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import Dim, DType, Model, Node, Op, OpTable, Value
from lstmconv.ir.rewrite import Rule
from lstmconv.ops import Bidirectional
from lstmconv.ops.quantized import CELLS_16X8, IntegerLstm, Quantized
from lstmconv.ops.recurrent import Operands, Recurrent
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.kernels import ElementType, Kernel, Unsupported
from lstmconv.passes.plan import Plan

Remedy = Callable[[Node[Any], Sequence[Value]], Value]
"""Computes a node on these operands, so that NaN and infinity come out as they should."""
Pair = Callable[[Node[Recurrent], Node[Recurrent]], bool]


@dataclass(frozen=True, kw_only=True)
class Integers:
    """How a target computes in integers."""

    unsupported_reason: Callable[[Any, Operands[Value], DType], str] = lambda op, o, dtype: ""
    """This says why its integer operator cannot run a layer whose features it has."""
    stateful_unsupported_reason: str = ""
    """This says why that operator must start from zeros and keep no state, if it must."""
    symmetric_output: bool = False
    """That operator's output must have no zero point."""
    int16: bool = True
    floats: bool = True
    """A layer that integers serve badly may be raised to floats."""
    hybrid: bool = False
    """Dense layers and convolutions can round a float input as it arrives."""
    whole_hybrid: Callable[[Node[Any]], str] | None = None
    """If set, hybrid operators fit one scale to their whole input. It says why a node gets none."""
    per_channel: bool = True
    """Each row of a dense layer's weights may have its own scale."""
    scales_unlike_rows: bool = False
    """Without `per_channel`, an integer dense layer still may, at a price in flash and RAM."""
    other_cells: Literal["floats", "unrolled", "loop"] = "floats"
    """A layer with no integer operator becomes this. Loops compute in 16 bits."""
    max_unrolled_steps: float = math.inf
    """If a model's layers have more steps than this in all, they are loops and not unrolled."""


_SHORTEST_BLOCK, _LONGEST_BLOCK = 4, 32


class Unrolling(NamedTuple):
    """Up to these sizes, unrolled steps serve a target better than a loop."""

    steps: int = 1
    weight_bytes: float = math.inf
    """Runtimes pack the weights again for each step. This bounds all those copies."""
    block_bytes: int = 0
    """A loop takes several steps in each trip, if their copies of the weights fit in this."""

    def block(self, steps: Dim, weight_bytes: int) -> int:
        """Return the number of steps in each trip of a layer's loop. It divides the length."""
        most = min(self.block_bytes // weight_bytes, _LONGEST_BLOCK)
        sizes = range(_SHORTEST_BLOCK, most + 1)
        return max((n for n in sizes if isinstance(steps, int) and steps % n == 0), default=1)

    def takes(self, steps: Dim, weight_bytes: int) -> bool:
        if not isinstance(steps, int) or steps <= 1:
            return steps == 1
        return steps <= self.steps and steps * weight_bytes <= self.weight_bytes


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    cells: Mapping[type[Recurrent], frozenset[Feature]]
    """These recurrent ops have an operator, which takes these features."""
    kernels: OpTable[Kernel]
    """It runs these other ops. An integer op is listed as its float op, on quantized types."""
    accelerator: OpTable[Kernel] = field(default_factory=OpTable)
    """An accelerator limits these ops further. It loads no file that has a recurrent operator."""
    unrun_cell_types: frozenset[DType] = frozenset()
    """The format has those recurrent operators in these types, and its runtime does not."""
    substitutes: Mapping[DType, DType | None] = field(default_factory=dict)
    """It lacks these element types altogether. Each has a substitute, if one will do."""
    loses_nan: OpTable[Remedy] = field(default_factory=OpTable)
    """Its kernels for these ops may lose a NaN. Each remedy keeps infinities too."""
    loses_infinity: OpTable[Remedy] = field(default_factory=OpTable)
    """Its kernels for these ops may give a number for an infinity."""
    preparations: Sequence[Callable[[Model, Diagnostics], Model]] = ()
    """These passes of its own run first."""
    lowerings: Sequence[Rule] = ()
    """These put its own operators in the place of nodes that it supports."""
    integer_lowerings: Sequence[Rule] = ()
    """These do the same, once integer ops have been fused."""
    pairs: Pair = lambda forward, backward: False
    """This says whether one operator can run two directions, with their auxiliary input."""
    merges: Pair = lambda forward, backward: True
    """This says whether that operator can also join the two output sequences."""
    loops: bool = True
    unrolling: Unrolling = field(default_factory=Unrolling)
    written_steps: int = sys.maxsize
    """An unrolled layer repeats its last result after so many steps. Only trials lower this."""
    low_memory: bool = False
    """Its loops are to save memory rather than time."""
    whiles: bool = False
    """Even without `loops`, a loop that ends on a condition is kept."""
    branches: bool = True
    dynamic_shapes: bool = True
    data_batches: bool = True
    """A recurrent operator's batch may depend on the data."""
    constant_cell_weights: bool = False
    """A float recurrent operator takes no weights that are computed, or expanded from int8."""
    hidden_state: bool = False
    hides_stream_state: bool = False
    """The state that a stream adds stays inside, unless the user asks for ports."""
    float16_weights: bool = True
    integers: Integers = field(default_factory=Integers)
    absorbs_projection: bool = False
    """A projection is multiplied into the other weights, which is exact but cannot be undone."""
    without_ops: frozenset[str] = frozenset()
    """The user says that its runtime lacks these operators of the format."""
    lacks: Callable[[Node[Any]], str] = lambda node: ""
    """This names the one of those that a node would be written with, if there is one."""

    def for_plan(self, plan: Plan) -> Self:
        is_fused = any(layer.form == "fused" for layer in plan.layers)
        return replace(self, accelerator=OpTable()) if is_fused else self

    def integer_cell(self, op: Recurrent) -> type[Recurrent] | None:
        """Return its integer operator for this kind of layer, if it has one."""
        kinds: list[type[Recurrent]] = [IntegerLstm, *CELLS_16X8.values()]
        return next((k for k in kinds if k in self.cells and k.gates == op.gates), None)

    def kept_features(self, op: Recurrent) -> frozenset[Feature]:
        """Return the features that are not to be taken out of a layer."""
        return self.cells[type(op)] | (set() if self.absorbs_projection else {Feature.PROJECTION})

    def unsupported(self, node: Node[Any]) -> Unsupported | None:
        """Say what keeps it from running a node. The plan has judged recurrent ops already."""
        if isinstance(node.op, Recurrent | Bidirectional):
            return None
        if isinstance(node.op, Quantized) and node.op.inner:
            node = Node(node.op.inner, node.inputs, [node.output.type])
        if name := self.lacks(node):
            return Unsupported("lacked", name)
        kernel = self.kernels.find(node.op)
        if not kernel:
            return Unsupported("op")
        further = self.accelerator.find(node.op)
        return kernel.unsupported(node) or (further.unsupported(node) if further else None)

    def supports(self, node: Node[Any]) -> bool:
        return self.unsupported(node) is None

    def has(self, op: Op, dtype: DType) -> bool:
        """Say whether it has a kernel for this op on plain tensors of this type."""
        kernel = self.kernels.find(op)
        return bool(kernel and kernel.takes(ElementType(dtype)))
