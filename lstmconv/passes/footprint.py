"""Counts the memory and the arithmetic that one call of a model takes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lstmconv import ops
from lstmconv.ir import Bindings, Dim, Graph, Model, Node, OpTable, Symbol, Value, dims
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.ops.recurrent.base import present


@dataclass(frozen=True)
class Footprint:
    """What one call takes. A dynamic axis counts as 1, as does a size that the data decides."""

    weight_bytes: int
    """The constants take this much as they are stored, without their scales."""
    ram_bytes: int
    """The state and the tensors that are alive at once take this much at the peak."""
    macs: int
    """Dense layers, convolutions, matrix products and cells do so many multiply-accumulates."""


def footprint(
    model: Model, sizes: Mapping[Symbol, Dim] = {}, source: Model | None = None
) -> Footprint:
    """`sizes` are those of some dynamic axes.

    A legal model may hold operators that only its writer knows, so the arithmetic is counted on the
    `source` that it was made from.
    """
    meter, graph = _Meter(sizes), model.graph
    # Hidden state is updated in place, so it counts once and for the whole call.
    state = meter.room(before for before, _ in model.state_values)
    held = {value for pair in model.state_values for value in pair}
    ram_bytes = state + meter.peak(graph, held)
    return Footprint(_weight_bytes(graph), ram_bytes, meter.macs((source or model).graph))


def _weight_bytes(graph: Graph) -> int:
    """Constants that view the same memory are stored once."""
    arrays = (value.data for value in graph.nested_uses if value.data is not None)
    return sum(size for _, size in {(array.ctypes.data, array.nbytes) for array in arrays})


@dataclass(frozen=True)
class _Meter:
    sizes: Bindings

    def count(self, shape: Iterable[Dim]) -> int:
        return math.prod(dim if isinstance(dim, int) else self._extent(dim) for dim in shape)

    def _extent(self, dim: Dim) -> int:
        guesses = {symbol: self.sizes.get(symbol, 1) for symbol in dims.symbols_in([dim])}
        return max(dims.estimate(dim, guesses), 1)

    def room(self, values: Iterable[Value]) -> int:
        computed = (value for value in values if not ops.is_constant(value))
        return sum(self.count(value.shape) * value.dtype.itemsize for value in computed)

    def peak(self, graph: Graph, held: Collection[Value]) -> int:
        """Return the most bytes that are alive at once. The caller has room for `held`."""
        last_users = {value: node for node in graph.nodes for value in node.dependencies}
        results = {*graph.outputs}
        peak = alive = self.room(value for value in graph.inputs if value not in held)
        for node in graph.nodes:
            alive += self.room(value for value in node.outputs if value not in held)
            inside = (self.peak(body, _held_outside(node, body)) for body in node.op.graphs)
            peak = max(peak, alive + max(inside, default=0))
            ended = (v for v in {*node.dependencies, *node.outputs} if v not in results)
            alive -= self.room(
                v for v in ended if v not in held and last_users.get(v, node) is node
            )
        return peak

    def macs(self, graph: Graph) -> int:
        """A choice between branches counts as its costlier one."""
        total = 0
        for node in graph.nodes:
            if products := _PRODUCTS.find(unwrapped(node.op)):
                total += sum(map(self.count, products(node)))
            trips = node.op.trips if isinstance(node.op, ops.Loop) else None
            inside = max(map(self.macs, node.op.graphs), default=0)
            total += inside * (1 if trips is None else self.count([trips]))
        return total


def _held_outside(node: Node[Any], body: Graph) -> set[Value]:
    """A loop carries its values in its own outputs, and a branch writes its results there."""
    return {*body.inputs, *(() if isinstance(node.op, ops.Loop) else body.outputs)}


_Nest = tuple[Dim, ...]
"""These are the trips of nested loops that have one multiply-accumulate inside."""


def _by_output(node: Node[Any]) -> list[_Nest]:
    return [(*node.output.shape, *node.operands[1].shape[1:])]


def _by_input(node: Node[Any]) -> list[_Nest]:
    return [(*node.input.shape[:-1], *node.operands[1].shape)]


def _by_step(*directions: ops.Operands[Value]) -> list[_Nest]:
    return [
        (*o.x.shape[:2], *matrix.shape)
        for o in directions
        for matrix in present((*o.weights, *o.recurrent, *o.aux_weights, o.projection))
    ]


_PRODUCTS = OpTable[Callable[[Node[Any]], list[_Nest]]].of(
    ([ops.Weighted], _by_output),
    ([ops.ConvTranspose], _by_input),
    ([ops.MatMul], lambda node: [(*node.output.shape, node.input.shape[-1])]),
    ([ops.Recurrent], lambda node: _by_step(ops.operands_of(node))),
    ([ops.Bidirectional], lambda node: _by_step(*node.op.halves(node.inputs))),
)
