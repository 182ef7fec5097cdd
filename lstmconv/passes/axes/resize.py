"""Giving a model other input sizes than those that its exporter built into it, or dynamic ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import (
    AmbiguousSizeError,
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
from lstmconv.passes.axes.constants import doubt_single_positions, with_lengths_in_numbers
from lstmconv.passes.axes.framing import with_gathers_as_slices
from lstmconv.passes.axes.mapping import TIME
from lstmconv.passes.axes.propagate import AxisPropagator
from lstmconv.passes.axes.readings import Assumptions, Chooser, Search, key_of
from lstmconv.passes.state.slots import state_inputs

Shapes: TypeAlias = Mapping[str, Sequence[int | str]]
"""These give some inputs a size for each axis. A name makes it dynamic, and so does -1."""

_EXPORT = "export the model with these sizes, or with dynamic axes"
_STEPS, _ROWS = Symbol("<steps>"), Symbol("<rows>")


def wanted_size(port: Port, axis: int, size: int | str, own: Dim) -> Dim:
    """Return the size that an entry of `Shapes` asks of an axis whose size is `own` now."""
    if size == -1:
        return Symbol(f"{port.name}_{axis}").dim if isinstance(own, int) else own
    return Symbol(size).dim if isinstance(size, str) else size


@dataclass(frozen=True)
class _Change:
    index: int
    axis: int
    old: int
    new: Dim
    symbol: Symbol


def resize(
    model: Model,
    shapes: Shapes,
    diagnostics: Diagnostics,
    assumptions: Assumptions | None = None,
    file: Model | None = None,
) -> Model:
    """Each changed axis becomes a symbol, is followed through the graph, and gets its new size.

    `file` is the model as it was imported, if `model` has been simplified.
    """
    changes, sizes = _changes(model, shapes)
    try:
        if changes:
            assumptions, is_own = (
                assumptions or Assumptions(),
                not file or file.graph is model.graph,
            )
            model, file = with_gathers_as_slices(model), file or model
            file = file.with_graph(model.graph) if is_own else file
            chooser, (resized, sizes) = _search(model, file, changes, sizes, assumptions)
            _doubt_singletons(model, file, changes, chooser)
            model = _concluded(resized, file.graph, chooser, diagnostics)
        return _with_roles(bound(model, sizes), shapes, changes)
    except (LimitError, AmbiguousSizeError):
        raise
    except (InvalidModelError, UnsupportedError) as error:
        cause = "the graph depends on the sizes that it was exported with"
        raise UnsupportedError.of(
            Problem(f"{cause}: {each.why}", each.at, each.hint or _EXPORT)
            for each in error.problems
        ) from error


def resize_symbolic(
    model: Model, old: Bindings, shapes: Shapes, diagnostics: Diagnostics, assumptions: Assumptions
) -> Model:
    """Resize a model that was read with a symbol for each changed axis, whose sizes were `old`."""
    sizes = _changes(model, shapes)[1]
    chooser = Chooser(assumptions, old, {symbol: sizes.get(symbol, symbol.dim) for symbol in old})
    return resize(_concluded(model, model.graph, chooser, diagnostics), shapes, diagnostics)


def _concluded(model: Model, file: Graph, chooser: Chooser, diagnostics: Diagnostics) -> Model:
    graph = with_lengths_in_numbers(model.graph, file, chooser)
    if not _has_state(model):
        doubt_single_positions(graph, chooser)
    chooser.conclude()
    for place, subject, readings, pick in chooser.asked if chooser.assumptions.settled else ():
        if subject:
            said = Option("assume", {key_of(place): readings[pick].assumption})
            text = f"{place}: {subject}; the file's length fits {said}: {readings[pick].meaning}"
            diagnostics.note("size-assumed", text, place)
    return model.with_graph(graph)


def _has_state(model: Model) -> bool:
    """One step of such a model is one call, so more steps mean as many calls."""
    return bool(model.states or model.state_pairs or state_inputs(model))


def _doubt_singletons(
    model: Model, file: Model, changes: Sequence[_Change], chooser: Chooser
) -> None:
    """A file does not show what it does along an axis of size 1, nor always which axis that is."""
    layers = file.graph.find(ops.Recurrent)
    may_be_swapped = any(n.op.time_major and n.input.shape[:2] == (1, 1) for n in layers)
    rows = (each for each in changes if each.symbol == _ROWS)
    has_rows = any(each.axis in (0, model.axes(each.index).batch) for each in rows)
    for change in changes:
        place, shape = (
            f"input {model.inputs[change.index].name!r}",
            model.input_values[change.index].shape,
        )
        is_step = change.symbol == _STEPS or (change.symbol == _ROWS and not has_rows)
        if is_step and not _has_state(model):
            subject = "the file has one step, so it does not show which operators work along time"
            meaning = "all but the recurrent layers treat each step alike"
            chooser.confirm(place, subject, meaning, change.symbol.dim)
        is_known = file.interface.axes or model.state_pairs or change.new == Symbol("batch").dim
        has_two = len(shape) > 2 and shape[:2] == (1, 1) and may_be_swapped
        if change.symbol == _ROWS and has_two and not is_known:
            subject = "the file has one row and one step, and does not show which is which"
            meaning = f"axis {change.axis} is the batch; if it is not, name it {TIME}"
            chooser.confirm(place, subject, meaning, change.symbol.dim)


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


def _search(
    model: Model, file: Model, changes: Sequence[_Change], sizes: Bindings, assumptions: Assumptions
) -> tuple[Chooser, tuple[Model, dict[Symbol, Dim]]]:
    """Two formulas that meet are taken to be equal only if no reading makes them so."""
    old, new = ({c.symbol: getattr(c, side) for c in changes} for side in ("old", "new"))
    start = partial(Chooser, assumptions, old, new)
    build = partial(_with_symbols, model, file, changes, sizes)
    try:
        return Search(start, partial(build, trusts=False)).result()
    except UnsupportedError:
        return Search(start, partial(build, trusts=True)).result()


def _with_symbols(
    model: Model,
    file: Model,
    changes: Sequence[_Change],
    given: Bindings,
    chooser: Chooser,
    trusts: bool,
) -> tuple[Model, dict[Symbol, Dim]]:
    """Return the model with its symbols, and their new sizes, which it has been shown to take.

    Where the graph ties two axes, this starts again with one symbol for both.
    """
    sizes = dict(given)
    for change in changes:
        _assign(sizes, change.symbol, change.new)
    try:
        resized = _propagated(model, changes, AxisPropagator(chooser, file, [_STEPS.dim], trusts))
    except ImpliedSizeError as error:
        tied = dims.as_symbol(error.size)
        pair = [each for each in changes if each.symbol in (tied, error.symbol)]
        if not tied or len({each.symbol for each in pair}) < 2:
            raise
        if chooser.asked and len({c.index for c in pair}) < len({c.new for c in pair}):
            raise  # a reading has taken one axis of an input for another
        changes = [replace(each, symbol=tied) if each in pair else each for each in changes]
        chooser.start_again()
        return _with_symbols(model, file, changes, given, chooser, trusts)
    bound(resized, sizes)
    return resized, sizes


def _propagated(model: Model, changes: Sequence[_Change], propagator: AxisPropagator) -> Model:
    graph, steps = model.graph, _STEPS
    inputs = list(graph.inputs)
    for change in changes:
        shape = list(inputs[change.index].shape)
        shape[change.axis] = change.symbol.dim
        inputs[change.index] = Value(inputs[change.index].type.with_shape(shape))
    hidden = zip(
        range(len(model.inputs), len(inputs)), range(len(model.outputs), len(graph.outputs))
    )
    pairs = {**model.state_pairs, **dict(hidden)}
    states = {k: v for k, v in pairs.items() if inputs[k] is graph.inputs[k]}
    if states:  # a run from zeros shows which of the axes each state has
        zeros = [
            ops.zeros(v.shape, v.dtype, v.type.quantization) if k in states else v
            for k, v in enumerate(inputs)
        ]
        outputs = propagator.outputs(graph, zeros, pairs.values())
        for index, after in ((k, outputs[v]) for k, v in states.items()):
            if steps in dims.symbols_in(after.shape):
                raise UnsupportedError("it keeps a state that no recurrent layer updates")
            value = Value(inputs[index].type.with_shape(after.shape))
            inputs[index] = propagator.layouts.given(value, propagator.layouts.of(after))
    outputs = propagator.outputs(graph, inputs, pairs.values())
    return replace(model, graph=Graph(tuple(inputs), tuple(outputs)))
