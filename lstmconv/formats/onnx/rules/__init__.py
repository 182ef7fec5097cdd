"""How each family of operators is read and written. Importing this registers the rules."""

from lstmconv.formats.onnx.rules import (
    control,
    einsum,
    elementwise,
    fused,
    indexing,
    layers,
    layout,
    normalization,
    opaque,
    quantized,
    quantized_dynamic,
    quantized_operators,
    recurrent,
    reduction,
    sampling,
    scan,
    scatter,
    sequences,
    spectral,
)
