"""Names the operators that Arm's Vela compiler leaves to the CPU beside an Ethos-U55 or U65.

This follows Vela's report of supported operators, and a test compares it with Vela itself.
"""

import math
from collections.abc import Callable

from lstmconv.formats.tflite.document import Document, Operator, Tensor

_Test = Callable[[Operator, list[Tensor], Tensor], object]
"""This judges an operator by its inputs and its first output."""

_ANY_FORM = """ADD CONCATENATION EXPAND_DIMS HARD_SWISH LEAKY_RELU LOGISTIC MIRROR_PAD MUL PACK PAD
    PADV2 PRELU QUANTIZE REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE SLICE SPLIT SQUEEZE SUB SUM TANH
    TRANSPOSE UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK"""


def _has_short_strides(op: Operator, inputs: list[Tensor], y: Tensor) -> bool:
    return bool(max(op.options["StrideH"], op.options["StrideW"]) <= 3)


def _fits_window(op: Operator, inputs: list[Tensor], y: Tensor) -> bool:
    is_valid, options = op.options["Padding"] == 1, op.options
    gap = max(options.get(f"Dilation{axis}Factor", 1) for axis in "HW")
    height, width = (options.get(f"Filter{side}", 1) for side in ("Height", "Width"))
    is_small = is_valid or op.name != "AVERAGE_POOL_2D" or max(height, width) <= 8
    return (
        is_small
        and height <= 256
        and (_has_short_strides(op, inputs, y) or (is_valid and gap == 1))
    )


def _keeps_scale(op: Operator, inputs: list[Tensor], y: Tensor) -> bool:
    return all(x.quantization == y.quantization for x in inputs)


def _is_short_last_axis(op: Operator, inputs: list[Tensor], y: Tensor) -> bool:
    x, axis = inputs
    return axis.data == len(x.shape) - 1 and x.shape[-1] <= 127


def _is_plain_mean(op: Operator, inputs: list[Tensor], y: Tensor) -> bool:
    """The last axis is reduced only if one of the last three has size 1."""
    x, axes = inputs
    shape = (1, 1, 1, *x.shape)[-4:]
    is_along_last = axes.data is None or len(x.shape) - 1 in axes.data
    return shape[0] == 1 and (1 in shape[1:] or not is_along_last)


def _steps_forward(op: Operator, inputs: list[Tensor], y: Tensor) -> bool:
    steps = inputs[3].data
    return steps is not None and steps.min() > 0 and steps[-1] == 1


_ON_NPU: dict[str, _Test] = {
    **dict.fromkeys(_ANY_FORM.split(), lambda op, inputs, y: True),
    **dict.fromkeys(["CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D"], _fits_window),
    **dict.fromkeys(["MAXIMUM", "MINIMUM"], _keeps_scale),
    "ARG_MAX": _is_short_last_axis,
    "BATCH_MATMUL": lambda op, inputs, y: y.type == "INT8",
    "DEPTHWISE_CONV_2D": _has_short_strides,
    "FULLY_CONNECTED": lambda op, inputs, y: inputs[1].data is not None or y.type == "INT8",
    "MEAN": _is_plain_mean,
    "SOFTMAX": lambda op, inputs, y: math.prod(y.shape[:-1]) < 1 << 16,
    "STRIDED_SLICE": _steps_forward,
}


def cpu_operators(document: Document) -> list[str]:
    def is_on_npu(op: Operator, tensors: list[Tensor]) -> object:
        if op.name not in _ON_NPU:
            return False
        inputs, y = [tensors[k] for k in op.inputs if k >= 0], tensors[op.outputs[0]]
        data = inputs[op.name == "SPLIT"], *[y] * (op.name != "ARG_MAX")
        is_counting = op.name in ("ADD", "SUB", "MUL") and y.type == "INT32"
        is_integer = is_counting or all(each.quantization for each in data)
        return is_integer and _ON_NPU[op.name](op, inputs, y)

    graphs = document.subgraphs
    return sorted({op.name for g in graphs for op in g.operators if not is_on_npu(op, g.tensors)})
