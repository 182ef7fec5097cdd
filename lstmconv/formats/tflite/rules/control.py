"""Loops, branches, resource variables, and the tensor lists that Keras collects outputs in.

A list is read as one tensor, with its elements along a new first axis.
"""

from collections.abc import Sequence

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.loops import Iteration, as_condition, read_while, write_row
from lstmconv.formats.tflite.document import Tensor
from lstmconv.formats.tflite.name_graph import variable_name
from lstmconv.formats.tflite.reader import SourceNode, Variable, reads
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import EnsureSize, Graph, Node, State, Value, constant, dims, sizes
from lstmconv.ir.dims import DataSymbol, Dim, Expr, Symbol
from lstmconv.ir.types import F32, I32
from lstmconv.ops import Gather, If, Loop
from lstmconv.passes.legalize.idioms import Stack

_LIST = "CUSTOM:FlexTensorList"


@reads("IF", stored=True)
def read_if(node: SourceNode) -> Sequence[Value]:
    condition, *arguments = node.inputs
    return node.context.branch(
        condition,
        lambda: node.call("ThenSubgraphIndex", arguments),
        lambda: node.call("ElseSubgraphIndex", arguments),
    )


@writes(If)
def write_if(node: Node[If], w: Writer) -> None:
    op, numbers = node.op, []
    symbols = _sizes_to_pass(op.graphs)
    for graph in op.graphs:
        inner = Writer(w.context, f"branch_{len(w.context.document.subgraphs)}")
        inner.begin([*graph.inputs, *inner.size_parameters(symbols)], graph.outputs)
        inner.end(graph.outputs)
        numbers.append(inner.number)
    inputs = [*node.inputs, *(w.scalar(symbol.dim) for symbol in symbols)]
    w.emit("IF", inputs, node.outputs, ThenSubgraphIndex=numbers[0], ElseSubgraphIndex=numbers[1])


@writes(EnsureSize)
def write_ensure_size(node: Node[EnsureSize], w: Writer) -> None:
    """LiteRT prepares both branches, but nothing behind a shape that it learns only by running."""
    w.emit("RESHAPE", [node.input, w.vector(node.output.shape)], node.outputs)


def _sizes_to_pass(graphs: Sequence[Graph]) -> list[Symbol]:
    """List the symbols that the ops use, and those of the inputs that data or a formula gives."""
    axes = [dim for value in graphs[0].inputs for dim in value.shape]
    hidden = (s for s in dims.symbols_in(axes) if s.dim not in axes or isinstance(s, DataSymbol))
    return list(dict.fromkeys([*(s for graph in graphs for s in graph.free_symbols), *hidden]))


@reads("WHILE", stored=True)
def read_loop(node: SourceNode) -> Sequence[Value]:
    graph = node.subgraph("BodySubgraphIndex")
    invariant = {k for k, ends in enumerate(zip(graph.inputs, graph.outputs)) if ends[0] == ends[1]}

    def condition(state: Sequence[Value]) -> Value:
        results = node.call("CondSubgraphIndex", state)
        require(len(results) == 1, "a loop's condition must have one output")
        return as_condition(results[0])

    def body(trip: Value, state: Sequence[Value]) -> Iteration:
        after = node.call("BodySubgraphIndex", state)
        return Iteration(condition(after), after)

    lists = [
        k for k, index in enumerate(node.operator.inputs) if node.tensor(index).type == "VARIANT"
    ]
    return read_while(condition(node.inputs), node.inputs, invariant, lists, body)


@writes(Loop)
def write_loop(node: Node[Loop], w: Writer) -> None:
    """The loop's values are the counter, sizes, any limit, the body's inputs, then the stacks."""
    op, stacks = node.op, node.outputs[node.op.carried :]
    if op.trips is not None and dims.may_be_zero(op.trips):
        # LiteRT refuses a body that writes into an empty stack, even if it never runs.
        stacks = tuple(
            Value(v.type.with_shape((dims.maximum(v.shape[0], 1), *v.shape[1:]))) for v in stacks
        )
    own = {
        op.counter,
        *(symbol for value in op.body.inputs[: op.carried] for symbol in value.defines),
    }
    symbols = [symbol for symbol in _sizes_to_pass(op.graphs) if symbol not in own]
    limits = [op.trips] if isinstance(op.trips, Expr) else []
    first = 1 + len(symbols) + len(limits)

    def subgraph(role: str) -> tuple[Writer, list[Value]]:
        inner = Writer(w.context, f"loop_{role}_{len(w.context.document.subgraphs)}")
        counts = inner.size_parameters([op.counter, *symbols, *(ops.new_counter() for _ in limits)])
        inputs = [*counts, *op.body.inputs, *(Value(stack.type) for stack in stacks)]
        inner.begin(inputs, op.body.outputs)
        return inner, inputs

    test, inputs = subgraph("condition")
    limit = inputs[first - 1] if limits else test.scalar(op.trips or 0)
    test.end([op.body.inputs[0] if op.trips is None else ops.less(inputs[0], limit)])

    body, inputs = subgraph("body")
    outputs = [ops.add(inputs[0], 1), *inputs[1:]]
    outputs[first : first + op.carried] = op.body.outputs[: op.carried]
    for place, row in enumerate(op.body.outputs[op.carried :], len(inputs) - len(stacks)):
        outputs[place] = Value(inputs[place].type)
        at = Stack(0)(inputs[0], *[constant(0, I32)] * row.rank)
        body.emit(
            "DYNAMIC_UPDATE_SLICE", [inputs[place], ops.unsqueeze(row, 0), at], [outputs[place]]
        )
    for place in sorted(first + k for k, axis in op.varying if axis == 0)[:1]:
        outputs[place] = _unforeseeable(body, outputs[place], inputs[0])
    body.end(outputs, passes_inputs=True)

    starts: list[Dim] = [0, *(symbol.dim for symbol in symbols), *limits]
    given = [*map(w.scalar, starts), *node.operands]
    results = [Value(value.type) for value in given]
    results[first : first + op.carried] = node.outputs[: op.carried]
    graphs = {"CondSubgraphIndex": test.number, "BodySubgraphIndex": body.number}
    w.emit(
        "WHILE", [*given, *(_blank(w, stack) for stack in stacks)], [*results, *stacks], **graphs
    )
    for padded, stack in zip(stacks, node.outputs[op.carried :]):
        w.refs[stack] = w.ref(ops.narrow(padded, 0, 0, stack.shape[0]))


