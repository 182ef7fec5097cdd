"""Facts about the builtin operators: their options and versions, and what decides their shapes."""

from collections.abc import Callable, Sequence

from lstmconv.formats.tflite.document import Operator, Subgraph, Tensor

_OPTION_TABLES = {
    "AVERAGE_POOL_2D": "Pool2D", "MAX_POOL_2D": "Pool2D", "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D", "BATCH_MATMUL": "BatchMatMul", "LSTM": "LSTM",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM", "RNN": "RNN",
    "BIDIRECTIONAL_SEQUENCE_LSTM": "BidirectionalSequenceLSTM",
    "UNIDIRECTIONAL_SEQUENCE_RNN": "SequenceRNN",
    "BIDIRECTIONAL_SEQUENCE_RNN": "BidirectionalSequenceRNN",
    **dict.fromkeys(["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"], "Reducer"),
    "CONV_3D": "Conv3D", "CONV_3D_TRANSPOSE": "Conv3D", "L2_POOL_2D": "Pool2D",
    "REDUCE_ANY": "Reducer", "REDUCE_ALL": "Reducer", "L2_NORMALIZATION": "L2Norm",
}  # fmt: skip

# The version that brought in each element type of the data input, where that is above 1.
_INT8_ONLY = {"INT8": 2}
_LIKE_MOST = {"INT8": 2, "INT16": 3}
_TYPE_VERSIONS: dict[str, dict[str, int]] = {
    **dict.fromkeys(
        [
            *(
                "AVERAGE_POOL_2D",
                "MAX_POOL_2D",
                "BATCH_MATMUL",
                "CONCATENATION",
                "LOGISTIC",
                "MEAN",
            ),
            *(
                "MIRROR_PAD",
                "PAD",
                "PADV2",
                "REDUCE_MAX",
                "REDUCE_MIN",
                "RELU",
                "RELU6",
                "SOFTMAX",
                "TANH",
            ),
        ],
        _LIKE_MOST,
    ),
    **dict.fromkeys(
        ["ARG_MAX", "ARG_MIN", "EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "LOG_SOFTMAX", "SUM"],
        _INT8_ONLY,
    ),
    "ABS": {**_LIKE_MOST, "INT32": 5},
    "ADD": {**_LIKE_MOST, "INT64": 4},
    "SUB": {"INT8": 2, "INT64": 4, "INT16": 5},
    "MUL": {"INT8": 2, "INT16": 4, "INT64": 5},
    "MAXIMUM": {"INT8": 2, "INT16": 4},
    "MINIMUM": {"INT8": 2, "INT16": 4},
    "LEAKY_RELU": {"INT16": 2},
    "CONV_2D": {"INT8": 3, "INT16": 4},
    "DEPTHWISE_CONV_2D": {"INT8": 3, "INT16": 5},
    "FULLY_CONNECTED": {"INT8": 4, "INT16": 7},
    "DEQUANTIZE": {**_LIKE_MOST, "FLOAT16": 3},
    "GATHER": {"INT8": 2, "BOOL": 3, "INT16": 4},
    "PACK": _LIKE_MOST,
    "UNPACK": {"INT8": 2, "UINT8": 2, "BOOL": 3, "INT16": 4},
    "RANGE": {"INT64": 2},
    "FLOOR_DIV": {"FLOAT32": 2},
    "REVERSE_V2": {"BOOL": 2, "INT8": 3},
    "SIGN": {"INT32": 2},
    "SLICE": {"INT8": 2, "INT16": 4},
    "SPLIT": {"INT8": 2, "INT32": 3, "INT16": 4},
    "STRIDED_SLICE": {"INT8": 2, "BOOL": 3},
    "TILE": {"INT8": 3},
    "TRANSPOSE": {"INT8": 2, "BOOL": 3, "INT16": 5},
    "BROADCAST_TO": {"INT8": 3, "INT16": 3},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"INT16": 5},
}
_RANK_5_VERSIONS = {
    "DIV": 2,
    "SUB": 3,
    "PAD": 4,
    "PADV2": 4,
    "SLICE": 5,
    "STRIDED_SLICE": 4,
    "TRANSPOSE": 4,
    "SELECT_V2": 2,
}
# With float inputs and int8 weights: symmetric, then with the inputs quantized asymmetrically.
_HYBRID_VERSIONS = {
    "FULLY_CONNECTED": (3, 9), "CONV_2D": (2, 2), "DEPTHWISE_CONV_2D": (4, 4), "LSTM": (3, 4),
    **dict.fromkeys(["RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"], (2, 3)),
    **dict.fromkeys(["UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"], (2, 3)),
}  # fmt: skip
_HYBRID_CHANNEL_VERSIONS = {"FULLY_CONNECTED": 12, "CONV_2D": 5, "DEPTHWISE_CONV_2D": 6}
_OTHER_VERSIONS: dict[str, tuple[int, Callable[[Operator, Sequence[Tensor]], object]]] = {
    "RESIZE_BILINEAR": (3, lambda op, inputs: op.options["HalfPixelCenters"]),
    "BROADCAST_TO": (2, lambda op, inputs: True),
    "CONV_2D": (6, lambda op, inputs: inputs[0].shape[3] != inputs[1].shape[3]),
    "DEPTHWISE_CONV_2D": (
        2,
        lambda op, _: op.options["DilationWFactor"] * op.options["DilationHFactor"] > 1,
    ),
    "DEQUANTIZE": (5, lambda op, inputs: _has_channel_scales(inputs[0])),
    "FULLY_CONNECTED": (5, lambda op, inputs: op.options.get("KeepNumDims")),
    "LSTM": (2, lambda op, inputs: op.options.get("KernelType")),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (4, lambda op, _: op.options.get("DiagonalRecurrentTensors")),
}

