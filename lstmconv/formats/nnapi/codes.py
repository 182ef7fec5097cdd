"""NNAPI's enums, and the feature level at which each member arrived."""

from enum import Enum

import numpy as np

from lstmconv.ir import DType

RELAXED = "relaxComputationFloat32toFloat16"
"""This key, in a file or a model's annotations, permits computing float32 in float16."""

MAX_INLINE_BYTES = 128
"""Android copies a constant up to this size. Larger ones belong in a pool."""
ANDROID_VERSIONS = {1: "8.1", 2: "9", 3: "10", 4: "11", 5: "12"}
"""Later feature levels come with updates of the NNAPI module, on Android 12 and up."""

# These are in the order of their codes, from 0.
_OPERATIONS_BY_LEVEL = {
    1: """
        ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
        EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
        LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU1 RELU6
        RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH
    """,
    2: """
        BATCH_TO_SPACE_ND DIV MEAN PAD SPACE_TO_BATCH_ND SQUEEZE STRIDED_SLICE SUB TRANSPOSE
    """,
    3: """
        ABS ARGMAX ARGMIN AXIS_ALIGNED_BBOX_TRANSFORM BIDIRECTIONAL_SEQUENCE_LSTM
        BIDIRECTIONAL_SEQUENCE_RNN BOX_WITH_NMS_LIMIT CAST CHANNEL_SHUFFLE
        DETECTION_POSTPROCESSING EQUAL EXP EXPAND_DIMS GATHER GENERATE_PROPOSALS GREATER
        GREATER_EQUAL GROUPED_CONV_2D HEATMAP_MAX_KEYPOINT INSTANCE_NORMALIZATION LESS LESS_EQUAL
        LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOG_SOFTMAX MAXIMUM MINIMUM NEG NOT_EQUAL PAD_V2
        POW PRELU QUANTIZE QUANTIZED_16BIT_LSTM RANDOM_MULTINOMIAL REDUCE_ALL REDUCE_ANY
        REDUCE_MAX REDUCE_MIN REDUCE_PROD REDUCE_SUM ROI_ALIGN ROI_POOLING RSQRT SELECT SIN SLICE
        SPLIT SQRT TILE TOPK_V2 TRANSPOSE_CONV_2D UNIDIRECTIONAL_SEQUENCE_LSTM
        UNIDIRECTIONAL_SEQUENCE_RNN RESIZE_NEAREST_NEIGHBOR
    """,
    4: """
        QUANTIZED_LSTM IF WHILE ELU HARD_SWISH FILL RANK
    """,
    6: """
        BATCH_MATMUL PACK
    """,
    7: """
        MIRROR_PAD REVERSE
    """,
}
OPERATION_LEVELS = {
    name: level for level, names in _OPERATIONS_BY_LEVEL.items() for name in names.split()
}
OPERATION_CODES = {name: code for code, name in enumerate(OPERATION_LEVELS)}
OEM_OPERATION = {"OEM_OPERATION": 10000}


class OperandType(Enum):
    """Each member has its code, the type of its elements and its feature level."""

    FLOAT32 = 0, "float32", 1
    INT32 = 1, "int32", 1
    UINT32 = 2, "uint32", 1
    TENSOR_FLOAT32 = 3, "float32", 1
    TENSOR_INT32 = 4, "int32", 1
    TENSOR_QUANT8_ASYMM = 5, "uint8", 1
    BOOL = 6, "bool", 3
    TENSOR_QUANT16_SYMM = 7, "int16", 3
    TENSOR_FLOAT16 = 8, "float16", 3
    TENSOR_BOOL8 = 9, "bool", 3
    FLOAT16 = 10, "float16", 3
    TENSOR_QUANT8_SYMM_PER_CHANNEL = 11, "int8", 3
    TENSOR_QUANT16_ASYMM = 12, "uint16", 3
    TENSOR_QUANT8_SYMM = 13, "int8", 3
    TENSOR_QUANT8_ASYMM_SIGNED = 14, "int8", 4
    SUBGRAPH = 15, "uint32", 4

    def __init__(self, code: int, dtype: str, level: int) -> None:
        self.code = code
        self.dtype: DType = np.dtype(dtype)
        self.level = level
        self.is_tensor = self.name.startswith("TENSOR")
        self.is_quantized = "QUANT" in self.name

    def __str__(self) -> str:
        return self.name

    @property
    def c_name(self) -> str:
        return "MODEL" if self is OperandType.SUBGRAPH else self.name


class Lifetime(Enum):
    """The values are the HAL's."""

    TEMPORARY_VARIABLE = 0
    SUBGRAPH_INPUT = 1
    SUBGRAPH_OUTPUT = 2
    CONSTANT_COPY = 3
    CONSTANT_REFERENCE = 4
    NO_VALUE = 5
    SUBGRAPH = 6

    def __str__(self) -> str:
        return self.name
