"""Where the arithmetic of Android's CPU kernels ends: at the largest float, and at some scales."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lstmconv.formats.nnapi.codes import OperandType
from lstmconv.formats.nnapi.document import Document
from lstmconv.ir import F16, F32
from lstmconv.ir.graph import Saturation

LARGEST = float(np.finfo(F32).max)
_CLAMPED = """
    ADD SUB MUL DIV FULLY_CONNECTED CONV_2D DEPTHWISE_CONV_2D GROUPED_CONV_2D TRANSPOSE_CONV_2D
    AVERAGE_POOL_2D MAX_POOL_2D
"""
_RANGES = {
    **dict.fromkeys(_CLAMPED.split(), (-LARGEST, LARGEST)),
    **dict.fromkeys(["RELU", "REDUCE_MIN"], (-math.inf, LARGEST)),
    "REDUCE_MAX": (-LARGEST, math.inf),
}
_LARGEST_HALF = float(np.finfo(F16).max)
_HALF_RANGES = {"REDUCE_MIN": (-math.inf, _LARGEST_HALF), "REDUCE_MAX": (-_LARGEST_HALF, math.inf)}
"""The other float16 kernels clamp in float32, and overflow again as they round."""


def saturation(document: Document) -> Saturation:
    """Give the range that each operation clamps its float result to."""
    found = {}
    for each in document.operations():
        is_half = any(result.type is OperandType.TENSOR_FLOAT16 for result in each.outputs)
        if ends := (_HALF_RANGES if is_half else _RANGES).get(each.type):
            found[each.label] = ends
    return found


class ScaleLimit(NamedTuple):
    """A quantized operation fails unless this holds."""

    text: str
    holds: Callable[[list[float], float], bool]
    """It takes the scales of the inputs, followed by any beta, and the scale of the output."""


def _product(factors: list[float]) -> float:
    return float(np.prod(factors, dtype=F32))


SCALE_LIMITS = {
    "MUL": ScaleLimit(
        "its output's scale is above the product of its inputs' scales",
        lambda scales, result: 0 < _product(scales) < result and math.prod(scales) < result,
    ),
    **dict.fromkeys(
        ["ADD", "SUB"],
        ScaleLimit(
            "its inputs' scales are under 2^19 times its output's",
            lambda scales, result: max(scales) < 2**19 * result,
        ),
    ),
    "HARD_SWISH": ScaleLimit(
        "its input's scale is under 128 times its output's",
        lambda scales, result: scales[0] < 128 * result,
    ),
    **dict.fromkeys(
        ["LOGISTIC", "TANH"],
        ScaleLimit("its input's scale is above 2^-27", lambda scales, result: scales[0] > 2**-27),
    ),
    "SOFTMAX": ScaleLimit(
        "its input's scale times beta is above 2^-26",
        lambda scales, result: math.prod(scales) > 2**-26,
    ),
}
