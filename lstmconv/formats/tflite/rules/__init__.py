"""Importing this package registers the reading and writing rules of every operator."""

from lstmconv.formats.tflite.rules import (
    cells,
    control,
    elementwise,
    indexing,
    layers,
    layout,
    opaque,
    quantized,
    quantized_cells,
    recurrent,
    reduction,
    sampling,
    slicing,
    spectral,
)
