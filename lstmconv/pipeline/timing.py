"""`--lstm fastest`: each form is written, and timed on the real runtime."""

import math
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from lstmconv import progress
from lstmconv.choices import Form
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import LimitError, UnsupportedError
from lstmconv.formats.catalog import DEFAULT_SIGNATURE, STANDALONE
from lstmconv.formats.mapping import releasing
from lstmconv.formats.samples import Batch
from lstmconv.hints import Option
from lstmconv.ir import Array, Model
from lstmconv.ops import Opaque, Recurrent, operands_of
from lstmconv.ops.quantized.lstm import IntegerLstm
from lstmconv.ops.recurrent.base import present
from lstmconv.passes.plan import INTEGERS
from lstmconv.pipeline import streaming
from lstmconv.pipeline.adapting import Reference, given_inputs
from lstmconv.pipeline.lowering import lower, plan
from lstmconv.pipeline.verifying import read_back, under_test
from lstmconv.pipeline.writing import Destination, write
from lstmconv.verification.models import ModelUnderTest

_TIMING_ROUNDS = 3
_MAX_UNROLLED_BYTES = 1 << 29


def fastest_form(reference: Reference, to: Destination, diagnostics: Diagnostics) -> Form:
    graph, precision = reference.model.graph, reference.options.quantize
    # The other forms of an integer layer compute in floats.
    in_integers = precision in INTEGERS if precision else bool(graph.find(IntegerLstm))
    # In C, the other forms are the same arithmetic in more code.
    can_run = to.profile.runtime and to.format is not STANDALONE and not graph.find(Opaque)
    if in_integers or not can_run or not graph.find(Recurrent):
        text = f"there is nothing to time here, so {Option('lstm', 'fastest')} acts as auto"
        diagnostics.note("form-timed", text)
        return "auto"
    call = sample_call(reference, diagnostics)
    seconds = _timings(reference, to, call)
    best = min(seconds, key=seconds.__getitem__)
    listed = ", ".join(f"{form} {1000 * each:.3g} ms" for form, each in seconds.items())
    where = f"on this machine, at {_sizes(reference, call)}"
    diagnostics.note("form-timed", f"{Option('lstm', best)} is the fastest {where}: {listed}")
    return best


def sample_call(reference: Reference, diagnostics: Diagnostics) -> list[Array]:
    """Take the user's call of median size, with zeros for inputs that it lacks, or make one up."""
    from lstmconv.verification.inputs import probes, replay

    model, batches = reference.model, given_inputs(reference, diagnostics)
    if not batches:
        spec = probes.ProbeSpec("timed", steps=50, batch=1, calls=1)
        return probes.InputGenerator(model).make(spec).calls[0]
    if streamed := reference.streamed:
        clip = replay.clips(streamed, *_as_given(streamed.whole, batches[0]))[0]
        batches = streaming.calls_of(streamed, clip, model)[:1]
    given = (replay.from_arrays(model, *_as_given(model, batch), {}) for batch in batches)
    calls = [call for probe in given for call in probe.calls]
    return sorted(calls, key=lambda call: sum(array.size for array in call))[len(calls) // 2]


def _as_given(model: Model, batch: Batch) -> tuple[Batch, dict[int, Array]]:
    """Return the arrays that this model takes, and a zero for each input in case it has none."""
    arrays = {name: x for name, x in batch.items() if any(p.answers_to(name) for p in model.inputs)}
    return arrays, dict.fromkeys(range(len(model.inputs)), np.zeros(()))


def _sizes(reference: Reference, call: Sequence[Array]) -> str:
    ports = reference.model.inputs
    listed = ", ".join(f"{port.name} {list(x.shape)}" for port, x in zip(ports, call))
    if reference.options.inputs is not None or not reference.model.symbols:
        return listed
    return f"the made-up sizes {listed} ({Option('inputs')} or {Option('shapes')} gives yours)"


@releasing
def _timings(reference: Reference, to: Destination, call: Sequence[Array]) -> dict[Form, float]:
    from lstmconv.verification.runner import time_call

    def written(form: Form) -> ModelUnderTest:
        ignored = Diagnostics()
        lowered = lower(plan(reference, to.profile, form, ignored), ignored)
        staged = write({DEFAULT_SIGNATURE: lowered.model}, to, ignored)
        other = read_back(staged, to, DEFAULT_SIGNATURE, lowered.model)
        return under_test(other, to.folder, to.options.profile)

    models: dict[Form, ModelUnderTest] = {"auto": written("auto")}
    for form in _other_forms(reference.model):
        with suppress(UnsupportedError, LimitError):
            models[form] = written(form)
    seconds = dict.fromkeys(models, math.inf)
    # In turns, so that a busy spell touches them all.
    for form in progress.track([*models] * _TIMING_ROUNDS, "Timing each form"):
        seconds[form] = min(seconds[form], time_call(models[form], call))
    return seconds


def _other_forms(model: Model) -> list[Form]:
    """Runtimes repack the weights for each unrolled step, which is not tried where that is vast."""
    repacked = sum(
        steps * matrix.type.min_bytes
        for node in model.graph.find(Recurrent)
        if isinstance(steps := node.input.shape[node.op.time_axis], int)
        for matrix in present(operands_of(node).recurrent)
    )
    return ["loop", "unrolled"] if repacked <= _MAX_UNROLLED_BYTES else ["loop"]
