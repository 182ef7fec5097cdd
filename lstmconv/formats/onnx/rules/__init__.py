"""How each family of operators is read and written. Importing this registers the rules."""

from lstmconv.formats.onnx.rules import (
    control,
    einsum,
    elementwise,
    indexing,
    layers,
    layout,
    quantized,
    quantized_dynamic,
    recurrent,
    reduction,
    scatter,
)
