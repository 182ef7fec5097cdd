"""The stages that change a model as the options ask."""

from dataclasses import replace

from lstmconv.errors import UnsupportedError, UsageError, titled
from lstmconv.formats.samples import read_samples, stacked
from lstmconv.hints import Hint, Option
from lstmconv.ir import Model
from lstmconv.passes import prepare
from lstmconv.passes.quantize import calibration, precision
from lstmconv.passes.simplify import simplify
from lstmconv.passes.state import modes
from lstmconv.pipeline import streaming
from lstmconv.pipeline.job import Job


def drop_cell_clip(job: Job) -> Model | None:
    if not job.options.drop_cell_clip or not prepare.has_cell_clip(job.model):
        return None
    text = "the cell clip is left out, so results differ where a cell would reach it"
    job.diagnostics.note("cell-clip-dropped", text)
    return simplify(prepare.drop_cell_clip(job.model))


def set_state(job: Job) -> Model | None:
    mode = job.options.state
    if job.destination and mode == "auto":
        mode = modes.choose_mode(job.model, job.target.hidden_state, job.diagnostics)
        job.options = replace(job.options, state=mode)
    elif job.destination and mode == "carry" and not job.target.hidden_state:
        why = f"{job.to.format.title} keeps no state between calls"
        raise UnsupportedError(why, hint=Option("state", "explicit"))
    model = modes.apply_mode(job.model, mode, job.options.state_pairs, bool(job.streamed))
    modes.note_nonzero_starts(model, job.diagnostics)
    is_reshaped = job.options.read.shapes and not job.streamed
    if is_reshaped and (model.states or modes.state_pairs(model, {})):
        streaming.note_lost_history(job)
    return None if model is job.model else simplify(model)


def quantize(job: Job) -> Model | None:
    options = job.options
    if options.quantize is None:
        return None
    model = precision.in_float32(job.model, options.quantize, job.diagnostics)
    if options.quantize not in precision.INTEGERS:
        return precision.with_weights_in(model, options.quantize, job.target)
    named = {} if options.state in ("reset", "carry") else options.state_pairs
    pairs = list(modes.state_pairs(model, named).items())
    runs = _calibration_runs(job, model, pairs)
    return precision.in_integers(
        model,
        options.quantize,
        job.target,
        runs,
        job.diagnostics,
        form=options.export.lstm,
        pairs=pairs,
        float_io=options.float_io,
    )


def _calibration_runs(
    job: Job, model: Model, pairs: calibration.Pairs
) -> list[list[calibration.Feed]]:
    """The calls to calibrate on: all samples in a row, or for a stream each clip on its own."""
    streamed = job.streamed
    sampled, pairs = (streamed.whole, [*streamed.pairs.items()]) if streamed else (model, pairs)
    if job.options.calibration is None:
        why = f"{Option('quantize', job.options.quantize)} needs samples of the model's inputs"
        layout = calibration.layout(sampled, dict(pairs))
        raise UsageError(why, hint=Hint("{} with {}", Option("calibration"), layout))
    with titled("the calibration data does not fit the model"):
        known = job.options.read.constants
        batches = read_samples(
            job.options.calibration, sampled, dict(pairs), job.diagnostics, known
        )
        reals = (calibration.as_real(job.model, batch) for batch in batches)
        feeds = [feed for batch in reals for feed in calibration.samples(sampled, batch, pairs)]
    carries = not streamed and (bool(model.states) or len(feeds[0]) < len(model.inputs))
    used, spared = calibration.split(len(feeds), carries, job.diagnostics)
    job.calibrated_on, job.held_out = (stacked(feeds[k] for k in part) for part in (used, spared))
    if streamed:
        return [streaming.calls_of(streamed, feeds[k], model) for k in used]
    return [[feeds[k] for k in used]]
