"""Giving a model other input sizes than those that its exporter baked into it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.errors import InvalidModelError, UnsupportedError
from lstmconv.ir import Dim, Graph, Inputs, Model, Node, Shape, Value, dims, replay
from lstmconv.ir.model import find_port
from lstmconv.ops import Loop, Recurrent, Reshape, Slice


def resize(model: Model, shapes: Mapping[str, Sequence[int]]) -> Model:
    """Whole axes stay whole, and what counted from the end of an axis still does."""
    inputs = list(model.graph.inputs)
    for name, shape in shapes.items():
        index = find_port(model.inputs, name, "input")
        inputs[index] = Value(inputs[index].type.with_shape(shape))
    hidden = {before: index for index, before in enumerate(inputs) if index >= len(model.inputs)}

    def visit(node: Node[Any], given: Inputs) -> Sequence[Value] | None:
        if not isinstance(node.op, Recurrent):
            return _visit(node, given)
        o = node.op.name(given)
        batch = node.op.extents(o).batch
        return node.op.on(replace(o, h=for_batch(o.h, batch), c=for_batch(o.c, batch)))

    def for_batch(state: Value | None, batch: Dim) -> Value | None:
        """A hidden state takes the new batch, as does a constant one whose rows are all alike."""
        if state and state in hidden:
            inputs[hidden[state]] = Value(state.type.with_shape((batch, state.shape[1])))
            return inputs[hidden[state]]
        if state is None or state.data is None or not (state.data == state.data[:1]).all():
            return state
        return ops.broadcast(ops.narrow(state, 0, 0, 1), (batch, state.shape[1]))

    try:
        outputs = replay(model.graph, inputs, visit=visit)
    except InvalidModelError as error:
        problem = error.problems[0]
        why = f"the graph depends on the sizes that it was exported with: {problem.why}"
        hint = "export the model with these sizes, or with dynamic axes"
        raise UnsupportedError(why, at=problem.at, hint=hint) from error
    return model.with_graph(Graph(tuple(inputs), outputs))


def _visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
    op, values = node.op, [value for value in inputs if value]
    if all(old.shape == new.shape for old, new in zip(node.operands, values)):
        return None
    if isinstance(op, Reshape):
        return [ops.reshape(values[0], _reshaped(node.input.shape, op.shape, values[0].shape))]
    if isinstance(op, Slice):
        return [_sliced(op, node.input.shape, values[0])]
    if isinstance(op, Loop):
        raise InvalidModelError("this loop runs a fixed number of steps")
    return None


def _reshaped(old: Shape, target: Shape, new: Shape) -> Shape:
    """Axes that the reshape kept or merged follow their new sizes. Split ones cannot."""
    result, axis = list(target), 0
    for index, dim in enumerate(target):
        if dim == 1 and old[axis : axis + 1] != (1,):
            continue
        for end in range(axis + 1, len(old) + 1):
            if dims.product(old[axis:end]) == dim:
                result[index], axis = dims.product(new[axis:end]), end
                break
        else:
            break
    return tuple(result)


def _sliced(op: Slice, old: Shape, x: Value) -> Value:
    for axis in op.axes(old):
        start, count, step = op.starts[axis], op.counts[axis], op.steps[axis]
        growth = x.shape[axis] - old[axis]
        if growth != 0:
            ends = {start, start + (count - 1) * step}
            if abs(step) != 1 or not ends & {0, old[axis] - 1}:
                raise InvalidModelError("it slices the middle of an axis that changes size")
            start += growth if start != 0 and old[axis] - 1 in ends else 0
            count += growth if count == old[axis] else 0
        x = ops.narrow(x, axis, start, count, step)
    return x
