"""List what NNAPI's operations accept. Element types and ranks come from their signatures."""

from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.formats.nnapi.arithmetic import SCALE_LIMITS, ScaleLimit
from lstmconv.formats.nnapi.codes import OperandType
from lstmconv.formats.nnapi.rules import elementwise, reduction
from lstmconv.formats.nnapi.rules.opaque import NnapiOperation
from lstmconv.formats.nnapi.signatures import SIGNATURES
from lstmconv.formats.nnapi.validate.faults import ACCUMULATORS
from lstmconv.formats.nnapi.writer import MAX_RANK
from lstmconv.ir import I8, I32, Node, OpTable, Quantization, Value, dims
from lstmconv.ir.graph import ancestors
from lstmconv.ops import Binary, Reduce, Softmax, Unary
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.kernels import ANY, Condition, Kernel
from lstmconv.passes.legalize import non_finite
from lstmconv.passes.legalize.decompositions.elementwise import SAME_SHAPES, clips
from lstmconv.passes.legalize.decompositions.indexing import FROM_START
from lstmconv.passes.legalize.decompositions.layers import (
    PLANAR,
    SAME_BATCHES,
    UNDILATED,
    UNDILATED_GROUPS,
    pad_separately,
)
from lstmconv.passes.legalize.decompositions.quantization import SAME_SCALE, scales
from lstmconv.passes.legalize.element_types import moved_in_floats
from lstmconv.passes.target import Remedy

_TYPES = {
    OperandType.TENSOR_FLOAT32: "f32",
    OperandType.TENSOR_FLOAT16: "f16",
    OperandType.TENSOR_INT32: "i32",
    OperandType.TENSOR_BOOL8: "bool",
    OperandType.TENSOR_QUANT8_ASYMM: "qu8",
    OperandType.TENSOR_QUANT8_ASYMM_SIGNED: "qi8",
}
_FLOATS = "f16 f32"
_INTEGER = "qi8 qu8"


def _kernel(name: str, *when: Condition, only: str = ANY, moves: bool = False) -> Kernel:
    """Describe an operation. One that only `moves` elements also takes plain bytes, at scale 1.

    Reshaping stops at rank 4, so nothing can lower the rank of a model input that is above it.
    """
    signature = SIGNATURES[name]
    taken = [*(_TYPES[each] for each in signature.types if each in _TYPES), *["u8"] * moves]
    faulty = ["f16"] * (name in ACCUMULATORS)
    types = " ".join(each for each in taken if each in only.split() and each not in faulty)
    when = (*when, _within(SCALE_LIMITS[name])) if name in SCALE_LIMITS else when
    high = Kernel(types, signature.rank, when=(*when, _HIGH_INPUT))
    return Kernel(types, MAX_RANK, when=when, otherwise=high)


def _within(limit: ScaleLimit) -> Condition:
    """An operation whose scales are past the limit computes in floats."""

    def holds(node: Node[Any]) -> bool:
        given = [q.scale for value in node.operands if (q := value.type.quantization)]
        result = node.output.type.quantization
        return not result or limit.holds(given, result.scale)

    return Condition(f"{limit.text}, if it is quantized", holds)


def _any_rank(name: str, *when: Condition, only: str = ANY) -> Kernel:
    """Describe an operation that has no rank limit, as the writer reshapes its input to fit."""
    return replace(_kernel(name, *when, only=only), rank=None, otherwise=None)


def _exceeds_max_rank(value: Value) -> bool:
    return value.rank > MAX_RANK


def _stems_from_high_input(node: Node[Any]) -> bool:
    chain = [node, *ancestors(node.operands, lambda value: not _exceeds_max_rank(value))]
    read = (value for each in chain for value in each.operands)
    inputs = (value for value in read if not value.producer and value.data is None)
    return any(map(_exceeds_max_rank, inputs))


def _has_one_weight_scale(node: Node[ops.Dense]) -> bool:
    q = node.operands[1].type.quantization
    return q is None or q.axis is None


def _can_dequantize(x: Value, q: Quantization) -> bool:
    symmetric = x.dtype == I8 and not any(q.zero_points)
    fits = x.data is None or x.rank <= MAX_RANK
    return (q.axis is None or symmetric) and min(q.scales) > 0 and fits


