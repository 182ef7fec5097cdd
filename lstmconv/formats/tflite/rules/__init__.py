"""How each family of operators is read and written. Importing this registers the rules."""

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
