"""How each family of operators is read and written. Importing this registers the rules."""

from lstmconv.formats.tflite.rules import (
    cells,
    control,
    elementwise,
    indexing,
    layers,
    layout,
    quantized,
    quantized_cells,
    recurrent,
    reduction,
    slicing,
)
