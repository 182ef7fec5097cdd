"""What a model holds, and what each target would make of it."""

import copy
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lstmconv import ir
from lstmconv.api import summary
from lstmconv.api.model import Model, ModelLike, job_for
from lstmconv.api.summary import InnerTensorInfo, LayerInfo, StateInfo, TensorInfo
from lstmconv.diagnostics import Diagnostics, Note, note_fields
from lstmconv.errors import LimitError, Problem, UnsupportedError
from lstmconv.formats.catalog import FORMATS, Format
from lstmconv.formats.mapping import releasing
from lstmconv.formats.options import ExportOptions, Profile, Shapes
from lstmconv.hints import Advice
from lstmconv.ops import Recurrent
from lstmconv.passes.quantize.expansion import expand_unsupported, integer_loop_plan
from lstmconv.passes.recover.leftovers import unrecovered_loops
from lstmconv.passes.recurrent.placement import Plan, plan
from lstmconv.passes.target import Target
from lstmconv.pipeline import exporting, loading, transforming
from lstmconv.pipeline.importing import advising
from lstmconv.pipeline.job import Destination, Job
from lstmconv.pipeline.options import read_options
from lstmconv.pipeline.stages import LOADING, through


@dataclass(frozen=True, kw_only=True)
class TargetSupport:
    """What `convert` would do for one target, with default options."""

    format: str
    profile: str | None
    result: str
    """`native` if every layer stays one operator, otherwise `lowered` or `refused`."""
    layers: Mapping[str, str]
    """For each layer: `fused`, `loop`, `unrolled` or `refused`."""
    reasons: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Inspection:
    format: str | None
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    state: tuple[StateInfo, ...]
    lstms: tuple[LayerInfo, ...]
    targets: tuple[TargetSupport, ...]
    notes: tuple[str, ...]
    diagnostics: tuple[Note, ...] = ()
    """The notes, with their codes."""
    tensors: tuple[InnerTensorInfo, ...] = ()
    """Only if they were asked for."""


@releasing
def inspect(
    source: ModelLike,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
    keep_outputs: Sequence[str] = (),
    cut_inputs: Sequence[str] = (),
    tensors: bool = False,
) -> Inspection:
    """Describe a model, and try it against every target and profile.

    With `tensors`, list those to cut at too. Unsupported operators are then notes, not an error.
    """
    job = job_for(source, read_options(shapes, constants, signature, keep_outputs, cut_inputs))
    try:
        loading.refuse_unread(job)
    except UnsupportedError as error:
        if not (tensors and job.context and job.context.tensors):
            raise
        return Inspection(
            format=Model(job).format,
            inputs=(),
            outputs=(),
            state=(),
            lstms=(),
            targets=(),
            **note_fields(map(_as_note, error.problems)),
            tensors=summary.inner_tensor_infos(job.context),
        )
    job.run(LOADING)  # once, for every target
    model = Model(job)
    targets = tuple(
        _support(job, format_, profile)
        for format_ in FORMATS.values()
        for profile in tuple(format_.profiles) or (None,)
    )
    return Inspection(
        format=model.format,
        inputs=model.inputs,
        outputs=model.outputs,
        state=model.state,
        lstms=copy.deepcopy(model.lstms),  # or their parameters would keep the file mapped
        targets=targets,
        **note_fields(job.diagnostics),
        tensors=summary.inner_tensor_infos(job.context) if tensors and job.context else (),
    )


def _support(loaded: Job, format_: Format, profile: Profile | None) -> TargetSupport:
    """The model goes through the pipeline as `convert` would take it, into a temporary folder."""
    options = replace(loaded.options, export=ExportOptions(profile=profile or "litert"))
    with tempfile.TemporaryDirectory() as folder:
        destination = Destination(format_, Path(f"trial{format_.suffix}"), Path(folder))
        job = loaded.fork(options=options, destination=destination)
        model = job.run(through(transforming.set_state))
        refusals = _refusals(job)
    plans = _plans(model, job.target)
    lowered = [
        _explained(f"{name}: {p.why}", p.hint) for name, p in plans.items() if p.form != "fused"
    ]
    lowered += [f"{loop.at}: {loop.why}" for loop in unrecovered_loops(model.graph)]
    return TargetSupport(
        format=format_.name,
        profile=profile,
        result="refused" if refusals else "lowered" if lowered else "native",
        layers={name: each.form for name, each in plans.items()},
        reasons=tuple(refusals or lowered),
    )


def _plans(model: ir.Model, target: Target) -> dict[str, Plan]:
    """Integer loops leave the graph before the other layers are placed."""
    expanded = expand_unsupported(model, target, "auto", Diagnostics())
    others = (plan(expanded, node, target, "auto") for node in expanded.graph.find(Recurrent))
    return {
        node.place: integer_loop_plan(model, node, target) or next(others)
        for node in model.graph.find(Recurrent)
    }


def _refusals(job: Job) -> list[str]:
    try:
        with advising(job):
            job.run(through(exporting.write))
    except (UnsupportedError, LimitError) as error:
        return list(dict.fromkeys(_explained(each.why, each.hint) for each in error.problems))
    return []


def _as_note(problem: Problem) -> Note:
    text = f"{problem.at}: {_explained(problem.why, problem.hint)}"
    return Note("operator-unsupported", text, (problem.at,))


def _explained(why: str, hint: Advice) -> str:
    return f"{why} (try {hint})" if hint else why
