"""Check the scales and zero points that quantized operations require of their operands."""

import math
from collections.abc import Iterator

import numpy as np

from lstmconv.errors import Problem
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.signatures import GATES, I8, U8

Expected = dict[str, tuple[float, int]]

_KEEP_THE_SCALE = frozenset(
    """
    AVERAGE_POOL_2D MAX_POOL_2D RELU RELU1 RELU6 MEAN REDUCE_MAX REDUCE_MIN RESHAPE TRANSPOSE
    SQUEEZE EXPAND_DIMS SPLIT SLICE STRIDED_SLICE REVERSE GATHER EMBEDDING_LOOKUP TILE PAD PAD_V2
    MIRROR_PAD TOPK_V2
    """.split()  # noqa: SIM905
)
# Each maps to the output's scale, and its zero point counted from the lowest stored number.
_FIXED_OUTPUTS = {
    "LOGISTIC": (1 / 256, 0),
    "SOFTMAX": (1 / 256, 0),
    "TANH": (1 / 128, 128),
    "L2_NORMALIZATION": (1 / 128, 128),
}
_LARGEST_CELL_EXPONENT = -9
_LSTM_TOLERANCE = 1e-3


def scale_violations(call: Call) -> Iterator[Problem]:
    if call.data_type not in (U8, I8):
        return
    tolerance = _LSTM_TOLERANCE if call.type.endswith("LSTM") else 1e-6
    for name, (scale, zero_point) in _expected(call).items():
        for operand in call.all(name):
            close = math.isclose(operand.scale, scale, rel_tol=tolerance)
            if not close or operand.zero_point != zero_point:
                found = f"{operand.scale:g} and {operand.zero_point}"
                why = f"expected the scale {scale:g} and the zero point {zero_point}, not {found}"
                yield call.problem(name, why)
    if call.type == "QUANTIZED_LSTM":
        scale = call["cell_state_in"].scale
        exponent = round(math.log2(scale))
        if abs(math.log2(scale) - exponent) > tolerance or exponent > _LARGEST_CELL_EXPONENT:
            why = f"the scale must be a power of two, at most 2^-9, not {scale:g}"
            yield call.problem("cell_state_in", why)


def _expected(call: Call) -> Expected:
    def scale_of(name: str) -> tuple[float, int]:
        return call[name].scale, call[name].zero_point

    result = call.overload.outputs[0].name
    if call.type in _KEEP_THE_SCALE:
        return {result: scale_of("input")}
    if call.type in _FIXED_OUTPUTS:
        scale, zero_point = _FIXED_OUTPUTS[call.type]
        return {result: (scale, zero_point + np.iinfo(call[result].type.dtype).min)}
    if call.type == "PACK":
        return {"parts": scale_of(result)}
    if call.has("bias"):
        weights = call["weights" if call.has("weights") else "filter"]
        return {"bias": (call["input"].scale * weights.scale, 0)}
    if call.type == "QUANTIZED_LSTM":
        h, c = scale_of("output_state_in"), scale_of("cell_state_in")
        return {"output_state_out": h, "output": h, "cell_state_out": c}
    if call.type == "QUANTIZED_16BIT_LSTM":
        return _16bit_scales(scale_of("input_to_input_weights"))
    return {}


def _16bit_scales(weights: tuple[float, int]) -> Expected:
    matrices = [f"{side}_to_{gate}_weights" for side in ("input", "recurrent") for gate in GATES]
    return (
        dict.fromkeys(["input", "output_state_in", "output"], (1 / 128, 128))
        | dict.fromkeys(["cell_state_in", "cell_state_out"], (2**-11, 0))
        | dict.fromkeys(matrices, weights)
        | {f"{gate}_gate_bias": (weights[0] / 128, 0) for gate in GATES}
    )
