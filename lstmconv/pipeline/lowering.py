"""Plans each layer's form and precision, and carries the plan out."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lstmconv import ops, progress
from lstmconv.choices import Form
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.hints import Option
from lstmconv.ir import Model
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.legalize import legalize
from lstmconv.passes.plan import INTEGERS, Plan
from lstmconv.passes.planner import make_plan
from lstmconv.passes.quantize import choices, precision
from lstmconv.passes.quantize.calibrated import Calibrated
from lstmconv.passes.quantize.choices import Choice
from lstmconv.passes.recover.leftovers import unrecovered_loops
from lstmconv.passes.target import Target
from lstmconv.pipeline.adapting import Reference
from lstmconv.pipeline.calibrating import Calibration, read_calibration


@dataclass(frozen=True)
class Planned:
    reference: Reference
    model: Model
    """This is the reference with its weights in the precisions that need no calibration."""
    target: Target
    form: Form
    plan: Plan
    unrounded: Model
    """This is the reference in float32, if it is to be quantized."""
    choices: Mapping[str, Choice] = field(default_factory=dict)


@dataclass(frozen=True)
class Lowered:
    reference: Reference
    plan: Plan
    model: Model
    """This has only nodes that the target supports."""
    calibration: Calibration


def plan(
    reference: Reference,
    target: Target,
    form: Form,
    diagnostics: Diagnostics,
    raised: Mapping[str, Choice] = {},
) -> Planned:
    """`raised` overrides the precisions that the options give."""
    options, model = reference.options, reference.model
    if form == "fused" and (loops := [*unrecovered_loops(model.graph)]):
        raise UnsupportedError.of(loops)
    unrounded, chosen = model, {}
    if asked := options.quantize:
        unrounded = precision.in_float32(model, asked, diagnostics)
        chosen = choices.choose(unrounded, target, asked, options.precision, options.float_io)
        chosen |= raised
    precisions = {name: choice.precision for name, choice in chosen.items()}
    model = precision.with_narrow_weights(unrounded, precisions, target, form)
    made = make_plan(model, target, form, diagnostics, precisions, options.float_io)
    if asked:
        made = choices.with_choices(made, unrounded, asked, chosen, diagnostics)
    if asked and asked not in INTEGERS and all(map(precision.is_float32, (reference.model, model))):
        why = "is in float32 already" if asked == "float32" else "has no weights to narrow"
        text = f"{Option('quantize', asked)} changes nothing, as the model {why}"
        diagnostics.note("option-ignored", text)
    if form != "auto" and not (made.layers or model.graph.find(ops.Loop)):
        text = f"{Option('lstm', form)} changes nothing, as the model has no recurrent layer"
        diagnostics.note("option-ignored", text)
    return Planned(reference, model, target, form, made, unrounded, chosen)


def calibrate(planned: Planned, diagnostics: Diagnostics) -> tuple[Calibration, Calibrated | None]:
    reference, model = planned.reference, planned.unrounded
    if reference.options.quantize not in INTEGERS:
        return Calibration(), None
    samples, float_io = read_calibration(reference, model, diagnostics), reference.options.float_io
    runs = samples.runs
    return samples, Calibrated(model, planned.target, planned.plan, runs, float_io, diagnostics)


def lower(
    planned: Planned,
    diagnostics: Diagnostics,
    calibration: tuple[Calibration, Calibrated | None] | None = None,
) -> Lowered:
    """Several plans for one model can share a `calibration`."""
    model, target, precisions = planned.model, planned.target, planned.plan.precisions
    samples, calibrated = calibration or calibrate(planned, diagnostics)
    if calibrated:
        model = calibrated.quantized(planned.plan)
        model = precision.with_narrow_weights(model, precisions, target, planned.form)
    with progress.step(f"Legalizing for {target.name}"):
        legal = legalize(model, target, planned.plan, diagnostics)
    if calibrated:
        # A format without integer operators holds each as a float one, which its runtime fuses.
        shown = legal if Quantized in target.kernels else model
        precision.note_float_operators(shown.graph.walk(), planned.plan, diagnostics)
    return Lowered(planned.reference, planned.plan, legal, samples)
