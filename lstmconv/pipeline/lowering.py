"""Plans each layer's form and precision, and carries the plan out."""

from dataclasses import dataclass

from lstmconv import ops, progress
from lstmconv.choices import Form
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.hints import Option
from lstmconv.ir import Model
from lstmconv.passes.legalize import legalize
from lstmconv.passes.plan import Plan
from lstmconv.passes.planner import make_plan
from lstmconv.passes.quantize import precision
from lstmconv.passes.recover.leftovers import unrecovered_loops
from lstmconv.passes.target import Target
from lstmconv.pipeline.adapting import Reference
from lstmconv.pipeline.calibrating import Calibration, read_calibration


@dataclass(frozen=True)
class Planned:
    reference: Reference
    model: Model
    """This is the reference with its weights in the precision asked for, or in float32."""
    target: Target
    plan: Plan


@dataclass(frozen=True)
class Lowered:
    reference: Reference
    plan: Plan
    model: Model
    """This has only nodes that the target supports."""
    calibration: Calibration


def plan(reference: Reference, target: Target, form: Form, diagnostics: Diagnostics) -> Planned:
    options, model = reference.options, reference.model
    if form == "fused" and (loops := [*unrecovered_loops(model.graph)]):
        raise UnsupportedError.of(loops)
    if options.quantize:
        model = precision.with_weights_in(model, options.quantize, target, diagnostics)
    integers = precision.INTEGERS.get(options.quantize or "")
    made = make_plan(model, target, form, diagnostics, integers, options.float_io)
    if form != "auto" and not (made.layers or model.graph.find(ops.Loop)):
        text = f"{Option('lstm', form)} changes nothing, as the model has no recurrent layer"
        diagnostics.note("option-ignored", text)
    return Planned(reference, model, target, made)


def lower(planned: Planned, diagnostics: Diagnostics) -> Lowered:
    model, target, options = planned.model, planned.target, planned.reference.options
    calibration = Calibration()
    if (dtype := precision.INTEGERS.get(options.quantize or "")) is not None:
        calibration = read_calibration(planned.reference, model, diagnostics)
        model = precision.in_integers(
            model, dtype, target, planned.plan, calibration.runs, options.float_io, diagnostics
        )
    with progress.step(f"Legalizing for {target.name}"):
        model = legalize(model, target, planned.plan, diagnostics)
    return Lowered(planned.reference, planned.plan, model, calibration)
