"""The rules that read and write each family of operations. Importing this registers them."""

from lstmconv.formats.nnapi.ops import (
    control,
    elementwise,
    layout,
    linear,
    quantized,
    recurrent,
    reduction,
)

__all__ = ["control", "elementwise", "layout", "linear", "quantized", "recurrent", "reduction"]