def _unforeseeable(w: Writer, x: Value, counter: Value) -> Value:
    """x, with a shape that LiteRT cannot know before the trip.

    It takes a value that grows from 0 rows to 1 for one that keeps its size, and then fails.
    """
    result = Value(x.type)
    w.emit("RESHAPE", [x, ops.add(w.vector(x.shape), ops.minimum(counter, 0))], [result])
    return result


def _blank(w: Writer, stack: Value) -> Value:
    """Make zeros at run time. BROADCAST_TO would copy them one by one."""
    blank, zero = Value(stack.type), ops.zeros((), stack.dtype, stack.type.quantization)
    if not w.context.profile.has_fill:
        return ops.Broadcast(stack.shape).unfolded(zero)
    w.emit("FILL", [w.vector(stack.shape), zero], [blank])
    return blank


@reads("CALL_ONCE", stored=True)
def read_initializer(node: SourceNode) -> Sequence[Value]:
    return node.call("InitSubgraphIndex", [], role="init")


@reads("VAR_HANDLE", stored=True)
def read_handle(node: SourceNode) -> Value:
    names = node.scope.signature.resources
    names.append(variable_name(node.operator))
    return constant(len(names) - 1, I32)


def _resource_name(node: SourceNode) -> bytes:
    names, handle = node.scope.signature.resources, node.integer_at(0)
    require(0 <= handle < len(names), "input 0 is not a variable's handle")
    return names[handle]


@reads("READ_VARIABLE", stored=True)
def read_variable(node: SourceNode) -> Value:
    variable = node.scope.signature.variables.get(_resource_name(node))
    if variable is None:
        why = "a variable is read before it has a value, so the file lacks those weights"
        hint = "save the model with Keras's export(), and convert that SavedModel to TFLite"
        raise UnsupportedError(why, hint=hint)
    return variable.now


@reads("ASSIGN_VARIABLE", stored=True)
def read_assignment(node: SourceNode) -> Sequence[Value]:
    name, value, variables = _resource_name(node), node.input(1), node.scope.signature.variables
    if node.scope.role == "nested":
        raise UnsupportedError("assigning a variable inside a loop or branch is not supported")
    if node.scope.role == "init":
        initial = ops.known_data(value)
        if initial is None:
            raise UnsupportedError("a variable's first value must be a constant")
        before = Value(value.type)
        variables[name] = Variable(
            State(name.decode(errors="replace"), initial, deliberate=True), before, before
        )
    elif name in variables and variables[name].state:
        require(value.dtype == variables[name].before.dtype, "a variable changes its type")
        variables[name].now = ops.reshape(value, variables[name].before.shape)
    else:
        variables[name] = Variable(None, value, value)
    return []


def resource_handle(w: Writer, name: str) -> int:
    w.graph.tensors.append(Tensor(name, "RESOURCE", ()))
    handle = len(w.graph.tensors) - 1
    w.emit("VAR_HANDLE", [], [handle], Container="", SharedName=name)
    return handle


@reads(f"{_LIST}Reserve", stored=True)
def read_empty_list(node: SourceNode) -> Value:
    require(len(node.sizes(1)) == 1, "a list's length must be one number")
    return ops.zeros((*node.sizes(1), 0), F32)


@reads(f"{_LIST}FromTensor", f"{_LIST}Stack", stored=True)
def read_whole_list(node: SourceNode) -> Value:
    return node.input()


@reads(f"{_LIST}GetItem", stored=True)
def read_item(node: SourceNode) -> Value:
    return Gather(0)(node.input(0), node.input(1))


@reads(f"{_LIST}Length", stored=True)
def read_length(node: SourceNode) -> Value:
    return sizes(node.input().shape[ops.axis_of(0, node.input().rank)], I32)


@reads(f"{_LIST}SetItem", stored=True)
def read_set_item(node: SourceNode) -> Value:
    items, index, item = node.input(0), node.sizes(1), node.input(2)
    require(len(index) == 1 and items.rank, "an item needs a list and one index")
    if items.type.size == 0:
        items = ops.zeros((items.shape[0], *item.shape), item.dtype)
    return write_row(items, 0, index[0], ops.unsqueeze(item, 0))
