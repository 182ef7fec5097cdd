"""The version of each builtin operator, and the oldest runtime that has it.

A runtime refuses a version that it does not know, so one that is too high shuts out runtimes that
would do, and one that is too low lets in kernels that lack the feature.
"""

from collections.abc import Callable, Sequence

from lstmconv.formats.tflite.document import ABSENT, Document, Operator, Subgraph, Tensor


def _each(table: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
    return {name: entry for names, entry in table.items() for name in names.split()}


# The version that brought in each element type of the data input, where that is above 1.
_TYPE_VERSIONS = _each({
    "AVERAGE_POOL_2D MAX_POOL_2D BATCH_MATMUL CONCATENATION LOGISTIC MEAN MIRROR_PAD PACK PAD "
    "PADV2 REDUCE_MAX REDUCE_MIN RELU6 SOFTMAX TANH": {"INT8": 2, "INT16": 3},
    "ARG_MAX ARG_MIN EQUAL NOT_EQUAL LESS LESS_EQUAL LOG_SOFTMAX SUM TOPK_V2": {"INT8": 2},
    "ABS": {"INT32": 5},
    "ADD": {"INT8": 2, "INT16": 3, "INT64": 4},
    "SUB": {"INT8": 2, "INT64": 4, "INT16": 5},
    "MUL": {"INT8": 2, "INT16": 4, "INT64": 5},
    "MAXIMUM MINIMUM SLICE": {"INT8": 2, "INT16": 4},
    "RELU": {"INT8": 2, "UINT8": 2, "INT16": 3},
    "LEAKY_RELU": {"INT16": 2},
    "CONV_2D": {"INT8": 3, "INT16": 4},
    "DEPTHWISE_CONV_2D": {"INT8": 3, "INT16": 5},
    "FULLY_CONNECTED": {"INT8": 4, "INT16": 7},
    "DEQUANTIZE": {"INT8": 2, "INT16": 3, "FLOAT16": 3},
    "CAST": {"INT8": 3, "UINT16": 4},
    "GATHER": {"INT8": 2, "BOOL": 3, "INT16": 4},
    "UNPACK": {"INT8": 2, "UINT8": 2, "BOOL": 3, "INT16": 4},
    "RANGE": {"INT64": 2},
    "FLOOR_DIV": {"FLOAT32": 2},
    "REVERSE_V2": {"BOOL": 2, "INT8": 3},
    "SIGN": {"INT32": 2},
    "SPLIT": {"INT8": 2, "INT32": 3, "INT16": 4},
    "STRIDED_SLICE": {"INT8": 2, "BOOL": 3},
    "TILE": {"INT8": 3},
    "TRANSPOSE": {"INT8": 2, "BOOL": 3, "INT16": 5},
    "BROADCAST_TO": {"INT8": 3, "INT16": 3},
    "DYNAMIC_UPDATE_SLICE": {"INT16": 4},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"INT16": 5},
})  # fmt: skip
_OUTPUT_TYPE_VERSIONS = {
    "CAST": _TYPE_VERSIONS["CAST"],
    "FILL": {"BOOL": 2, "INT8": 3, "INT16": 3},
    "QUANTIZE": {"INT16": 2},
}
# Each pair is a rank, and the version that is needed from that rank on.
_RANK_VERSIONS = {
    **dict.fromkeys(["PAD", "PADV2", "STRIDED_SLICE"], ((5, 4),)),
    "SLICE": ((5, 5),),
    "TRANSPOSE": ((5, 4), (6, 6)),
}
_RANK_5_BROADCAST_VERSIONS = {"DIV": 2, "SUB": 3, "MAXIMUM": 3, "MINIMUM": 3}
# For float inputs and int8 weights, these are the versions for symmetric and asymmetric inputs.
_HYBRID_VERSIONS = {
    "FULLY_CONNECTED": (3, 9), "CONV_2D": (2, 2), "DEPTHWISE_CONV_2D": (4, 4), "LSTM": (3, 4),
    **dict.fromkeys(["RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"], (2, 3)),
    **dict.fromkeys(["UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"], (2, 3)),
}  # fmt: skip
_HYBRID_CHANNEL_VERSIONS = {"FULLY_CONNECTED": 12, "CONV_2D": 5, "DEPTHWISE_CONV_2D": 6}

_Test = Callable[[Operator, Sequence[Tensor], Tensor], object]
"""Takes an operator, the inputs that are present, and its first output."""
_FEATURE_VERSIONS: dict[str, dict[int, _Test]] = {
    "RESIZE_BILINEAR": {3: lambda op, x, y: op.options["HalfPixelCenters"]},
    "BROADCAST_TO": {2: lambda op, x, y: True},
    "CONV_2D": {6: lambda op, x, y: x[0].shape[3] != x[1].shape[3]},
    "DEPTHWISE_CONV_2D": {
        2: lambda op, x, y: op.options["DilationWFactor"] * op.options["DilationHFactor"] > 1
    },
    "DEQUANTIZE": {5: lambda op, x, y: _has_channel_scales(x[0])},
    "QUANTIZE": {3: lambda op, x, y: _has_channel_scales(y)},
    "FULLY_CONNECTED": {5: lambda op, x, y: op.options.get("KeepNumDims")},
    "MUL": {3: lambda op, x, y: _scale(x[0]) * _scale(x[1]) >= _scale(y) > 0},
    "LSTM": {2: lambda op, x, y: op.options.get("KernelType")},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {
        4: lambda op, x, y: op.options.get("DiagonalRecurrentTensors")
    },
}

