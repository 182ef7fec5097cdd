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
from lstmconv.ir import Bindings, Dim, Graph, Model, Port, Symbol, Value, dims, replay
from lstmconv.ir.dims import ImpliedSizeError
from lstmconv.ir.model import find_port
from lstmconv.passes.axes.framing import with_gathers_explained
from lstmconv.passes.axes.mapping import TIME
from lstmconv.passes.axes.propagate import AxisPropagator
from lstmconv.passes.state.slots import find_pairs

Shapes: TypeAlias = Mapping[str, Sequence[int | str]]
"""For some inputs, each axis's size. A name makes it dynamic, and so does -1."""

_EXPORT = "export the model with these sizes, or with dynamic axes"


def wanted_size(port: Port, axis: int, size: int | str, own: Dim) -> Dim:
    """What an entry of `Shapes` asks of an axis that is `own` now."""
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
            model = _freed(with_gathers_explained(model), changes, diagnostics)
        for change in changes:
            other = sizes.setdefault(change.symbol, change.new)
            if other != change.new and not (dims.as_symbol(other) and dims.as_symbol(change.new)):
                why = f"the graph ties two axes that are given the sizes {other} and {change.new}"
                raise UsageError(why, hint="one size for both")
        return bound(model, sizes)
    except LimitError:
        raise
    except (InvalidModelError, UnsupportedError) as error:
        cause = "the graph depends on the sizes that it was exported with"
        raise UnsupportedError.of(
            Problem(f"{cause}: {each.why}", each.at, each.hint or _EXPORT)
            for each in error.problems
        ) from error


def bound(model: Model, sizes: Bindings) -> Model:
    """With sizes, or other symbols, for some dynamic axes."""
    inputs = tuple(
        Value(value.type.with_shape(dims.substitute(dim, sizes) for dim in value.shape))
        for value in model.graph.inputs
    )
    return model.with_graph(Graph(inputs, replay(model.graph, inputs, sizes)))


def is_single_step(model: Model, value: Value, axis: int, is_no_batch: bool = False) -> bool:
    """Whether an input's axis of size 1 is time. Of two such axes, the batch comes first."""
    layers = [node.op.extents(ops.operands_of(node)) for node in model.graph.find(ops.Recurrent)]
    ones = [k for k, dim in enumerate(value.shape) if dim == 1]
    return value.rank > 1 and any(
        each.steps == 1 and (is_no_batch or ones[0] < axis or (each.batch != 1 and len(ones) == 1))
        for each in layers
    )


def _changes(model: Model, shapes: Shapes) -> tuple[list[_Change], dict[Symbol, Dim]]:
    """Those of fixed axes, and the new sizes of dynamic ones."""
    pairs = find_pairs(model)
    keeps_batch = any(
        tuple(shape) == model.input_values[index].shape
        for name, shape in shapes.items()
        if (index := find_port(model.inputs, name, "input")) in pairs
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
                sizes.setdefault(symbol, new)
            elif isinstance(old, int) and new != old:
                # Nothing in a graph ties axes of size 1, so their roles do.
                is_time = old == 1 and is_single_step(
                    model, value, axis, keeps_batch or size == TIME.name
                )
                role = "steps" if is_time else "rows"
                symbol = Symbol(f"<{role}>" if old == 1 else f"<{port.name} {axis}>")
                if any((each.index, each.symbol) == (index, symbol) for each in changes):
                    why = f"only one of the axes of size 1 in {port.name!r} can be its {role}"
                    raise UnsupportedError(why, hint=_EXPORT)
                changes.append(_Change(index, axis, old, new, symbol))
    return changes, sizes


def _freed(model: Model, changes: Sequence[_Change], diagnostics: Diagnostics) -> Model:
    """Where the graph ties two axes, this starts again with one symbol for both."""
    while True:
        try:
            with suppress(UnsupportedError, InvalidModelError):
                return _followed(model, changes, diagnostics, repeats=True)
            return _followed(model, changes, diagnostics, repeats=False)
        except ImpliedSizeError as error:
            symbols = {change.symbol for change in changes}
            if not (tied := dims.as_symbol(error.size)) or not {tied, error.symbol} <= symbols:
                raise
            for change in changes:
                change.symbol = tied if change.symbol == error.symbol else change.symbol


def _followed(
    model: Model, changes: Sequence[_Change], diagnostics: Diagnostics, repeats: bool
) -> Model:
    graph, steps = model.graph, Symbol("<steps>")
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
        k: v for k, v in (*find_pairs(model).items(), *hidden) if inputs[k] is graph.inputs[k]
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
