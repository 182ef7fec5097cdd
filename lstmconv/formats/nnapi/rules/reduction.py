"""Operations that combine the elements along an axis."""

import math
from dataclasses import dataclass
from typing import Any

from lstmconv import ops
from lstmconv.formats.nnapi.reader import Reader, reads
from lstmconv.formats.nnapi.writer import Writer, writes
from lstmconv.ir import F32, Array, Node, Replacement, Uses, Value, rule
from lstmconv.ops import ArgReduce, Binary, Reduce, Softmax, TopK, axis_of

REDUCTIONS = {
    "MEAN": "mean",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_PROD": "prod",
    "REDUCE_SUM": "sum",
}
_NAMES = {kind: name for name, kind in REDUCTIONS.items()}
_MIN_L2_NORM = 1e-6


@reads(*REDUCTIONS)
def read_reduce(r: Reader) -> Value:
    keep = r.number("keep") > 0
    return ops.reduce(REDUCTIONS[r.call.type], r["input"], r.numbers("axes"), keep)


@reads("REDUCE_ALL", "REDUCE_ANY")
def read_logical_reduce(r: Reader) -> Value:
    kind = "min" if r.call.type == "REDUCE_ALL" else "max"
    flags = ops.reduce(kind, ops.cast(r["input"], F32), r.numbers("axes"), r.number("keep"))
    return ops.not_equal(flags, 0)


@writes(Reduce)
def write_reduce(node: Node[Reduce], w: Writer) -> None:
    op = node.op
    w.emit(_NAMES[op.kind], node.output, input=node.input, axes=op.axes, keep=op.keep)


@reads("ARGMAX", "ARGMIN")
def read_arg_reduce(r: Reader) -> Value:
    x = r["input"]
    return ArgReduce(r.call.type[3:].lower(), axis_of(r.number("axis"), x.rank))(x)


@writes(ArgReduce)
def write_arg_reduce(node: Node[ArgReduce], w: Writer) -> None:
    w.emit(f"ARG{node.op.kind.upper()}", node.output, input=node.input, axis=node.op.axis)


@reads("SOFTMAX", "LOG_SOFTMAX")
def read_softmax(r: Reader) -> Value:
    x, beta = r["input"], r.number("beta")
    op = Softmax(axis_of(r.number("axis", -1), x.rank), log=r.call.type == "LOG_SOFTMAX")
    return op(x if beta == 1 else ops.mul(x, beta))


@dataclass(frozen=True)
class ScaledSoftmax(Softmax):
    beta: float = 1

    def evaluate(self, x: Array) -> Any:
        return super().evaluate(x * self.beta)


@rule(Softmax)
def fuse_softmax_scale(node: Node[Softmax], uses: Uses) -> Replacement:
    op, product = node.op, node.input.made_by(Binary)
    is_scaled = product and product.op == ops.mul and not product.input.made_by(ops.Dequantize)
    if type(op) is Softmax and product and is_scaled:
        for x, factor in (product.operands, product.operands[::-1]):
            beta = ops.uniform_value(factor)
            if x.shape == node.input.shape and beta and 0 < beta < math.inf:
                return ScaledSoftmax(op.axis, op.log, beta)(x)
    return None


@writes(Softmax)
def write_softmax(node: Node[Softmax], w: Writer) -> None:
    op, x = node.op, node.input
    beta = op.beta if isinstance(op, ScaledSoftmax) else 1
    axis = {"axis": op.axis} if op.log or op.axis != x.rank - 1 else {}
    w.emit("LOG_SOFTMAX" if op.log else "SOFTMAX", node.output, input=x, beta=beta, **axis)


@reads("L2_NORMALIZATION")
def read_l2_normalization(r: Reader) -> Value:
    x = r["input"]
    norm = ops.sqrt(ops.reduce("sum", ops.mul(x, x), [r.number("axis", -1)], keep=True))
    return ops.div(x, ops.maximum(norm, _MIN_L2_NORM))


@reads("TOPK_V2")
def read_top_k(r: Reader) -> list[Value]:
    """Read TOPK_V2. Any order of ties is valid, as the API does not define one."""
    return list(TopK(r.number("count")).apply(r.stored("input")))


@writes(TopK)
def write_top_k(node: Node[TopK], w: Writer) -> None:
    """Write the values only. Legalization computes the indices, so that ties keep their order."""
    w.emit("TOPK_V2", *node.outputs, input=node.input, count=node.op.count)
