"""The rules that read and write each family of operations. Importing this registers them."""

from lstmconv.formats.nnapi.rules import (
    control,
    elementwise,
    layers,
    layout,
    quantized,
    recurrent,
    reduction,
)

__all__ = ["control", "elementwise", "layers", "layout", "quantized", "recurrent", "reduction"]