_HIGH_INPUT = Condition("it stems from an input above rank 4", _stems_from_high_input)
_ONE_WEIGHT_SCALE = Condition("its weights have one scale", _has_one_weight_scale)
_PLAIN_SCALES = scales("it has one scale, or one for each channel of int8 weights", _can_dequantize)
_STRIDED = Condition(
    "its steps are 1, for int32",
    lambda node: node.input.dtype != I32 or set(node.op.steps) == {1},
    moved_in_floats,
)
_FREE = Condition("it moves only axes of size 1", lambda node: node.op.is_free(node.input.shape))
_NO_MATRIX = Condition(
    "its right side is no float matrix, as BATCH_MATMUL needs feature level 6",
    lambda node: node.operands[1].rank > 2 or not node.input.type.is_float,
    lambda node: ops.dense(node.input, ops.transpose(node.operands[1], (1, 0))),
)
_NARROW_PADDING = Condition(
    "its padding is narrower than its dilated window",
    lambda node: not any(map(dims.at_least, node.op.before + node.op.after, node.op.spans * 2)),
    pad_separately,
)
_CLAMPED_ALREADY = Condition("it keeps the result of arithmetic finite", elementwise.is_implied)
_ENDS_ON_DATA = Condition("a condition ends it", lambda node: node.op.trips is None)
_AT_MOST_PLANAR = replace(PLANAR, holds=lambda node: len(node.op.kernel) <= 2)
_UNARY = {
    **{kind: _any_rank(name) for name, kind in elementwise.UNARY.items()},
    "elu": _any_rank("ELU"),
    "rsqrt": _any_rank("RSQRT", only=_FLOATS),
}
_BINARY = {
    **{kind: _kernel(name) for name, kind in elementwise.BINARY.items()},
    "div": _kernel("DIV", only=_FLOATS),
    "floor_div": _kernel("DIV", only="i32"),
    "prelu": _kernel("PRELU", only=_FLOATS),
}

KERNELS = OpTable[Kernel].of(
    *((Unary.variants(kind), kernel) for kind, kernel in _UNARY.items()),
    *((Binary.variants(kind), kernel) for kind, kernel in _BINARY.items()),
    (
        [ops.Clip],
        replace(
            _any_rank("RELU", clips(ops.relu, ops.relu1, ops.relu6), SAME_SCALE),
            otherwise=Kernel("f32", when=(_CLAMPED_ALREADY,)),
        ),
    ),
    ([ops.Where], _kernel("SELECT", SAME_SHAPES, moves=True)),
    ([ops.Cast], Kernel("f16 f32 i32 u8", outputs="f16 f32 i32 u8")),
    ([ops.Reshape, ops.If, NnapiOperation], Kernel(ANY)),
    (
        [ops.Transpose],
        replace(_kernel("TRANSPOSE", moves=True), otherwise=Kernel(ANY, when=(_FREE,))),
    ),
    ([ops.Slice], _kernel("SLICE", _STRIDED, moves=True)),
    ([ops.Concat], _kernel("CONCATENATION", moves=True)),
    ([ops.Gather], _kernel("GATHER", FROM_START, moves=True)),
    ([ops.Tile, ops.Broadcast], _kernel("TILE", moves=True)),
    (ops.Pad.variants("constant"), _kernel("PAD", moves=True)),
    *(
        (Reduce.variants(kind), _kernel(name, SAME_SCALE))
        for name, kind in reduction.REDUCTIONS.items()
    ),
    ([ops.ArgReduce], _kernel("ARGMAX")),
    (Softmax.variants("plain"), _kernel("SOFTMAX")),
    (Softmax.variants("log"), _kernel("LOG_SOFTMAX")),
    ([ops.TopK], _any_rank("TOPK_V2")),
    ([ops.Dense], _any_rank("FULLY_CONNECTED", _ONE_WEIGHT_SCALE)),
    ([ops.MatMul], _kernel("BATCH_MATMUL", _NO_MATRIX, SAME_BATCHES)),
    ([ops.Conv], _any_rank("CONV_2D", _AT_MOST_PLANAR, UNDILATED_GROUPS, _NARROW_PADDING)),
    ([ops.Pool], _any_rank("MAX_POOL_2D", _AT_MOST_PLANAR, UNDILATED, _NARROW_PADDING)),
    ([ops.Quantize], Kernel(_FLOATS, outputs=_INTEGER)),
    ([ops.Dequantize], Kernel(f"f16 {_INTEGER}", when=(_PLAIN_SCALES,))),
    ([Quantized], Kernel(_INTEGER, outputs=_INTEGER)),
    ([ops.Loop], Kernel(ANY, when=(_ENDS_ON_DATA,))),
)
LOSES_NAN = OpTable[Remedy].of(
    (Binary.variants("maximum minimum"), non_finite.with_nan_passed),
    ([ops.Clip], non_finite.by_choice),
)
LOSES_INFINITY = OpTable[Remedy].of(
    (non_finite.SATURATING, non_finite.in_halves), ([ops.Clip], non_finite.by_choice)
)
