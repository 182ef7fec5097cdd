"""Rewrites loops whose stacked outputs a target cannot produce."""

from collections.abc import Mapping, Sequence

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import F32, Node, Replacement, Value, dims, replay
from lstmconv.ir.rewrite import redefined
from lstmconv.ops import Loop
from lstmconv.passes.kernels import Condition, ElementType, Kernel
from lstmconv.passes.legalize.decompositions.registry import always_decomposes
from lstmconv.passes.quantize.fusion import quantizer_of


def _knows_stacks(node: Node[Loop]) -> bool:
    return not any(stack.defines for stack in node.outputs[node.op.carried :])


def join_rows(node: Node[Loop], axes: Mapping[Value, int]) -> Sequence[Value]:
    """Return the loop's outputs, with each stack carried as a value that starts empty and grows.

    The rows of a stack in `axes` are joined on that axis of theirs, in which they may differ.
    """
    op, stacks = node.op, node.outputs[node.op.carried :]
    initial, outer = node.operands[: op.carried], node.operands[op.carried :]
    first_trip = {op.counter: 0, **redefined(op.body.inputs, initial)}

    def empty(stack: Value) -> Value:
        """All the rows agree on each other axis, so they have the sizes of the first one."""
        row = op.body.outputs[node.outputs.index(stack)]
        sizes = [dims.substitute(dim, first_trip) for dim in row.shape]
        shape = sizes if stack in axes else [0, *sizes]
        shape[axes.get(stack, 0)] = 0
        if not op.body.defined_symbols.isdisjoint(dims.symbols_in(shape)):
            raise UnsupportedError("the size of what this loop stacks depends on the data")
        return ops.zeros(shape, stack.dtype, stack.type.quantization)

    def step(state: Sequence[Value]) -> Sequence[Value]:
        results = replay(op.body, [*state[: op.carried], *outer])
        grown = (
            ops.concat([rows, row if stack in axes else ops.unsqueeze(row, 0)], axes.get(stack, 0))
            for stack, rows, row in zip(stacks, state[op.carried :], results[op.carried :])
        )
        return *results[: op.carried], *grown

    return ops.loop(op.counter, op.trips, [*initial, *map(empty, stacks)], step, varying=op.varying)


KNOWN_STACKS = Condition(
    "the size of what it stacks is known before it runs",
    _knows_stacks,
    lambda node: join_rows(node, {}),
)


def writes_rows(node: Node[Loop]) -> bool:
    """Say whether a loop writes rows into stacks that are made before it runs."""
    return len(node.outputs) > node.op.carried and _knows_stacks(node)


@always_decomposes(Loop)
def shift_rows_in(node: Node[Loop]) -> Replacement:
    """Carry each stack as a value. Every trip adds a row at its end, and drops the first."""
    op, count = node.op, node.op.carried
    initial, outer = node.operands[:count], node.operands[count:]

    def step(state: Sequence[Value]) -> Sequence[Value]:
        results = replay(op.body, [*state[:count], *outer])
        shifted = (
            ops.narrow(ops.concat([rows, ops.unsqueeze(row, 0)], 0), 0, 1, rows.shape[0])
            for rows, row in zip(state[count:], results[count:])
        )
        return *results[:count], *shifted

    if op.room or not writes_rows(node):
        return None
    blanks = (ops.zeros(v.shape, v.dtype, v.type.quantization) for v in node.outputs[count:])
    return ops.loop(op.counter, op.trips, [*initial, *blanks], step, varying=op.varying)


def stacks(update: Kernel) -> Condition:
    """Return the condition for a target that writes each row into its stack with this kernel."""

    def fits(stack: Value) -> bool:
        return update.takes(ElementType.of(stack)) and stack.rank <= (update.rank or stack.rank)

    def flattened(row: Value) -> Value:
        flat = ops.reshape(row, [row.type.size])
        if update.takes(ElementType.of(row)):
            return flat
        return ops.dequantize(flat) if row.type.quantization else ops.cast(flat, F32)

    def restored(new: Value, old: Value) -> Value:
        if new.dtype != old.dtype:
            new = quantizer_of(old)(new) if old.type.quantization else ops.cast(new, old.dtype)
        return ops.reshape(new, old.shape)

    def stack_flat_rows(node: Node[Loop]) -> Replacement:
        op, count = node.op, node.op.carried
        initial, outer = node.operands[:count], node.operands[count:]

        def step(state: Sequence[Value]) -> Sequence[Value]:
            results = replay(op.body, [*state, *outer])
            return *results[:count], *map(flattened, results[count:])

        results = ops.loop(op.counter, op.trips, initial, step, op.room, op.varying)
        return *results[:count], *map(restored, results[count:], node.outputs[count:])

    return Condition(
        "it can stack rows of this type and rank",
        lambda node: all(map(fits, node.outputs[node.op.carried :])),
        stack_flat_rows,
    )
