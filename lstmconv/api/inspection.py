"""What a model holds, and what each target would make of it."""

import copy
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from lstmconv.api import summary
from lstmconv.api.keywords import ReadKeywords, takes
from lstmconv.api.model import Model, ModelLike, source_of, whole_model
from lstmconv.api.summary import InnerTensorInfo, LayerInfo, StateInfo, TensorInfo
from lstmconv.choices import ProfileName
from lstmconv.diagnostics import Diagnostics, Note, note_fields
from lstmconv.errors import LimitError, Problem, UnsupportedError
from lstmconv.formats.catalog import DEFAULT_SIGNATURE, STANDALONE, TARGETS, Format
from lstmconv.formats.files import Source
from lstmconv.formats.mapping import releasing
from lstmconv.formats.options import ExportOptions
from lstmconv.hints import Advice
from lstmconv.passes.naming import layers_of
from lstmconv.passes.plan import LayerPlan
from lstmconv.passes.recover.leftovers import unrecovered_loops
from lstmconv.pipeline import signatures
from lstmconv.pipeline.adapting import adapt
from lstmconv.pipeline.importing import attempt, cut_hints
from lstmconv.pipeline.loading import Loaded
from lstmconv.pipeline.lowering import lower, plan
from lstmconv.pipeline.options import Options
from lstmconv.pipeline.reach import Reach, RuntimeSupport, note_faster_form, reach
from lstmconv.pipeline.writing import Destination, write

_TRIED_STEPS = 2
"""Each later step of an unrolled layer needs what the second does, and would only take time."""


@dataclass(frozen=True, kw_only=True)
class TargetSupport:
    """What `convert` would do for one target, with default options."""

    format: str
    profile: str | None
    result: str
    """This is `native` if every layer stays one operator, or else `lowered` or `refused`."""
    plan: tuple[LayerPlan, ...] = ()
    layers: Mapping[str, str]
    """This gives just the form of each layer in the plan."""
    reasons: tuple[str, ...]
    runs_on: tuple[RuntimeSupport, ...] = ()
    """This describes the file that would be written, as `Conversion` does."""


@dataclass(frozen=True, kw_only=True)
class Inspection:
    format: str | None
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    state: tuple[StateInfo, ...]
    lstms: tuple[LayerInfo, ...]
    layers: Mapping[str, str] = field(default_factory=dict)
    """This maps the name of each layer with weights, recurrent or not, to its place in the file."""
    targets: tuple[TargetSupport, ...]
    notes: tuple[str, ...]
    diagnostics: tuple[Note, ...] = ()
    """These are the notes, with their codes."""
    tensors: tuple[InnerTensorInfo, ...] = ()
    """These are listed only if they were asked for."""
    operators: tuple[str, ...] = ()
    runs_on: tuple[RuntimeSupport, ...] = ()
    """These two describe the source's own file, as `Conversion` does."""


@takes(ReadKeywords)
@releasing
def inspect(
    source: ModelLike, *, tensors: bool = False, **keywords: Unpack[ReadKeywords]
) -> Inspection:
    """Describe a model, and try it against every target and profile.

    With `tensors`, list those to cut at too. Unsupported operators are then notes, not an error.
    """
    try:
        loaded = whole_model(source, keywords)
    except UnsupportedError as error:
        if tensors and (found := _only_tensors(source, Options.of(keywords), error)):
            return found
        raise
    model, context = Model(loaded), loaded.imported.context
    given, notes = loaded.imported.source, Diagnostics()
    notes.extend(loaded.notes)
    own = (
        reach(given.file, given.format, loaded.model, Options())
        if given.file and given.format
        else Reach()
    )
    targets = tuple(
        _support(loaded, format_, profile, notes)
        for format_ in TARGETS
        for profile in format_.profiles or (None,)
    )
    return Inspection(
        format=model.format,
        inputs=model.inputs,
        outputs=model.outputs,
        state=model.state,
        lstms=copy.deepcopy(model.lstms),  # or their parameters would keep the file mapped
        layers={name: node.origin.place for name, node in layers_of(loaded.model.graph).items()},
        targets=targets,
        **note_fields(notes),
        **own._asdict(),
        tensors=summary.inner_tensor_infos(context) if tensors and context else (),
    )


def _only_tensors(given: ModelLike, options: Options, error: UnsupportedError) -> Inspection | None:
    """List the tensors of a model that was refused, as far as it can be read."""
    source = source_of(given)
    if not source.format:
        return None
    context = attempt(source, signatures.choose(source, options.read, False, Diagnostics())).context
    return (
        Inspection(
            format=source.format.name,
            inputs=(),
            outputs=(),
            state=(),
            lstms=(),
            targets=(),
            **note_fields(map(_as_note, error.problems)),
            tensors=summary.inner_tensor_infos(context),
        )
        if context.tensors
        else None
    )


def _support(
    loaded: Loaded, format_: Format, profile: ProfileName | None, notes: Diagnostics
) -> TargetSupport:
    """The model is converted as `convert` would do it, into a temporary folder."""
    options = Options(export=ExportOptions(profile=profile) if profile else ExportOptions())
    target = replace(format_.profile(options.export), written_steps=_TRIED_STEPS)
    ignored, refusals = Diagnostics(), []
    planned = plan(adapt(loaded, options, target, ignored), target, "auto", ignored)
    note_faster_form(planned.model, planned.plan, target, notes)
    found = Reach()
    try:
        with tempfile.TemporaryDirectory() as folder, cut_hints(loaded.imported, loaded.model):
            to = Destination(format_, options.export, Path(f"trial{format_.suffix}"), Path(folder))
            legal = lower(planned, ignored).model
            if format_ is not STANDALONE:  # printing its weights would take most of the time
                path = write({DEFAULT_SIGNATURE: legal}, to, ignored).path
                found = reach(Source.open(path), format_, planned.model, options, target)
    except (UnsupportedError, LimitError) as error:
        refusals = list(dict.fromkeys(_explained(each.why, each.hint) for each in error.problems))
    layers = planned.plan.layers
    causes: dict[str, list[str]] = {}
    for each in (each for each in layers if each.form != "fused"):
        causes.setdefault(_explained(each.why, each.hint), []).append(each.layer)
    lowered = [f"{', '.join(names)}: {why}" for why, names in causes.items()]
    lowered += [f"{loop.at}: {loop.why}" for loop in unrecovered_loops(planned.model.graph)]
    return TargetSupport(
        format=format_.name,
        profile=profile,
        result="refused" if refusals else "lowered" if lowered else "native",
        plan=layers,
        layers={each.layer: each.form for each in layers},
        reasons=tuple(refusals or lowered),
        runs_on=found.runs_on,
    )


def _as_note(problem: Problem) -> Note:
    text = f"{problem.at}: {_explained(problem.why, problem.hint)}"
    return Note("operator-unsupported", text, (problem.at,))


def _explained(why: str, hint: Advice) -> str:
    return f"{why} (try {hint})" if hint else why
