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
    # Nothing reaches the user's folder until it has passed.
    verifying.verify,
    exporting.publish,
)


def through(last: Stage) -> tuple[Stage, ...]:
    return STAGES[: STAGES.index(last) + 1]


LOADING = through(loading.resize)
