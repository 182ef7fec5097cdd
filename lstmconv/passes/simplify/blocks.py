"""Splits a loop into a loop over blocks of steps, and merges such blocks again.

LiteRT copies all of a loop's values on every trip, so stacking T rows in one loop copies T * T of
them. In blocks of about the square root of T, the cell's own work outweighs the copying.
"""

import math
from collections.abc import Sequence

from lstmconv import ops
from lstmconv.ir import Dim, Graph, Node, Replacement, Uses, Value, dims, replay, rule
from lstmconv.ops import Concat, Loop

_DYNAMIC_BLOCK = 32
_WORTH_BLOCKING_BYTES = 1 << 16
_ALWAYS_WORTH_BLOCKS_OF = 24
"""From about 300 steps on, even narrow rows cost more to copy than to compute."""


def _block_count(trips: Dim, size: int) -> Dim:
    return (trips + size - 1) // size


@rule(Loop)
def stack_in_blocks(node: Node[Loop], uses: Uses) -> Replacement:
    op, stacks = node.op, node.outputs[node.op.carried :]
    if op.trips is None or op.room or any(inner.op.room for inner in op.body.find(Loop)):
        return None
    if any(value.defines for value in node.outputs):
        return None
    trips, fixed = op.trips, isinstance(op.trips, int)
    size = math.isqrt(2 * trips) if isinstance(trips, int) else _DYNAMIC_BLOCK
    copied = sum(stack.type.min_bytes for stack in stacks)
    is_small = copied < _WORTH_BLOCKING_BYTES and size < _ALWAYS_WORTH_BLOCKS_OF
    if not stacks or size < 6 or (fixed and is_small):
        return None
    block, within = ops.new_counter(), ops.new_counter()
    initial, outer = node.operands[: op.carried], node.operands[op.carried :]

    def step(state: Sequence[Value]) -> Sequence[Value]:
        return replay(op.body, [*state, *outer], {op.counter: size * block.dim + within.dim})

    def steps(state: Sequence[Value]) -> Sequence[Value]:
        count = dims.minimum(size, trips - size * block.dim)
        return ops.loop(within, count, state, step, room=size)

    results = ops.loop(block, _block_count(trips, size), initial, steps)
    rows = (ops.reshape(s, (s.shape[0] * size, *s.shape[2:])) for s in results[op.carried :])
    return *results[: op.carried], *(ops.narrow(each, 0, 0, trips) for each in rows)


@rule(Loop)
def merge_blocks(node: Node[Loop], uses: Uses) -> Replacement:
    op, body = node.op, node.op.body
    loops = [each for each in body.nodes if isinstance(each.op, Loop)]
    if len(loops) != 1 or not (split := dims.as_capped(loops[0].op.trips or 0)):
        return None
    inner = loops[0]
    size, trips = split[0], split[1] + split[0] * op.counter.dim
    stacks = [_unpadded_stack(value, inner) for value in body.outputs[op.carried :]]
    if (
        op.trips != _block_count(trips, size)
        or not all(stacks)
        or not _only_carries_inner(op, inner)
    ):
        return None
    given = dict(zip(body.inputs, node.operands))
    inputs, count = [given.get(value, value) for value in inner.operands], inner.op.carried
    counter = ops.new_counter()
    bindings = {inner.op.counter: counter.dim - size * op.counter.dim}
    merged = ops.loop(
        counter,
        trips,
        inputs[:count],
        lambda state: replay(inner.op.body, [*state, *inputs[count:]], bindings),
    )
    if any(op.counter in each.op.symbols for each in Graph(tuple(inputs), merged).nodes):
        return None
    results = dict(zip(inner.outputs, merged))
    blocks = []
    for stack, old in zip(filter(None, stacks), node.outputs[op.carried :]):
        shape = (op.trips * size - trips, *old.shape[2:])
        padding = ops.zeros(shape, old.dtype, old.type.quantization)
        blocks.append(ops.reshape(ops.concat([results[stack], padding], 0), old.shape))
    return *(results[value] for value in body.outputs[: op.carried]), *blocks


def _unpadded_stack(value: Value, inner: Node[Loop]) -> Value | None:
    """Return the inner loop's stack, if `value` is that stack with zeros after it."""
    joined = value.made_by(Concat)
    if not joined or joined.op.axis != 0 or len(joined.inputs) != 2:
        return None
    stack, padding = joined.operands
    return stack if stack in inner.outputs[inner.op.carried :] and ops.is_zero(padding) else None


def _only_carries_inner(op: Loop, inner: Node[Loop]) -> bool:
    """Return whether the outer loop only passes the inner loop's results back to it."""
    count = inner.op.carried
    outer_ends = set(zip(op.body.inputs[: op.carried], op.body.outputs))
    fixed = all(v in op.body.inputs[op.carried :] for v in inner.operands[count:])
    return fixed and outer_ends == set(zip(inner.operands[:count], inner.outputs))
