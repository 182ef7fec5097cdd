"""Importing this package registers the reading and writing rules of every operation."""

from lstmconv.formats.nnapi.rules import (
    control,
    elementwise,
    layers,
    layout,
    opaque,
    quantized,
    recurrent,
    reduction,
)
