"""The user's own inputs, for the model as the options have changed it."""

from lstmconv.errors import located
from lstmconv.formats.samples import Batch, read_samples
from lstmconv.hints import Option
from lstmconv.passes.state import modes
from lstmconv.passes.state.slots import state_inputs
from lstmconv.pipeline import loading, transforming
from lstmconv.pipeline.job import Job


def given_inputs(job: Job) -> list[Batch] | None:
    """Arrays for inputs that options took away are kept, as the source's own file needs them."""
    if job.options.inputs is None:
        return None
    model = job.streamed.whole if job.streamed else job.after[transforming.set_state]
    named = {} if job.options.state in ("reset", "carry") else job.options.state_pairs
    state = {*modes.fed_back(model, named), *state_inputs(model)}
    ports = (*job.after[loading.read].inputs, *job.after[transforming.set_state].inputs)
    known = {
        *job.options.read.constants,
        *(name for p in ports for name in (p.name, p.alias) if name),
    }
    with located(str(Option("inputs"))):
        return read_samples(job.options.inputs, model, state, job.diagnostics, known)
