"""The pipeline. Every command runs the start of this list, and `convert` all of it."""

from lstmconv.pipeline import (
    exporting,
    loading,
    signatures,
    streaming,
    timing,
    transforming,
    verifying,
)
from lstmconv.pipeline.job import Stage

STAGES: tuple[Stage, ...] = (
    # `load`, `run` and `inspect` show the model that these give.
    loading.read,
    loading.simplify,
    loading.recover,
    loading.cut,
    loading.resize,
    # These change what it computes, so verification takes its reference after them.
    transforming.drop_cell_clip,
    streaming.stream,
    transforming.set_state,
    # These make it a file.
    transforming.quantize,
    timing.choose_form,
    exporting.legalize,
    signatures.add_others,
    exporting.write,
    # `convert` puts the staged file in the user's folder only after these.
    verifying.verify,
    exporting.write_code,
)


def through(last: Stage) -> tuple[Stage, ...]:
    return STAGES[: STAGES.index(last) + 1]


LOADING = through(loading.resize)
