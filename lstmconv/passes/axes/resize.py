"""Giving a model other input sizes than those that its exporter built into it, or dynamic ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeAlias

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import (
    InvalidModelError,
    LimitError,
    Problem,
    UnsupportedError,
    UsageError,
    located,
)
from lstmconv.hints import Hint, Option
from lstmconv.ir import Axes, Bindings, Dim, Graph, Model, Port, Symbol, Value, dims, replay
from lstmconv.ir.dims import ImpliedSizeError
from lstmconv.ir.model import find_port
from lstmconv.passes.axes.framing import with_gathers_as_slices
from lstmconv.passes.axes.mapping import TIME
from lstmconv.passes.axes.propagate import AxisPropagator

Shapes: TypeAlias = Mapping[str, Sequence[int | str]]
"""These give some inputs a size for each axis. A name makes it dynamic, and so does -1."""

_EXPORT = "export the model with these sizes, or with dynamic axes"
_STEPS, _ROWS = Symbol("<steps>"), Symbol("<rows>")


def wanted_size(port: Port, axis: int, size: int | str, own: Dim) -> Dim:
    """Return the size that an entry of `Shapes` asks of an axis whose size is `own` now."""
    if size == -1:
        return Symbol(f"{port.name}_{axis}").dim if isinstance(own, int) else own
    return Symbol(size).dim if isinstance(size, str) else size


@dataclass
class _Change:
    index: int
    axis: int
    old: int
    new: Dim
    symbol: Symbol


def resize(model: Model, shapes: Shapes, diagnostics: Diagnostics) -> Model:
    """Each changed axis becomes a symbol, is followed through the graph, and gets its new size."""
    changes, sizes = _changes(model, shapes)
    try:
        if changes:
            model = _with_symbols(with_gathers_as_slices(model), changes, diagnostics)
        for change in changes:
            _assign(sizes, change.symbol, change.new)
        return _with_roles(bound(model, sizes), shapes, changes)
    except LimitError:
        raise
    except (InvalidModelError, UnsupportedError) as error:
        cause = "the graph depends on the sizes that it was exported with"
        raise UnsupportedError.of(
            Problem(f"{cause}: {each.why}", each.at, each.hint or _EXPORT)
            for each in error.problems
        ) from error


def _with_roles(model: Model, shapes: Shapes, changes: Sequence[_Change]) -> Model:
    """The new shapes may settle that an axis is time."""
    times = {change.index: change.axis for change in changes if change.symbol == _STEPS} | {
        find_port(model.inputs, name, "input"): shape.index(TIME.name)
        for name, shape in shapes.items()
        if TIME.name in shape
    }
    axes = dict(model.interface.axes)
    for index, axis in times.items():
        time, batch = model.axes(index)
        axes[model.inputs[index].name] = Axes(axis, time if batch == axis else batch)
    return model.with_interface(axes=axes)


def _assign(sizes: dict[Symbol, Dim], symbol: Symbol, new: Dim) -> None:
    other = sizes.setdefault(symbol, new)
    if other != new and not (dims.as_symbol(other) and dims.as_symbol(new)):
        why = f"the graph ties two axes that are given the sizes {other} and {new}"
        raise UsageError(why, hint="one size for both")


def with_time_named(model: Model, shapes: Shapes) -> Shapes:
    """Return the shapes, with the name `time` on each input's axis of time."""
    named = dict(shapes)
    for index, (port, value) in enumerate(zip(model.inputs, model.input_values)):
        if (axis := model.axes(index).time) is not None:
            name = next(filter(port.answers_to, named), port.name)
            shape = named.get(name, [dim if isinstance(dim, int) else -1 for dim in value.shape])
            named[name] = tuple(TIME.name if k == axis else size for k, size in enumerate(shape))
    if named == shapes:
        hint = Hint("{}, with the name time for the axis to stream", Option("shapes"))
        raise UnsupportedError("no input has an axis of time", hint=hint)
    return named


def bound(model: Model, sizes: Bindings) -> Model:
    """Give some dynamic axes sizes, or other symbols."""
    inputs = tuple(
        Value(value.type.with_shape(dims.substitute(dim, sizes) for dim in value.shape))
        for value in model.graph.inputs
    )
    return model.with_graph(Graph(inputs, replay(model.graph, inputs, sizes)))


def changed_axes(model: Model, shapes: Shapes) -> dict[tuple[str, int], int]:
    """Return the fixed axes for which the shapes ask something else, with their sizes."""
    return {
        (name, axis): dim
        for name, shape in shapes.items()
        for axis, dim in enumerate(model.input_values[find_port(model.inputs, name, "input")].shape)
        if isinstance(dim, int) and axis < len(shape) and dim != shape[axis]
    }


