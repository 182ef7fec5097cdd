"""Finding the axis of a model's inputs that is time."""

from collections.abc import Iterator

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.hints import Hint, Option
from lstmconv.ir import Dim, Model, dims
from lstmconv.passes.axes.mapping import TIME, axes_with, is_independent
from lstmconv.passes.axes.resize import Shapes, is_single_step, resize
from lstmconv.passes.state.slots import state_inputs


def with_time_named(model: Model, shapes: Shapes) -> Shapes:
    """The shapes, with `TIME` on the axis that the layers walk: forwards only, if there is one."""
    candidates = list(_candidates(model))
    if not candidates:
        raise UnsupportedError("no input has an axis of time", hint="a model that takes a sequence")
    best, likelihood = candidates[0], (False, False)
    for axes in candidates:
        if not all(likelihood) and (found := _likelihood(model, axes)) > likelihood:
            best, likelihood = axes, found
    if 1 in (steps for steps, _ in _walks(model)) and not any(likelihood):
        hint = Hint("leave {} out; {} keeps its state", Option("stream"), Option("state"))
        raise UnsupportedError(
            "it streams already, and cannot take more steps in a call", hint=hint
        )
    return _named(model, shapes, best)


def _candidates(model: Model) -> Iterator[dict[int, int]]:
    """Inputs with an axis each, the likelier first. Other inputs may have the same axis."""
    states = state_inputs(model)
    values = {k: value for k, value in enumerate(model.input_values) if k not in states}
    walks = [steps for steps, _ in _walks(model)]
    axes = [
        (index, axis, dim)
        for index, value in values.items()
        for axis, dim in enumerate(value.shape)
        if dim != 1 or is_single_step(model, value, axis)
    ]
    axes.sort(key=lambda each: (each[2] not in walks, isinstance(each[2], int), each[1] != 1))
    for index, axis, dim in axes:
        alike = [
            (k, a)
            for k, a, d in axes
            if k != index and dims.as_declared(d) == dims.as_declared(dim)
        ]
        if alike:
            # Of an input's axes that have the size, the last is the likeliest to be its features.
            alike.sort(key=lambda each: (each[1] < values[each[0]].rank - 1, each[1] == axis))
            yield dict(alike) | {index: axis}
        yield {index: axis}


def _walks(model: Model) -> list[tuple[Dim, bool]]:
    """The steps of each layer and loop, and whether it goes backwards."""
    layers = model.graph.find(ops.Recurrent)
    loops = model.graph.find(ops.Loop)
    return [(node.input.shape[node.op.time_axis], node.op.reverse) for node in layers] + [
        (node.op.trips, False) for node in loops if node.op.trips
    ]


def _likelihood(model: Model, axes: dict[int, int]) -> tuple[bool, bool]:
    """Whether the model walks these axes, and whether only forwards."""
    try:
        model = resize(model, _named(model, {}, axes), Diagnostics())
    except UnsupportedError:
        return False, False
    walks = _walks(model)
    backwards = [reverse for steps, reverse in walks if axes_with(TIME, (steps,))]
    is_walked = bool(backwards) if walks else not is_independent(model.graph, TIME)
    return is_walked, is_walked and not any(backwards)


def _named(model: Model, shapes: Shapes, axes: dict[int, int]) -> Shapes:
    named = dict(shapes)
    for index, axis in axes.items():
        port, value = model.inputs[index], model.input_values[index]
        name = next(filter(port.answers_to, named), port.name)
        shape = named.get(name, [dim if isinstance(dim, int) else -1 for dim in value.shape])
        named[name] = tuple(TIME.name if k == axis else size for k, size in enumerate(shape))
    return named