# The TensorFlow release that brought in version 1, 2, ... of each operator.
_RELEASES = {
    "ABS": "1.13 2.4 2.5 2.6 2.12",
    "ADD": "1.5 1.14 2.4 2.6 2.13",
    "ARG_MAX ARG_MIN": "1.9 1.14 2.9",
    "AVERAGE_POOL_2D MAX_POOL_2D RNN SOFTMAX": "1.5 1.14 2.3",
    "BATCH_MATMUL": "2.3 2.3 2.4 2.5",
    "BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND": "1.6 1.14 2.3 2.12",
    "BIDIRECTIONAL_SEQUENCE_RNN UNIDIRECTIONAL_SEQUENCE_RNN LOGISTIC TANH MAXIMUM MINIMUM "
    "NOT_EQUAL": "1.14 1.14 2.3",
    "CAST": "1.5 2.7 2.8 2.9 2.12 2.15 2.17",
    "CONCATENATION": "1.5 1.14 2.3 2.14",
    "CONV_2D": "1.5 1.14 1.14 2.3 2.4 2.9 2.11 2.15",
    "DEPTHWISE_CONV_2D": "1.5 1.12 1.14 2.2 2.3 2.3 2.11",
    "DEPTH_TO_SPACE": "2.1 2.5",
    "DEQUANTIZE": "1.13.1 1.14 1.15 2.2 2.7 2.18",
    "DIV": "1.6 2.3",
    "DYNAMIC_UPDATE_SLICE": "2.9 2.17 2.19 2.20 2.21",
    "EMBEDDING_LOOKUP": "1.13 1.14 1.14 2.18",
    "EQUAL": "1.14 1.14 2.3 2.13",
    "EXP": "1.7 2.12",
    "FAKE_QUANT": "1.5 1.10",
    "FILL": "1.13 2.3 2.5 2.12",
    "FLOOR_DIV GREATER_EQUAL LESS": "1.14 1.14 2.13",
    "FLOOR_MOD": "1.13 2.13",
    "FULLY_CONNECTED": "1.5 1.10 1.14 1.14 2.0 2.1 2.3 2.3 2.3 2.11 2.15 2.17 2.18",
    "GATHER": "1.6 1.14 1.15 2.4 2.5 2.13 2.15",
    "GATHER_ND": "1.14 2.3 2.5 2.13 2.16",
    "L2_NORMALIZATION SPACE_TO_DEPTH": "1.5 1.14",
    "LEAKY_RELU SPLIT_V": "1.13.1 2.3",
    "LOG": "1.14 2.15",
    "LSTM": "1.7 1.10 1.14 2.3",
    "MEAN": "1.6 1.14 2.4",
    "MIRROR_PAD": "1.13.1 2.3 2.12",
    "MUL": "1.5 1.14 1.15 2.3 2.6 2.11 2.13",
    "PACK": "1.11 1.14 2.3 2.13",
    "PAD": "1.5 1.14 2.4 2.6 2.20",
    "PADV2": "1.9 1.14 2.4 2.6 2.20",
    "QUANTIZE": "1.14 1.15 2.7",
    "RANGE": "1.13 2.14",
    "REDUCE_MAX REDUCE_MIN": "1.11 1.14 2.5",
    "REDUCE_PROD": "1.11 2.6",
    "RELU": "1.5 2.1 2.5",
    "RELU6": "1.5 1.14 2.5",
    "RESIZE_BILINEAR": "1.7 1.14 2.2 2.5",
    "RESIZE_NEAREST_NEIGHBOR": "1.13.1 1.14 2.3 2.4",
    "REVERSE_V2": "1.14 2.2 2.5",
    "RSQRT": "1.10 2.5 2.15",
    "SELECT": "1.14 1.14 2.12",
    "SELECT_V2": "2.2 2.12",
    "SIGN": "2.11 2.12",
    "SLICE": "1.14 1.14 1.14 2.4 2.5 2.14",
    "SPARSE_TO_DENSE": "1.9 1.14 1.15",
    "SPLIT": "1.5 1.14 1.14 2.3",
    "SQRT": "1.10 2.21",
    "SQUARED_DIFFERENCE": "1.13.1 2.5",
    "SQUEEZE": "1.6 2.5",
    "STRIDED_SLICE": "1.6 1.14 2.1 2.2 2.5 2.6 2.14",
    "SUB": "1.6 1.14 2.3 2.4",
    "SUM": "1.10 1.15",
    "SVDF": "1.5 1.14 2.2 2.3",
    "TILE": "1.10.1 2.2 2.8",
    "TOPK_V2": "1.7 1.14 2.13",
    "TRANSPOSE": "1.6 1.14 1.15 2.3 2.4 2.12 2.14.4",
    "TRANSPOSE_CONV": "1.9 2.2 2.3 2.13 2.15",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "1.13.1 1.14 2.3 2.12",
    "UNPACK": "1.11 1.14 2.2 2.3",
    "WHERE": "1.14 2.8",
    # Those whose versions all came at once.
    "PRELU": "1.8",
    "FLOOR NEG SIN": "1.9",
    "EXPAND_DIMS POW SHAPE": "1.10",
    "LOGICAL_AND LOGICAL_NOT LOGICAL_OR ONE_HOT REDUCE_ANY": "1.11",
    "SQUARE ZEROS_LIKE": "1.12",
    "ADD_N BIDIRECTIONAL_SEQUENCE_LSTM CEIL COS ELU GREATER LESS_EQUAL LOG_SOFTMAX MATRIX_DIAG "
    "MATRIX_SET_DIAG RANK REVERSE_SEQUENCE ROUND UNIQUE": "1.14",
    "HARD_SWISH IF WHILE": "1.15",
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND": "2.1",
    "DENSIFY SEGMENT_SUM": "2.2",
    "CUMSUM": "2.4",
    "BROADCAST_TO CALL_ONCE COMPLEX_ABS CONV_3D IMAG REAL RFFT2D": "2.5",
    "HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE": "2.5",
    "ASSIGN_VARIABLE BROADCAST_ARGS CONV_3D_TRANSPOSE READ_VARIABLE REDUCE_ALL VAR_HANDLE": "2.6",
    "BUCKETIZE MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM": "2.8",
    "GELU": "2.9",
    "ATAN2 RELU_0_TO_1 UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_SUM": "2.10",
    "UNSORTED_SEGMENT_MIN": "2.11",
    "BITCAST BITWISE_XOR RIGHT_SHIFT": "2.13",
    "DILATE REDUCE_WINDOW STABLEHLO_RNG_BIT_GENERATOR STABLEHLO_SCATTER": "2.15",
    "STABLEHLO_ADD STABLEHLO_GATHER STABLEHLO_MAXIMUM STABLEHLO_MINIMUM STABLEHLO_MULTIPLY "
    "STABLEHLO_PAD STABLEHLO_REDUCE_WINDOW": "2.16",
    "STABLEHLO_AND STABLEHLO_CASE STABLEHLO_CBRT STABLEHLO_COMPOSITE STABLEHLO_SHIFT_LEFT": "2.17",
}
_FIRST_RELEASE = "1.5"


