"""Importing this package registers the reading and writing rules of every operator."""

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
