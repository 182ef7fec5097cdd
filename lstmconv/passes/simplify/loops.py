"""Reduces a loop's carried values to its true state, and stacks what it writes step by step."""

from collections.abc import Sequence

from lstmconv import ops
from lstmconv.ir import Graph, Node, Replacement, Uses, Value, dims, replay, rule
from lstmconv.ir.graph import needed_by
from lstmconv.ops import Concat, Loop, Slice


def _rebuild(
    node: Node[Loop], carried: Sequence[int], stacked: Sequence[Value]
) -> tuple[list[Value], Sequence[Value]]:
    """Rebuild the loop with only these carried and stacked values. Others keep their start."""
    op, inputs = node.op, node.operands
    body = Graph(op.body.inputs, (*(op.body.outputs[k] for k in carried), *stacked))

    def merged(state: Sequence[Value]) -> list[Value]:
        moving = dict(zip(carried, state))
        return [moving.get(index, value) for index, value in enumerate(inputs)]

    initial = [inputs[k] for k in carried]
    results = ops.loop(op.counter, op.trips, initial, lambda state: replay(body, merged(state)))
    return merged(results)[: op.carried], results[len(carried) :]


@rule(Loop)
def inline_single_trip(node: Node[Loop], uses: Uses) -> Replacement:
    op = node.op
    if op.trips != 1:
        return None
    results = replay(op.body, node.operands, {op.counter: 0})
    return *results[: op.carried], *(ops.unsqueeze(row, 0) for row in results[op.carried :])


@rule(Loop)
def drop_unused_values(node: Node[Loop], uses: Uses) -> Replacement:
    op, body = node.op, node.op.body
    live = {k for k, value in enumerate(node.outputs) if uses[value]}
    live |= {0} if op.trips is None else set()
    parameters = {value: k for k, value in enumerate(body.inputs[: op.carried])}
    pending, boundary = list(live), set(body.inputs)
    while pending:
        output = body.outputs[pending.pop()]
        read = needed_by([output], boundary.__contains__)
        found = {parameters[value] for value in read if value in parameters} - live
        live |= found
        pending += found
    constant = {k for value, k in parameters.items() if body.outputs[k] is value}
    live -= constant - ({0} if op.trips is None else set())
    if len(live) == len(node.outputs):
        return None
    rows = [k for k in sorted(live) if k >= op.carried]
    carried = [k for k in sorted(live) if k < op.carried]
    finals, stacked = _rebuild(node, carried, [body.outputs[k] for k in rows])
    kept = dict(zip(rows, stacked))
    stacks = [kept.get(k) or Value(v.type) for k, v in enumerate(node.outputs) if k >= op.carried]
    return *finals, *stacks


@rule(Loop)
def stack_written_rows(node: Node[Loop], uses: Uses) -> Replacement:
    """Stack the rows of a buffer that each trip writes at its counter, as in Keras and TFLite."""
    op, body = node.op, node.op.body
    for index in range(op.carried if op.trips is not None else 0):
        written = _written_row(op, body.inputs[index], body.outputs[index])
        if written:
            row, axis, backwards = written
            carried = [k for k in range(op.carried) if k != index]
            rows = [*body.outputs[op.carried :], ops.squeeze(row, axis)]
            finals, (*stacked, buffer) = _rebuild(node, carried, rows)
            buffer = ops.reverse(buffer, 0) if backwards else buffer
            start, trips = node.operands[index], buffer.shape[0]
            unwritten = ops.narrow(start, axis, trips, start.shape[axis] - trips)
            finals[index] = ops.concat([ops.move_axis(buffer, 0, axis), unwritten], axis)
            return *finals, *stacked
    return None


def _written_row(op: Loop, before: Value, after: Value) -> tuple[Value, int, bool] | None:
    """Return the row, its axis and whether rows go backwards, if a trip replaces just one row."""
    joined, uses = after.made_by(Concat), op.body.uses
    if not joined or len(joined.inputs) != 3 or uses[before] != 2 or uses[after] > 1:
        return None
    head, row, tail = joined.operands
    axis, place = joined.op.axis, head.shape[joined.op.axis]
    extent = before.shape[axis]
    fills = extent == op.trips and place in (op.counter.dim, extent - 1 - op.counter.dim)
    fits = extent in (dims.as_capped(op.trips or 0) or ())[:1] and place == op.counter.dim
    if row.shape[axis] != 1 or not (fills or fits):
        return None
    for part, start in ((head, 0), (tail, place + 1)):
        sliced = part.made_by(Slice)
        if not sliced or sliced.input is not before or uses[part] > 1:
            return None
        is_in_place = (sliced.op.starts[axis], sliced.op.steps[axis]) == (start, 1)
        if not is_in_place or sliced.op.core_axes(before.shape) != [axis]:
            return None
    return row, axis, place != op.counter.dim


RULES = (inline_single_trip, drop_unused_values, stack_written_rows)
