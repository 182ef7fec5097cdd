"""Giving the shapes that are asked for to the file's own graph, or else resizing its layers."""

from contextlib import suppress
from dataclasses import replace

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error, UnsupportedError, UsageError
from lstmconv.formats.options import ReadOptions
from lstmconv.ir import Model, Symbol, dims
from lstmconv.ir.model import find_port
from lstmconv.ops import Loop, Recurrent, operands_of
from lstmconv.passes.axes.baked_sizes import has_baked_sizes, note_old_numbers
from lstmconv.passes.axes.mapping import TIME
from lstmconv.passes.axes.resize import Shapes, resize
from lstmconv.passes.recover import recover
from lstmconv.passes.simplify import simplify
from lstmconv.pipeline.importing import import_file
from lstmconv.pipeline.job import Job


def import_with_shapes(job: Job, options: ReadOptions) -> Model:
    """The file's own graph knows best what its sizes mean, unless it has the old ones built in."""
    try:
        model = import_file(job, options)
    except UsageError:
        raise
    except Error:
        context = job.context
        with suppress(Error):
            if options.shapes and changed_axes(model := _as_exported(job, options), options.shapes):
                return model
        job.context, job.pending_shapes = context, {}
        raise
    assert job.context
    is_refixed = changed_axes(model, options.shapes)
    return _as_exported(job, options) if is_refixed or _has_old_sizes(job, options) else model


def exported_options(options: ReadOptions) -> ReadOptions:
    """Only a cut needs a shape in order to be read."""
    return replace(
        options, shapes={k: v for k, v in options.shapes.items() if k in options.cut_inputs}
    )


def _as_exported(job: Job, options: ReadOptions) -> Model:
    model = import_file(job, exported_options(options))
    job.pending_shapes = {
        name: shape
        for name, shape in options.shapes.items()
        if any(p.answers_to(name) for p in model.inputs)
    }
    return model


def changed_axes(model: Model, shapes: Shapes) -> list[tuple[str, int]]:
    """The axes that are fixed in the model, and for which the shapes ask something else."""
    return [
        (name, axis)
        for name, shape in shapes.items()
        if any(port.answers_to(name) for port in model.inputs)
        for axis, dim in enumerate(model.input_values[find_port(model.inputs, name, "input")].shape)
        if isinstance(dim, int) and axis < len(shape) and dim != shape[axis]
    ]


def _has_old_sizes(job: Job, options: ReadOptions) -> bool:
    """With symbols in their place, a size that was built in stands out as a number."""
    assert job.context
    if not (resized := job.context.resized):
        return False
    shapes = {
        name: [
            -1
            if isinstance(size, int) and any(p.answers_to(name) and a == axis for p, a in resized)
            else size
            for axis, size in enumerate(shape)
        ]
        for name, shape in options.shapes.items()
    }
    try:
        model = import_file(job.restarted(options), replace(options, shapes=shapes))
    except UnsupportedError:
        return False
    except Error:
        return True
    values = dict(zip(model.inputs, model.input_values))
    old: dict[Symbol, int] = {}
    for (port, axis), size in resized.items():
        if port in values:
            if not (symbol := dims.as_symbol(values[port].shape[axis])):
                return True
            old[symbol] = size
    return has_baked_sizes(model.graph, old)


def resized(job: Job, unrecovered: Model) -> Model:
    """A masked loop is resized before it is recovered, as fusing it computes with its sizes."""
    try:
        return simplify(resize(job.model, job.pending_shapes, job.diagnostics))
    except UnsupportedError:
        with suppress(UnsupportedError):
            if unrecovered.graph.find(Loop):
                model = resize(unrecovered, job.pending_shapes, job.diagnostics)
                return recover(simplify(model), Diagnostics())
        raise


def note_readings(job: Job, read: Model, model: Model) -> None:
    """On what the file leaves open, whichever way the model came by its new sizes."""
    old = list(job.context.resized.values()) if job.context else []
    inputs = {
        name: read.input_values[find_port(read.inputs, name, "input")]
        for name in job.pending_shapes
    }
    old += dims.static(
        inputs[name].shape[axis] for name, axis in changed_axes(read, job.pending_shapes)
    )
    if not old:
        return
    note_old_numbers(read.graph, set(old), job.diagnostics)
    layers = (node.op.extents(operands_of(node)) for node in model.graph.find(Recurrent))
    if (
        1 in old
        and (first := next(layers, None))
        and first.steps == 1 != first.batch
        and not job.options.stream
    ):
        text = f"the axis of size 1 is taken to be the batch; if it is not, name it {TIME}"
        job.diagnostics.note("size-assumed", text)
