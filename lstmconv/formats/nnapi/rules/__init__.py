"""How each family of operators is read and written. Importing this registers the rules."""

from lstmconv.formats.nnapi.rules import (
    control,
    elementwise,
    layers,
    layout,
    opaque,
    quantized,
    recurrent,
    reduction,
)
