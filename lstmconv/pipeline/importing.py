"""Runs a file's importer, and finds the cut that gets a model past a refusal."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from lstmconv import limits, progress
from lstmconv.diagnostics import Diagnostics, Note
from lstmconv.errors import Error, Problem, UnsupportedError, UsageError, titled
from lstmconv.formats.catalog import DEFAULT_SIGNATURE
from lstmconv.formats.cuts import NodeRef
from lstmconv.formats.options import ReadOptions, Shapes
from lstmconv.formats.reading import Declared, ImportContext
from lstmconv.formats.recorded import with_recorded_interface
from lstmconv.hints import Advice, Hint, Option, Together
from lstmconv.ir import Model, dims
from lstmconv.ops import Recurrent, unread
from lstmconv.passes import prepare
from lstmconv.passes.axes.baked_sizes import has_baked_sizes
from lstmconv.passes.axes.resize import bound, changed_axes
from lstmconv.passes.state.modes import with_live_states
from lstmconv.pipeline import signatures
from lstmconv.pipeline.source import ModelSource

_EXAMPLE_SIZE = 1


@dataclass(frozen=True, kw_only=True)
class Imported:
    """One signature of a source, as its importer gives it."""

    source: ModelSource
    options: ReadOptions
    signature: str | None = None
    model: Model
    """This has the sizes that the file fixes, which are the only ones that its runtime takes."""
    symbolic_model: Model | None = None
    """This has a symbol for each fixed axis that the options change, if the graph allows that."""
    context: ImportContext | None = None
    notes: tuple[Note, ...] = ()

    @property
    def shapes(self) -> Shapes:
        """Return the shapes that the options ask of inputs which are still there."""
        return _for_inputs(self.options.shapes, self.model) if self.context else self.options.shapes


class Attempt(NamedTuple):
    context: ImportContext
    result: Model | Error


def import_model(source: ModelSource, options: ReadOptions, one_of_all: bool = False) -> Imported:
    """Read one signature. It is `one_of_all` if the file's other signatures are converted too."""
    if source.built:
        if options.constants or options.signature or options.cut_inputs:
            raise UsageError("this model has no file to read again", hint="save it first")
        names = options.keep_outputs
        model = prepare.keep_outputs(source.built, names) if names else source.built
        return Imported(source=source, options=options, model=model)
    diagnostics = Diagnostics()
    with titled(f"cannot read {source.name}"), progress.step(f"Reading {source.name}"):
        chosen = signatures.choose(source, options, one_of_all, diagnostics)
        context, model, symbolic = _read(source, chosen)
    diagnostics.extend(context.diagnostics)

    def finished(model: Model) -> Model:
        model = with_recorded_interface(model, chosen.signature or DEFAULT_SIGNATURE, diagnostics)
        return _without_dead_state(model, diagnostics)

    return Imported(
        source=source,
        options=options,
        signature=chosen.signature,
        model=finished(model),
        symbolic_model=symbolic and finished(symbolic),
        context=context,
        notes=tuple(diagnostics),
    )


def _read(source: ModelSource, options: ReadOptions) -> tuple[ImportContext, Model, Model | None]:
    """Return the model at the file's sizes, and with symbols if its graph computes with those.

    A graph that cannot be read with the options' shapes at all is read again with its own.
    """
    context, result = attempt(source, options)
    if isinstance(result, Model):
        old = {s: n for dim, n in context.exported_sizes.items() if (s := dims.as_symbol(dim))}
        if not old:
            return context, result, None
        is_baked = context.has_baked_sizes or has_baked_sizes(result.graph, old)
        try:
            return context, bound(result, old), None if is_baked else result
        except Error as error:
            result = error
    if options.shapes and not isinstance(result, UsageError):
        cut = {name: each for name, each in options.shapes.items() if name in options.cut_inputs}
        other, model = attempt(source, replace(options, shapes=cut))
        if isinstance(model, Model) and changed_axes(model, _for_inputs(options.shapes, model)):
            return other, model, None
    with _cut_hints(source, context, {}):
        raise result


def attempt(source: ModelSource, options: ReadOptions) -> Attempt:
    """Where the graph ties dynamic axes to others, or to numbers, this starts again."""
    tensors = _types_at_cut(source, options) if options.cut_inputs else {}
    context = ImportContext(options, {}, dict(tensors))
    while True:
        result = _read_once(source, context)
        if not context.ties:
            return Attempt(context, result)
        context = ImportContext(options, context.implied | context.ties, dict(tensors))