def version(graph: Subgraph, op: Operator) -> int:
    """Return the oldest version of an operator that has every feature that it uses."""
    inputs, name = [graph.tensors[k] for k in op.inputs if k != ABSENT], op.name
    if not inputs or not op.outputs:
        return 1
    data, output = inputs[name == "SPLIT"], graph.tensors[op.outputs[0]]
    rank = max(len(tensor.shape) for tensor in inputs)
    found = [
        _TYPE_VERSIONS.get(name, {}).get(data.type, 1),
        _OUTPUT_TYPE_VERSIONS.get(name, {}).get(output.type, 1),
        *(n for least, n in _RANK_VERSIONS.get(name, ()) if rank >= least),
        *(n for n, uses in _FEATURE_VERSIONS.get(name, {}).items() if uses(op, inputs, output)),
    ]
    if rank > 4 and len({tensor.signature or tensor.shape for tensor in inputs}) > 1:
        found.append(_RANK_5_BROADCAST_VERSIONS.get(name, 1))
    if name in _HYBRID_VERSIONS and data.type == "FLOAT32" and inputs[1].type == "INT8":
        found.append(_HYBRID_VERSIONS[name][bool(op.options.get("AsymmetricQuantizeInputs"))])
        found.append(_HYBRID_CHANNEL_VERSIONS.get(name, 1) * _has_channel_scales(inputs[1]))
    return max(found)


def min_runtime_version(document: Document) -> str:
    """Return the oldest release that runs the file. An unlisted version counts as the last one."""
    releases = {name: row.split() for names, row in _RELEASES.items() for name in names.split()}
    used = {(op.name, op.version) for graph in document.subgraphs for op in graph.operators}
    needed = [releases.get(name, [_FIRST_RELEASE])[:n][-1] for name, n in used]
    newest = max([*map(int, each.split(".")), 0][:3] for each in [_FIRST_RELEASE, *needed])
    return ".".join(map(str, newest))


def _has_channel_scales(tensor: Tensor) -> bool:
    return bool(tensor.quantization and tensor.quantization.axis is not None)


def _scale(tensor: Tensor) -> float:
    return tensor.quantization.scales[0] if tensor.quantization else 0
