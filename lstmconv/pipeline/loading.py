"""From an imported model to the one that the user means: canonical, and at the sizes asked for."""

from contextlib import suppress
from dataclasses import dataclass, replace

from lstmconv.diagnostics import Diagnostics, Note
from lstmconv.errors import AmbiguousSizeError, Error, InvalidModelError, UnsupportedError, titled
from lstmconv.formats.options import ReadOptions, Shapes
from lstmconv.hints import Hint, Option
from lstmconv.ir import Model, dims
from lstmconv.ops import Loop, Recurrent
from lstmconv.passes.axes.mapping import TIME, axes_with
from lstmconv.passes.axes.readings import Assumptions
from lstmconv.passes.axes.resize import changed_axes, resize, resize_symbolic, with_time_named
from lstmconv.passes.canonical import Canonical, canonicalize
from lstmconv.passes.naming import with_layer_names
from lstmconv.passes.recover import recover
from lstmconv.passes.recover.leftovers import unrecovered_loops
from lstmconv.passes.simplify import simplify
from lstmconv.passes.state.modes import with_states_named
from lstmconv.pipeline.importing import Imported, import_model

_COPYING = {"gather", "slice", "strided_slice", "squeeze", "unsqueeze", "reshape", "identity"}
_COPYING |= {"cast", "sqrt"}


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
    assumptions: Assumptions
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
    return _with_keys_checked(loaded)


def load_to_stream(imported: Imported, frames: int) -> Loaded:
    """A model that takes one step a call is loaded as it is, if one frame is what is asked."""
    try:
        return _with_keys_checked(load_with_time_axis(imported))
    except AmbiguousSizeError:
        raise
    except UnsupportedError:
        model = (loaded := load(imported)).model
        if frames == 1 and _takes_one_step(model) and (model.states or model.state_pairs):
            return loaded
        raise


def _with_keys_checked(loaded: Loaded) -> Loaded:
    """A key may be meant for another signature, or for a part that is cut away."""
    imported = loaded.imported
    if (
        imported.options.assume
        and not imported.options.cuts
        and len(imported.source.signatures) < 2
    ):
        loaded.assumptions.check_keys()
    return loaded


def load_with_time_axis(imported: Imported) -> Loaded:
    """Load a model with `TIME` on its axis of time, so that it can be streamed."""
    base = _canonical(imported, streams=True)
    if any(TIME.name in shape for shape in imported.shapes.values()):
        return _resized(base)
    with titled(f"cannot stream {imported.source.name}"):
        try:
            shapes = with_time_named(base.model, imported.shapes)
            loaded = _with_time_propagated(base, shapes)
        except AmbiguousSizeError:
            raise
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
    if not imported.source.file or not (old := changed_axes(base.model, shapes).values()):
        return _resized(replace(base, shapes=shapes))
    with suppress(UnsupportedError):
        if 1 not in old and (loaded := _resized(replace(base, shapes=shapes))).notes == base.notes:
            return loaded
    options = imported.options | ReadOptions(shapes, signature=imported.signature)
    again = import_model(imported.source, options, one_of_all=not options.cuts)
    asked = imported.options | ReadOptions(shapes)
    return _resized(_canonical(replace(again, options=asked, notes=imported.notes), streams=True))


def _takes_one_step(model: Model) -> bool:
    return any(node.input.shape[node.op.time_axis] == 1 for node in model.graph.find(Recurrent))


def _refuse_single_steps(model: Model) -> None:
    if _takes_one_step(model):
        hint = Hint("leave {} out; {} keeps its state", Option("stream"), Option("state"))
        why = "it streams already, and cannot take more steps in a call"
        raise UnsupportedError(why, hint=hint)


def _canonical(imported: Imported, streams: bool = False) -> Loaded:
    """Bring a model into canonical form. Any `shapes` are still to be propagated."""
    diagnostics, own = Diagnostics(), None
    assumptions = Assumptions(
        imported.options.assume, [TIME] if streams else [], *_computed(imported)
    )
    try:
        with titled(f"cannot give {imported.source.name} these shapes"):
            bound = _from_symbolic(imported, imported.shapes, diagnostics, assumptions)
            own = bound and canonicalize(bound, diagnostics)
    except AmbiguousSizeError:
        raise
    except (InvalidModelError, UnsupportedError):
        pass
    with titled(f"cannot read {imported.source.name}"):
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
        assumptions=assumptions,
        notes=(*with_layer_names(imported.notes, base.recovered.graph), *diagnostics),
    )


