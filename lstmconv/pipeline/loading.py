"""From an imported model to the one that the user means: canonical, and at the sizes asked for."""

from contextlib import suppress
from dataclasses import dataclass, replace

from lstmconv.diagnostics import Diagnostics, Note
from lstmconv.errors import Error, InvalidModelError, UnsupportedError, titled
from lstmconv.formats.options import ReadOptions, Shapes
from lstmconv.hints import Hint, Option
from lstmconv.ir import Model
from lstmconv.ops import Loop, Recurrent, operands_of
from lstmconv.passes.axes.baked_sizes import note_old_numbers
from lstmconv.passes.axes.mapping import TIME, axes_with
from lstmconv.passes.axes.resize import changed_axes, resize, with_time_named
from lstmconv.passes.canonical import Canonical, canonicalize
from lstmconv.passes.naming import with_layer_names
from lstmconv.passes.recover import recover
from lstmconv.passes.recover.leftovers import unrecovered_loops
from lstmconv.passes.simplify import simplify
from lstmconv.pipeline.importing import Imported, import_model


@dataclass(frozen=True, kw_only=True)
class Loaded:
    """This is the model that `load`, `run` and `inspect` show."""

    imported: Imported
    model: Model
    base: Canonical
    """`model` is this, with `shapes` propagated through its layers."""
    shapes: Shapes
    exported: Model | None
    """This is the canonical model at the file's own sizes, if that was needed on the way."""
    notes: tuple[Note, ...]


def load(imported: Imported) -> Loaded:
    """A graph that computes with its sizes takes the new ones. Any other has its layers resized."""
    loaded = _resized(_canonical(imported))
    if loaded.shapes:
        model = loaded.model
        outputs = zip(model.outputs, model.output_values)
        listed = ", ".join(f"{port.name!r} {list(value.shape)}" for port, value in outputs)
        text = f"the file's graph fixes other sizes, so its layers were resized, to give {listed}"
        loaded = replace(loaded, notes=(*loaded.notes, Note("resized", text)))
    return replace(loaded, notes=(*loaded.notes, *_singleton_guess(loaded)))


def load_to_stream(imported: Imported, frames: int) -> Loaded:
    """A model that takes one step a call is loaded as it is, if one frame is what is asked."""
    try:
        return load_with_time_axis(imported)
    except UnsupportedError:
        model = (loaded := load(imported)).model
        if frames == 1 and _takes_one_step(model) and (model.states or model.state_pairs):
            return loaded
        raise


def load_with_time_axis(imported: Imported) -> Loaded:
    """Load a model with `TIME` on its axis of time, so that it can be streamed."""
    base = _canonical(imported)
    if any(TIME.name in shape for shape in imported.shapes.values()):
        return _resized(base)
    with titled(f"cannot stream {imported.source.name}"):
        try:
            shapes = with_time_named(base.model, imported.shapes)
            loaded = _with_time_propagated(base, shapes)
        except UnsupportedError:
            _refuse_single_steps(base.model)
            raise
        layers = loaded.model.graph.find(Recurrent)
        if not any(axes_with(TIME, (node.input.shape[node.op.time_axis],)) for node in layers):
            _refuse_single_steps(base.model)
    return loaded


def _with_time_propagated(base: Loaded, shapes: Shapes) -> Loaded:
    """Make time dynamic. If that takes a guess, read the file again: its graph may know better."""
    imported = base.imported
    if not imported.source.file or not changed_axes(base.model, shapes):
        return _resized(replace(base, shapes=shapes))
    with suppress(UnsupportedError):
        if (loaded := _resized(replace(base, shapes=shapes))).notes == base.notes:
            return loaded
    options = imported.options | ReadOptions(shapes, signature=imported.signature)
    again = import_model(imported.source, options, one_of_all=not options.cuts)
    asked = imported.options | ReadOptions(shapes)
    return _resized(_canonical(replace(again, options=asked, notes=imported.notes)))


def _takes_one_step(model: Model) -> bool:
    return any(node.input.shape[node.op.time_axis] == 1 for node in model.graph.find(Recurrent))


def _refuse_single_steps(model: Model) -> None:
    if _takes_one_step(model):
        hint = Hint("leave {} out; {} keeps its state", Option("stream"), Option("state"))
        why = "it streams already, and cannot take more steps in a call"
        raise UnsupportedError(why, hint=hint)


def _canonical(imported: Imported) -> Loaded:
    """Bring a model into canonical form. Any `shapes` are still to be propagated."""
    diagnostics, own = Diagnostics(), None
    with titled(f"cannot read {imported.source.name}"):
        with suppress(InvalidModelError, UnsupportedError):
            if imported.symbolic_model:
                bound = resize(imported.symbolic_model, imported.shapes, diagnostics)
                own = canonicalize(bound, diagnostics)
        base = own or canonicalize(imported.model, diagnostics)
    for loop in unrecovered_loops(base.recovered.graph):
        diagnostics.note("loop-kept", f"{loop.at}: {loop.why}", loop.at)
    is_pending = imported.source.built or changed_axes(base.recovered, imported.shapes)
    return Loaded(
        imported=imported,
        model=base.recovered,
        base=base,
        shapes=imported.shapes if is_pending else {},
        exported=None if own else base.recovered,
        notes=(*with_layer_names(imported.notes, base.recovered.graph), *diagnostics),
    )


def _resized(loaded: Loaded) -> Loaded:
    diagnostics, imported = Diagnostics(loaded.notes), loaded.imported
    with titled(f"cannot give {imported.source.name} these shapes"):
        model = _propagated(loaded.base, loaded.shapes, diagnostics)
    if old := changed_axes(imported.model, {**imported.shapes, **loaded.shapes}):
        graph = (imported.symbolic_model if not loaded.shapes else None) or imported.model
        note_old_numbers(graph.graph, set(old.values()), diagnostics)
    return replace(loaded, model=model, notes=tuple(diagnostics))


def _propagated(base: Canonical, shapes: Shapes, diagnostics: Diagnostics) -> Model:
    """A masked loop is resized before it is recovered, as fusing it computes with its sizes."""
    try:
        return simplify(resize(base.recovered, shapes, diagnostics)) if shapes else base.recovered
    except UnsupportedError:
        with suppress(UnsupportedError):
            if base.simplified.graph.find(Loop):
                model = resize(base.simplified, shapes, diagnostics)
                return recover(simplify(model), Diagnostics())
        raise


def _singleton_guess(loaded: Loaded) -> list[Note]:
    old = changed_axes(loaded.imported.model, loaded.imported.shapes).values()
    layers = (node.op.extents(operands_of(node)) for node in loaded.model.graph.find(Recurrent))
    if 1 in old and (first := next(layers, None)) and first.steps == 1 != first.batch:
        text = f"the axis of size 1 is taken to be the batch; if it is not, name it {TIME}"
        return [Note("size-assumed", text)]
    return []


def with_symbolic_sizes(loaded: Loaded) -> Model | None:
    """Return the model with a symbol for each fixed axis that the options changed, if they did."""
    imported = loaded.imported
    if not (changed := changed_axes(imported.model, imported.shapes)):
        return None
    shapes = {
        name: [-1 if (name, axis) in changed else size for axis, size in enumerate(shape)]
        for name, shape in imported.shapes.items()
    }
    with suppress(Error):
        if imported.symbolic_model and not loaded.shapes:
            return canonicalize(imported.symbolic_model, Diagnostics()).recovered
        return _propagated(loaded.base, shapes, Diagnostics())
    return None