# For each operator, the inputs whose values decide the shape of its output.
_SHAPE_INPUTS = {
    **dict.fromkeys(["RESHAPE", "BROADCAST_TO", "TILE", "TOPK_V2", "RANGE"], slice(1, 2)),
    **dict.fromkeys(["PAD", "PADV2", "MIRROR_PAD"], slice(1, 2)),
    **dict.fromkeys(["STRIDED_SLICE", "SCATTER_ND"], slice(1, None)),
    **dict.fromkeys([f"UNSORTED_SEGMENT_{k}" for k in ("PROD", "MAX", "MIN")], slice(1, None)),
    "RESIZE_BILINEAR": slice(1, 2),
    **dict.fromkeys(["WHILE", "IF", "WHERE"], slice(None)),
}


def options_table(name: str) -> str:
    return _OPTION_TABLES.get(name, name.title().replace("_", "")) + "Options"


def version(op: Operator, inputs: Sequence[Tensor]) -> int:
    """The oldest version that has all that this operator uses. `inputs` are those present."""
    if not inputs:
        return 1
    data = inputs[op.name == "SPLIT"]
    versions = [_TYPE_VERSIONS.get(op.name, {}).get(data.type, 1)]
    if max(len(tensor.shape) for tensor in inputs) > 4:
        versions.append(_RANK_5_VERSIONS.get(op.name, 1))
    if op.name in _HYBRID_VERSIONS and data.type == "FLOAT32" and inputs[1].type == "INT8":
        versions.append(_HYBRID_VERSIONS[op.name][bool(op.options.get("AsymmetricQuantizeInputs"))])
        versions.append(_HYBRID_CHANNEL_VERSIONS.get(op.name, 1) * _has_channel_scales(inputs[1]))
    if op.name in _OTHER_VERSIONS and _OTHER_VERSIONS[op.name][1](op, inputs):
        versions.append(_OTHER_VERSIONS[op.name][0])
    return max(versions)


def _has_channel_scales(tensor: Tensor) -> bool:
    return bool(tensor.quantization and tensor.quantization.axis is not None)


def is_unforeseeable(graph: Subgraph, op: Operator) -> bool:
    """Whether LiteRT may have to run this operator to learn the shape of its output."""
    return op.name.startswith("CUSTOM") or any(
        graph.tensors[k].data is None for k in op.inputs[_SHAPE_INPUTS.get(op.name, slice(0))]
    )
