"""How each family of operators is read and written. Importing a module registers its rules."""

from lstmconv.formats.onnx.rules import (
    control,
    einsum,
    elementwise,
    indexing,
    layers,
    layout,
    recurrent,
    reduction,
    scatter,
)

__all__ = [
    "control",
    "einsum",
    "elementwise",
    "indexing",
    "layers",
    "layout",
    "recurrent",
    "reduction",
    "scatter",
]
