"""How each family of operators is read and written. Importing a module registers its rules."""

from lstmconv.formats.tflite.rules import (
    control,
    elementwise,
    indexing,
    layers,
    layout,
    recurrent,
    reduction,
    slicing,
)

__all__ = [
    "control",
    "elementwise",
    "indexing",
    "layers",
    "layout",
    "recurrent",
    "reduction",
    "slicing",
]
