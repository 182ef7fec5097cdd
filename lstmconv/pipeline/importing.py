"""Running a file's importer, and finding the cut that gets a model past a refusal."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from lstmconv import limits
from lstmconv.errors import Error, Problem, UnsupportedError
from lstmconv.formats.cuts import NodeRef
from lstmconv.formats.options import ReadOptions
from lstmconv.formats.reading import Declared, ImportContext
from lstmconv.hints import Advice, Hint, Option, Together
from lstmconv.ir import Dim, Model, Symbol
from lstmconv.ir.dims import ImpliedSizeError
from lstmconv.ops import unread
from lstmconv.pipeline.job import Job

_EXAMPLE_SIZE = 1


def import_file(job: Job, options: ReadOptions) -> Model:
    """Where the graph ties one dynamic axis to another, or to a number, this starts again."""
    assert job.source and job.format
    implied: dict[Symbol, Dim] = {}
    tensors = _types_at_cut(job, options) if options.cut_inputs else {}
    while True:
        job.context = ImportContext(options, implied, dict(tensors))
        try:
            with limits.metered_folding(job.source.size):
                return job.format.read(job.source, job.context)
        except ImpliedSizeError as error:
            if error.symbol in implied:
                raise
            implied[error.symbol] = error.size


def _types_at_cut(job: Job, options: ReadOptions) -> dict[str, Declared]:
    """They come from reading what is cut away, as far as that goes."""
    shapes, constants = (
        {name: each for name, each in given.items() if name not in options.cut_inputs}
        for given in (options.shapes, options.constants)
    )
    before = job.restarted(options)
    with suppress(Error):
        import_file(before, ReadOptions(shapes, constants, options.signature, options.cut_inputs))
    return before.context.tensors if before.context else {}


@contextmanager
def advising(job: Job) -> Iterator[None]:
    """Give a hint to each refusal that has none: where to cut the model, if that would help."""
    try:
        yield
    except UnsupportedError as error:
        places = job.context.places if job.context else {}
        refused = {
            places[each.at] for each in error.problems if not each.hint and each.at in places
        }
        hint = (refused and _cut_around(job, refused)) or "export the model without it"
        error.problems = [Problem(p.why, p.at, p.hint or hint) for p in error.problems]
        raise


def _cut_around(job: Job, refused: set[NodeRef]) -> Advice:
    assert job.context
    name_graph, tensors, options = job.context.name_graph, job.context.tensors, job.context.options
    kept, fed = name_graph.around(
        {ref for ref in name_graph.nodes if ref.index in {r.index for r in refused}}
    )
    shapes = {}
    for name in (name for name in fed if tensors.get(name, Declared()).shape is None):
        # Most often it is a lookup, whose result has the shape of its keys.
        given = (tensors.get(each, Declared()) for each in name_graph.producers[name][0].inputs)
        like = next((t.shape for t in given if t.shape and t.dtype != "resource"), ())
        shapes[name] = tuple(
            dim if isinstance(dim, int) and dim > 0 else _EXAMPLE_SIZE for dim in like
        )
    cut = ReadOptions(shapes, keep_outputs=kept, cut_inputs=fed)
    with suppress(Error):
        if (kept or fed) and not unread(import_file(job.restarted(options), options | cut).graph):
            parts = {"keep_outputs": kept, "cut_inputs": fed, "shapes": shapes}
            flags = [Option(keyword, value) for keyword, value in parts.items() if value]
            replaced = kept and options.keep_outputs
            instead = f" in place of the {Option('keep_outputs')} given" if replaced else ""
            return Hint("{}{}, to convert the rest of the model", Together(*flags), instead)
    if shapes:
        names = Option("cut_inputs", fed)
        return Hint("{}, with {} for the sizes there", names, Option("shapes"))
    return ""