def _read_once(source: ModelSource, context: ImportContext) -> Model | Error:
    assert source.file and source.format
    try:
        with (
            limits.metered_folding(source.file.size),
            dims.accepting_implied(context.accepts_implied),
        ):
            return source.format.read(source.file, context)
    except Error as error:
        return error
    except Exception as error:
        if not context.has_baked_sizes and not context.ties:
            raise
        # Past a baked or tied size, a rule may meet a symbol where it relies on that size's number.
        return UnsupportedError(f"the graph has its sizes built in: {error}")


def _for_inputs(shapes: Shapes, model: Model) -> Shapes:
    return {k: v for k, v in shapes.items() if any(port.answers_to(k) for port in model.inputs)}


def _without_dead_state(model: Model, diagnostics: Diagnostics) -> Model:
    live = with_live_states(model)
    for state, (before, after) in zip(model.states, model.state_values):
        if state not in live.states and before is not after:
            text = f"the variable {state.name!r} is dropped, as no output depends on it"
            diagnostics.note("variable-frozen", text)
    return live


def _types_at_cut(source: ModelSource, options: ReadOptions) -> dict[str, Declared]:
    """Find the types of the cut inputs, by reading what is cut away as far as that goes."""
    shapes, constants = (
        {name: each for name, each in given.items() if name not in options.cut_inputs}
        for given in (options.shapes, options.constants)
    )
    before = ReadOptions(shapes, constants, options.signature, options.cut_inputs)
    context = attempt(source, before).context
    new = context.new_sizes
    return {
        name: replace(each, shape=each.shape and tuple(dims.substitute(d, new) for d in each.shape))
        for name, each in context.tensors.items()
    }


def refuse_unread(imported: Imported) -> None:
    """Refuse a model with an unknown operator, for a caller that cannot hand one on."""
    if problems := unread(imported.model.graph):
        with titled(f"cannot read {imported.source.name}"), cut_hints(imported, imported.model):
            raise UnsupportedError.of(problems)


@contextmanager
def cut_hints(imported: Imported, model: Model) -> Iterator[None]:
    """Give a hint to each refusal that has none: where to cut the model, if that would help."""
    layers = {node.place: node.origin.place for node in model.graph.find(Recurrent)}
    with _cut_hints(imported.source, imported.context, layers):
        yield


@contextmanager
def _cut_hints(
    source: ModelSource, context: ImportContext | None, layers: dict[str, str]
) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        places = (layers.get(each.at, each.at) for each in error.problems if not each.hint)
        refused = {context.places[at] for at in places if context and at in context.places}
        cut = context and refused and _cut_around(source, context, refused)
        hint = cut or "export the model without it"
        error.problems = [Problem(p.why, p.at, p.hint or hint) for p in error.problems]
        raise


def _cut_around(source: ModelSource, context: ImportContext, refused: set[NodeRef]) -> Advice:
    """Offer a cut only if the rest can be read, or if only its sizes may stand in the way."""
    graph, options = context.name_graph, context.options
    indexes = {ref.index for ref in refused}
    kept, nearest = graph.cuts_to_exclude({ref for ref in graph.nodes if ref.index in indexes})
    later = graph.narrowed(nearest) if len(nearest) > 1 else []
    unsure: Advice = ""
    for fed in [nearest, later] if later else [nearest] if kept or nearest else []:
        shapes = _example_shapes(context, fed)
        cut = ReadOptions(shapes, keep_outputs=kept, cut_inputs=fed)
        other, rest = attempt(source, options | cut)
        problems = unread(rest.graph) if isinstance(rest, Model) else rest.problems
        if not problems and all(shapes.values()):
            parts = {"keep_outputs": kept, "cut_inputs": fed, "shapes": shapes}
            flags = [Option(keyword, value) for keyword, value in parts.items() if value]
            replaced = kept and options.keep_outputs
            instead = f" in place of the {Option('keep_outputs')} given" if replaced else ""
            return Hint("{}{}, to convert the rest of the model", Together(*flags), instead)
        sized = {ref.index for ref in graph.downstream(shapes)}
        blamed = {other.places[each.at].index for each in problems if each.at in other.places}
        if shapes and blamed <= sized:
            names = Option("cut_inputs", fed)
            unsure = Hint("{}, with {} for the sizes there", names, Option("shapes"))
    return unsure


def _example_shapes(context: ImportContext, names: list[str]) -> Shapes:
    """Guess the shapes that are unknown. Most often a lookup's result has the shape of its keys."""
    shapes, tensors = {}, context.tensors
    for name in (name for name in names if tensors.get(name, Declared()).shape is None):
        producer = context.name_graph.producers[name][0]
        given = (tensors.get(each, Declared()) for each in producer.inputs)
        like = next((t.shape for t in given if t.shape and t.dtype != "resource"), ())
        shapes[name] = tuple(
            dim if isinstance(dim, int) and dim > 0 else _EXAMPLE_SIZE for dim in like
        )
    return shapes