def _changes(model: Model, shapes: Shapes) -> tuple[list[_Change], dict[Symbol, Dim]]:
    """Return the changes of fixed axes, and the new sizes of dynamic ones."""
    layers = model.graph.find(ops.Recurrent)
    takes_one_step = any(node.input.shape[node.op.time_axis] == 1 for node in layers)
    keeps_batch = any(
        tuple(shape) == model.input_values[index].shape
        for name, shape in shapes.items()
        if (index := find_port(model.inputs, name, "input")) in model.state_pairs
    )
    changes: list[_Change] = []
    sizes: dict[Symbol, Dim] = {}
    for name, shape in shapes.items():
        index = find_port(model.inputs, name, "input")
        port, value = model.inputs[index], model.input_values[index]
        if len(shape) != value.rank:
            with located(f"input {port.name!r}"):
                raise UsageError(f"the shape {list(shape)} does not have the rank of {value.type}")
        for axis, (old, size) in enumerate(zip(value.shape, shape)):
            new = wanted_size(port, axis, size, old)
            if symbol := dims.as_symbol(old):
                _assign(sizes, symbol, new)
            elif isinstance(old, int) and new != old:
                # Nothing in a graph ties axes of size 1, so their roles do.
                is_batch = axis == model.axes(index).batch or index in model.state_pairs
                is_time = value.rank > 1 and (keeps_batch or size == TIME.name or not is_batch)
                role = _STEPS if is_time and takes_one_step else _ROWS
                symbol = role if old == 1 else Symbol(f"<{port.name} {axis}>")
                if any((each.index, each.symbol) == (index, symbol) for each in changes):
                    what = "steps" if role == _STEPS else "rows"
                    why = f"only one of the axes of size 1 in {port.name!r} can be its {what}"
                    raise UnsupportedError(why, hint=_EXPORT)
                changes.append(_Change(index, axis, old, new, symbol))
    return changes, sizes


def _with_symbols(model: Model, changes: Sequence[_Change], diagnostics: Diagnostics) -> Model:
    """Where the graph ties two axes, this starts again with one symbol for both."""
    while True:
        try:
            with suppress(UnsupportedError, InvalidModelError):
                return _propagated(model, changes, diagnostics, repeats=True)
            return _propagated(model, changes, diagnostics, repeats=False)
        except ImpliedSizeError as error:
            symbols = {change.symbol for change in changes}
            if not (tied := dims.as_symbol(error.size)) or not {tied, error.symbol} <= symbols:
                raise
            for change in changes:
                change.symbol = tied if change.symbol == error.symbol else change.symbol


def _propagated(
    model: Model, changes: Sequence[_Change], diagnostics: Diagnostics, repeats: bool
) -> Model:
    graph, steps = model.graph, _STEPS
    propagator = AxisPropagator({each.symbol: each.old for each in changes}, [steps.dim], repeats)
    inputs = list(graph.inputs)
    for change in changes:
        shape = list(inputs[change.index].shape)
        shape[change.axis] = change.symbol.dim
        inputs[change.index] = Value(inputs[change.index].type.with_shape(shape))
    hidden = zip(
        range(len(model.inputs), len(inputs)), range(len(model.outputs), len(graph.outputs))
    )
    states = {
        k: v for k, v in (*model.state_pairs.items(), *hidden) if inputs[k] is graph.inputs[k]
    }
    if states:  # a run from zeros shows which of the axes each state has
        zeros = [
            ops.zeros(v.shape, v.dtype, v.type.quantization) if k in states else v
            for k, v in enumerate(inputs)
        ]
        outputs = propagator.outputs(graph, zeros)
        for index, after in ((k, outputs[v]) for k, v in states.items()):
            if steps in dims.symbols_in(after.shape):
                raise UnsupportedError("it keeps a state that no recurrent layer updates")
            value = Value(inputs[index].type.with_shape(after.shape))
            inputs[index] = propagator.layouts.given(value, propagator.layouts.of(after))
    outputs = propagator.outputs(graph, inputs)
    diagnostics.extend(propagator.diagnostics)
    if any(change.symbol == steps for change in changes):
        text = (
            "the file takes one step a call, so its other operators are applied to each step alike"
        )
        diagnostics.note("size-assumed", text)
    return replace(model, graph=Graph(tuple(inputs), tuple(outputs)))
