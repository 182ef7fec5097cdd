"""Loops and branches."""

from collections.abc import Sequence

import onnx

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.loops import Iteration, as_condition, read_while
from lstmconv.formats.onnx.name_graph import readers_of
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.rules.scan import write_as_scan
from lstmconv.formats.onnx.rules.sequences import EMPTY
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import BOOL, I64, EnsureSize, Node, TensorType, Value, constant
from lstmconv.ops import If, Loop

_TRUE = constant(True)
_NO_LIMIT = 2**31 - 1


@reads("If")
def read_if(node: SourceNode) -> Sequence[Value]:
    return node.scope.context.branch(
        node.input(), lambda: node.call("then_branch", []), lambda: node.call("else_branch", [])
    )


@writes(If)
def write_if(node: Node[If], w: Writer) -> None:
    then, otherwise = (w.body(graph, [], graph.outputs) for graph in node.op.graphs)
    w.emit("If", [node.input], node.outputs, then_branch=then, else_branch=otherwise)


@writes(EnsureSize)
def write_ensure_size(node: Node[EnsureSize], w: Writer) -> None:
    w.ensure_size(node.input, node.op.axis, w.vector([node.op.size]), node.outputs)


@reads("Loop")
def read_loop(node: SourceNode) -> Sequence[Value]:
    limit, start = node.optional(0), node.optional(1)
    if limit:
        limit = None if (ops.uniform_value(limit) or 0) >= _NO_LIMIT else ops.reshape(limit, ())
    initial = [node.input(index) for index in range(2, len(node.proto.input))]
    graph, count = node.graph("body"), len(initial)
    require(len(graph.output) > count, "the body has too few outputs")
    require(len(graph.input) == count + 2, f"the body must have {count + 2} inputs")
    ends = [(before.name, after.name) for before, after in zip(graph.input[2:], graph.output[1:])]
    nodes = {("Identity", *names) for names in ends if names[0] == names[1]} | _first_edges(graph)
    invariant = {k for k in range(count) if ("Identity", *ends[k]) in nodes}
    # A list that is only appended to is a stack of rows.
    readers = readers_of(graph.node, ())
    appended = (k for k in range(count) if ("SequenceInsert", *ends[k]) in nodes)
    lists = {k: initial[k] for k in appended if len(readers[ends[k][0]]) == 1}
    initial = [EMPTY if k in lists else value for k, value in enumerate(initial)]

    def within_limit(condition: Value | None, trip: Value) -> Value:
        tests = [as_condition(condition or _TRUE), ops.less(trip, limit) if limit else _TRUE]
        undecided = [test for test in tests if not ops.uniform_value(test)] or [_TRUE]
        return ops.logical_and(*undecided) if len(undecided) == 2 else undecided[0]

    def body(trip: Value, state: Sequence[Value]) -> Iteration:
        values = (EMPTY if k in lists else value for k, value in enumerate(state))
        go_on, *results = node.call("body", [trip, _TRUE, *values])
        kept = [state[k] if k in lists else results[k] for k in range(count)]
        rows = [*results[count:], *(ops.squeeze(results[k], 0) for k in lists)]
        return Iteration(within_limit(go_on if start else None, ops.add(trip, 1)), kept, rows)

    sequences = [k for k, info in enumerate(graph.input[2:]) if info.type.HasField("sequence_type")]
    carried = [k for k in sequences if k not in lists]
    first = within_limit(start, constant(0, I64))
    results = list(read_while(first, initial, invariant, carried, body))
    for index, start in reversed(lists.items()):
        rows = results.pop()
        results[index] = rows if start.shape == (0,) else ops.concat([start, rows], 0)
    return results


def _first_edges(graph: onnx.GraphProto) -> set[tuple[str, str, str]]:
    """Return each node's operator, first input and first output, looking through `Identity`."""
    made: dict[str, tuple[str, str]] = {}
    for node in graph.node:
        for source, result in zip(node.input[:1], node.output):
            through = made.get(source) if node.op_type == "Identity" else None
            made[result] = through or ("" if any(node.input[2:]) else node.op_type, source)
    return {(kind, source, result) for result, (kind, source) in made.items()}


@writes(Loop)
def write_loop(node: Node[Loop], w: Writer) -> None:
    if write_as_scan(node, w):
        return
    op = node.op
    trip, running = Value(TensorType(I64, ())), Value(TensorType(BOOL, ()))
    go_on = op.body.outputs[0] if op.trips is None else running
    parameters = [trip, running, *op.body.inputs[: op.carried]]
    body = w.body(op.body, parameters, [go_on, *op.body.outputs], {op.counter: trip})
    control = [None, node.input] if op.trips is None else [w.scalar(op.trips), _TRUE]
    w.emit("Loop", [*control, *node.inputs[: op.carried]], node.outputs, body=body)
