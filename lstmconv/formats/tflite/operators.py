"""List the builtin operators' option tables, and the inputs that decide their shapes."""

from lstmconv.formats.tflite.document import Operator, Subgraph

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

# Each operator maps to the inputs whose values decide the shape of its output.
_SHAPE_INPUTS = {
    **dict.fromkeys(["RESHAPE", "BROADCAST_TO", "TILE", "TOPK_V2", "RANGE"], slice(1, 2)),
    **dict.fromkeys(["PAD", "PADV2", "MIRROR_PAD"], slice(1, 2)),
    **dict.fromkeys(["STRIDED_SLICE", "SCATTER_ND"], slice(1, None)),
    **dict.fromkeys([f"UNSORTED_SEGMENT_{k}" for k in ("PROD", "MAX", "MIN")], slice(1, None)),
    "RESIZE_BILINEAR": slice(1, 2),
    "FILL": slice(0, 1),
    **dict.fromkeys(["WHILE", "IF", "WHERE"], slice(None)),
}


def options_table(name: str) -> str:
    return _OPTION_TABLES.get(name, name.title().replace("_", "")) + "Options"


def has_dynamic_output(graph: Subgraph, op: Operator) -> bool:
    """Return whether LiteRT may have to run this operator to learn the shape of its output."""
    if op.name in ("SLICE", "TOPK_V2") and -1 in graph.tensors[op.inputs[0]].signature:
        return True
    return op.name.startswith("CUSTOM") or any(
        graph.tensors[k].data is None for k in op.inputs[_SHAPE_INPUTS.get(op.name, slice(0))]
    )