def _computed(imported: Imported) -> tuple[set[str], set[str]]:
    """Return the places of the nodes that the file gives numbers computed from a tensor's shape.

    The second set has those among them whose numbers have met no arithmetic but a root.
    """
    if not imported.context:
        return set(), set()
    graph = imported.context.name_graph
    data, sizes, copies = set(graph.inputs.values()), set[str](), set[str]()
    found: dict[int, bool] = {}
    for ref in graph.nodes:
        kind = ref.kind.lower()
        reads_data, reads_sizes = (not names.isdisjoint(ref.inputs) for names in (data, sizes))
        if reads_data or reads_sizes:
            is_data = reads_data and kind not in ("shape", "size")
            (data if is_data else sizes).update(filter(None, ref.outputs))
        if kind == "shape" or (kind in _COPYING and not copies.isdisjoint(ref.inputs[:1])):
            copies.update(ref.outputs)
        if reads_data and reads_sizes:
            found[ref.index] = copies.issuperset(sizes.intersection(ref.inputs))
    places = {
        p: found[ref.index] for p, ref in imported.context.places.items() if ref.index in found
    }
    return set(places), {place for place, is_copied in places.items() if is_copied}


def _from_symbolic(
    imported: Imported, shapes: Shapes, diagnostics: Diagnostics, assumptions: Assumptions
) -> Model | None:
    if not imported.symbolic_model or not imported.context:
        return None
    sizes = imported.context.exported_sizes.items()
    old = {symbol: size for dim, size in sizes if (symbol := dims.as_symbol(dim))}
    return resize_symbolic(imported.symbolic_model, old, shapes, diagnostics, assumptions)


def _resized(loaded: Loaded) -> Loaded:
    diagnostics = Diagnostics(loaded.notes)
    with titled(f"cannot give {loaded.imported.source.name} these shapes"):
        model = _propagated(loaded, loaded.shapes, diagnostics, loaded.assumptions)
    return replace(loaded, model=model, notes=tuple(diagnostics))


def _propagated(
    loaded: Loaded, shapes: Shapes, diagnostics: Diagnostics, assumptions: Assumptions
) -> Model:
    """Resize the first form of the model that allows it.

    The file's own operators say most, but unrolled steps have to be recovered first. A masked loop
    is resized before it is recovered, as fusing it computes with its sizes.
    """
    (recovered, simplified), file = loaded.base, loaded.imported.model
    if not shapes:
        return recovered
    forms = [recovered, simplified] if simplified.graph.find(Loop) else [recovered]
    layers = {len(each.graph.find(Recurrent)) for each in (file, recovered)}
    is_plain = len(layers) == 1 and not any(each.graph.find(Loop) for each in (file, *forms))
    if loaded.exported and is_plain and set(changed_axes(recovered, shapes).values()) - {1}:
        forms.insert(0, replace(file, interface=recovered.interface))
    errors = []
    for form in forms:
        try:
            model = simplify(resize(form, shapes, diagnostics, assumptions, file))
        except AmbiguousSizeError:
            raise
        except UnsupportedError as error:
            errors.append(error)
            continue
        if form is recovered:
            return model
        model = recover(model, Diagnostics())
        return with_states_named(model) if model.states else model
    raise errors[0]


def with_symbolic_sizes(loaded: Loaded) -> Model | None:
    """Return the model with a symbol for each fixed axis that the options changed, if they did."""
    imported = loaded.imported
    if not (changed := changed_axes(imported.model, imported.shapes)):
        return None
    shapes = {
        name: [-1 if (name, axis) in changed else size for axis, size in enumerate(shape)]
        for name, shape in imported.shapes.items()
    }
    assumptions = Assumptions({**loaded.assumptions.taken, **imported.options.assume}, settled=None)
    with suppress(Error):
        if not loaded.shapes and (
            model := _from_symbolic(imported, {}, Diagnostics(), assumptions)
        ):
            return canonicalize(model, Diagnostics()).recovered
        return _propagated(loaded, shapes, Diagnostics(), assumptions)
    return None
