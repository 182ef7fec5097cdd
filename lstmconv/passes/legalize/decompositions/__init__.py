"""Ops in terms of other ops, written once for all targets. Importing this registers them."""

from lstmconv.passes.legalize.decompositions import (
    control,
    elementwise,
    indexing,
    layers,
    layout,
    quantization,
    reduction,
    sampling,
)
