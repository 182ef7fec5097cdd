"""Turn counters and positions that change at run time into tensors, as NNAPI requires."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmconv import ops
from lstmconv.formats.writing import GraphWriter
from lstmconv.ir import AsSize, DataSymbol, Dim, Node, Sizes, Symbol, Value, constant, dims
from lstmconv.ir.graph import defined_size
from lstmconv.ir.rewrite import Replacement, Uses, replay, rule
from lstmconv.ir.types import I32
from lstmconv.ops import Loop, Slice


def _has_tensors(sizes: Sequence[Dim]) -> bool:
    """Return whether every symbol in `sizes` stands for the element of some tensor."""
    return all(
        isinstance(each, DataSymbol) and each.definition.value.made_by(AsSize)
        for each in dims.symbols_in(sizes)
    )


class _Formulas(GraphWriter[None]):
    """Computes sizes from their tensors in int32, as the other formats' writers do."""

    size_type = I32

    def read_size(self, symbol: Symbol) -> Value:
        assert isinstance(symbol, DataSymbol)
        return ops.cast(symbol.definition.value.producer.input, I32)


def _tensor(size: Dim) -> Value:
    return _Formulas([]).scalar(size)


@rule(Loop)
def _carry_counter(node: Node[Loop], uses: Uses) -> Replacement:
    """Carry the trip number as one more loop value, since WHILE has no counter."""
    op, trips = node.op, node.op.trips
    is_counted = trips is not None or op.counter in op.body.free_symbols
    if not is_counted or len(node.outputs) > op.carried or not _has_tensors([trips or 0]):
        return None
    initial, outer = node.operands[: op.carried], node.operands[op.carried :]
    limit = None if trips is None else _tensor(trips)

    def state_at(count: Value, values: Sequence[Value]) -> list[Value]:
        return [*([ops.less(count, limit)] if limit else []), *values, count]

    def step(state: Sequence[Value]) -> Sequence[Value]:
        *values, count = state[bool(limit) :]
        trip = {op.counter: defined_size(AsSize(0)(count))}
        return state_at(ops.add(count, 1), replay(op.body, [*values, *outer], trip))

    results = ops.loop(ops.new_counter(), None, state_at(constant(0, I32), initial), step)
    return results[bool(limit) : -1]


@rule(Sizes)
def _compute_sizes(node: Node[Sizes], uses: Uses) -> Replacement:
    op = node.op
    if not _has_tensors(op.dims):
        return None
    return ops.cast(ops.reshape(ops.stack(list(map(_tensor, op.dims)), 0), op.shape), op.dtype)


@rule(Slice)
def _gather_slice(node: Node[Slice], uses: Uses) -> Replacement:
    """Replace a slice whose start moves with GATHER, whose result has a known shape."""
    op, x = node.op, node.input
    if dims.is_static(op.starts) or not dims.is_static(op.counts) or not _has_tensors(op.starts):
        return None
    starts, steps = list(op.starts), list(op.steps)
    for axis, (start, count) in enumerate(zip(op.starts, dims.static(op.counts))):
        if not isinstance(start, int):
            offsets = constant(np.arange(count) * op.steps[axis], I32)
            x = ops.Gather(axis)(x, ops.add(_tensor(start), offsets))
            starts[axis], steps[axis] = 0, 1
    return replace(op, starts=tuple(starts), steps=tuple(steps))(x)


RULES = (_carry_counter, _compute_sizes, _gather_slice)
