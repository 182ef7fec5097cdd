"""QuantizeLinear and DequantizeLinear.

ONNX's tensors carry no scales; the operators that read them do. So an input or a weight gets its
quantization only once the whole graph is known.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.tensors import CODES, dtype_of
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import Graph, Inputs, Model, Node, Op, Value, constant
from lstmconv.ir.rewrite import Replacement, Uses, replay, rule
from lstmconv.ir.types import F32, I8, I16, I32, U8, DType, Quantization, TensorType
from lstmconv.ops import Dequantize, Quantize
from lstmconv.passes.quantize.fusion import stored, with_sign_flipped
from lstmconv.passes.simplify import simplify

_LINEAR_OPSET, _ROUND_OPSET, _PER_AXIS_OPSET, _INT16_OPSET = 10, 11, 13, 21
_ROUND = ops.Unary("round")


@dataclass(frozen=True)
class _PendingDequantize(Op):
    """Stands for DequantizeLinear until `with_quantized_types` has typed its input."""

    quantization: Quantization

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(F32, x.shape)


def _parameters(node: SourceNode) -> tuple[Value, Value, int]:
    """Return the scales and zero points, shaped to broadcast against the input, and their axis."""
    x, scales, zero_points = node.input(0), node.input(1), node.optional(2)
    if node.integer("block_size", 0) or scales.rank > 1:
        raise UnsupportedError("scales for blocks are not supported", hint="quantize per channel")
    axis = 0 if scales.type.size == 1 else node.axis(x.rank, 1)
    shape = () if scales.type.size == 1 else (-1, *[1] * (x.rank - 1 - axis))
    offsets = ops.reshape(ops.cast(zero_points, F32), shape) if zero_points else constant(0, F32)
    return ops.reshape(ops.cast(scales, F32), shape), offsets, axis


def _constant_quantization(scales: Value, zero_points: Value, axis: int) -> Quantization | None:
    if scales.data is None or zero_points.data is None or np.any(scales.data <= 0):
        return None
    return Quantization.of(scales.data, zero_points.data, axis)


def saturated(steps: Value, dtype: DType) -> Value:
    return ops.Clip(np.iinfo(dtype).min, np.iinfo(dtype).max)(steps)


@reads("QuantizeLinear", "com.microsoft.QuantizeLinear")
def read_quantize(node: SourceNode) -> Value:
    x, given, code = ops.cast(node.input(), F32), node.optional(2), node.integer("output_dtype", 0)
    dtype = given.dtype if given else dtype_of(code) if code else U8
    require(dtype.kind in "iu", f"cannot quantize to {dtype}")
    scales, zero_points, axis = _parameters(node)
    if q := _constant_quantization(scales, zero_points, axis):
        return Quantize(dtype, q, ties_to_even=True)(x)
    steps = ops.add(_ROUND(ops.div(x, scales)), zero_points)
    return ops.cast(saturated(steps, dtype), dtype)


@reads("DequantizeLinear", "com.microsoft.DequantizeLinear")
def read_dequantize(node: SourceNode) -> Value:
    x, (scales, zero_points, axis) = node.input(), _parameters(node)
    require(x.dtype.kind in "iu", f"cannot dequantize {x.type}")
    q, cast = _constant_quantization(scales, zero_points, axis), x.made_by(ops.Cast)
    x = cast.input if cast and (cast.input.dtype, x.dtype) == (I16, I32) else x
    if q and x.data is not None:
        real = ops.dequantize(constant(x.data, q=q))
    elif q:
        real = ops.dequantize(x) if x.type.quantization == q else _PendingDequantize(q)(x)
    else:
        real = ops.mul(ops.sub(ops.cast(x, F32), zero_points), scales)
    code = node.integer("output_dtype", 0)
    return ops.cast(real, dtype_of(code) if code else node.input(1).dtype)


def with_quantized_types(model: Model) -> Model:
    """Put the scale in the type of each input or constant that is only read with that scale."""
    graph = model.graph
    if not any(isinstance(n.op, _PendingDequantize) or n.op == ops.Cast(I16) for n in graph.walk()):
        return model

    def typed(value: Value) -> Value:
        (q, *others) = _read_scales(graph, value) or [None]
        return Value(replace(value.type, quantization=q), value.data) if q and not others else value

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        x = inputs[0] if inputs else None
        users = (user.op for user in graph.users.get(node.output, []))
        only_dequantized = all(op.moves_only or isinstance(op, _PendingDequantize) for op in users)
        if x and node.op == ops.Cast(I16) and only_dequantized:
            return [quantized] if (quantized := _as_quantize(x)) else None
        if isinstance(node.op, ops.Concat | ops.Where) and node.output.dtype.kind in "iu":
            given, chosen = [value for value in inputs if value], len(node.op.selectors)
            return node.op.apply(*given[:chosen], *ops.alike(given[chosen:]))
        if not x or not isinstance(node.op, _PendingDequantize):
            return None
        if x.type.quantization == node.op.quantization:
            return [ops.dequantize(x)]
        scales, zero_points = (constant(a, F32) for a in node.op.quantization.arrays(x.rank))
        return [ops.mul(ops.sub(ops.cast(x, F32), zero_points), scales)]

    inputs = tuple(map(typed, graph.inputs))
    return model.with_graph(Graph(inputs, replay(graph, inputs, visit=visit, constants=typed)))


def _read_scales(graph: Graph, value: Value) -> set[Quantization | None]:
    """Return the scales that a tensor is read with, through moves. None marks any other use."""
    moved = [value]
    for each in moved:
        users = (user for user in graph.users.get(each, []) if user.op.moves_only)
        moved += [u.output for u in users if u.output not in moved and _only_moves(u, each, moved)]
    found: set[Quantization | None] = set()
    for each in moved:
        for user in graph.users.get(each, []):
            if isinstance(user.op, _PendingDequantize):
                q = user.op.quantization
                found.add(q if each is value or q.axis is None else None)
            elif user.output not in moved or each not in user.data_operands:
                found.add(None)
    return found


def _only_moves(node: Node[Any], value: Value, moved: Sequence[Value]) -> bool:
    joins = isinstance(node.op, ops.Concat | ops.Where) and value in node.data_operands
    return joins or {*node.data_operands} <= {*moved}


def with_unsigned_weights(model: Model, diagnostics: Diagnostics) -> Model:
    if not model.graph.rounds:
        return model
    return simplify(model, [_use_unsigned_weights, _fence_float_layer])


@rule(ops.Weighted)
def _use_unsigned_weights(node: Node[ops.Weighted], uses: Uses) -> Replacement:
    """Use uint8 weights, since onnxruntime's int8 products saturate on x86 without VNNI."""
    x, weights = map(stored, node.operands[:2])
    if not x or x.dtype.itemsize > 1 or not weights or weights.dtype != I8 or weights.data is None:
        return None
    return node.op(node.input, ops.dequantize(with_sign_flipped(weights)), node.inputs[2])


@dataclass(frozen=True)
class Fence(Op):
    """An identity that onnxruntime's optimizer does not see through."""

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return x


@rule(ops.Weighted)
def _fence_float_layer(node: Node[ops.Weighted], uses: Uses) -> Replacement:
    """Stop onnxruntime from rounding float weights to int8 after a dequantized input."""
    source = node.input
    while source.producer and source.producer.op.moves_only:
        source = source.producer.input
    if node.operands[1].data is None or not source.made_by(Dequantize):
        return None
    return node.op(Fence()(node.input), *node.inputs[1:])


@writes(Fence)
def write_fence(node: Node[Fence], w: Writer) -> None:
    w.emit("Sum", node.inputs, node.outputs)


@writes(Quantize, Dequantize)
def write_linear(node: Node[Quantize | Dequantize], w: Writer) -> None:
    integers = node.output if isinstance(node.op, Quantize) else node.input
    q = integers.type.quantization
    if not q:
        w.emit("Cast", node.inputs, node.outputs, to=CODES[F32])
        return
    is_weight = integers.data is not None and integers.data.size > 1 and integers.dtype == I8
    if w.document.folds_weights and is_weight and not any(q.zero_points):
        # onnxruntime folds these when it loads the file, and would run DequantizeLinear each call.
        steps = w.emit("Cast", node.inputs, to=CODES[F32])
        w.emit("Mul", [steps, constant(q.arrays(integers.rank)[0], F32)], node.outputs)
        return
    if integers.dtype == I16 and w.opset < _INT16_OPSET and q == Quantization.of(q.scales[0]):
        _write_int16(node, constant(q.scale, F32), w)
        return
    w.needs(_INT16_OPSET if integers.dtype.itemsize == 2 else _LINEAR_OPSET)
    w.needs(0 if q.axis is None else _PER_AXIS_OPSET)
    shape, axis = ((), {}) if q.axis is None else (-1, {"axis": q.axis})
    scales = constant(np.reshape(q.scales, shape), F32)
    zero_points = constant(np.reshape(q.zero_points, shape), integers.dtype)
    kind = "QuantizeLinear" if integers is node.output else "DequantizeLinear"
    x = ops.cast(node.input, F32) if integers is node.output else integers
    w.emit(kind, [x, scales, zero_points], node.outputs, **axis)


def _write_int16(node: Node[Quantize | Dequantize], scale: Value, w: Writer) -> None:
    w.needs(_ROUND_OPSET)
    if isinstance(node.op, Dequantize):
        real = w.emit("DequantizeLinear", [ops.cast(node.input, I32), scale])
        # Without this Sum, onnxruntime would quantize to uint8 again after the next reshape.
        w.emit("Sum", [real], node.outputs)
    else:
        steps = _ROUND(ops.div(ops.cast(node.input, F32), scale))
        w.emit("Cast", [saturated(steps, I16)], node.outputs, to=CODES[I16])


def _as_quantize(steps: Value) -> Value | None:
    """Recognise what `_write_int16` writes, given the value that is cast to int16."""
    found = [steps]
    for op, bound in ((ops.minimum, 2**15 - 1), (ops.maximum, -(2**15)), (_ROUND, 0), (ops.div, 0)):
        node = found[0].producer
        if not node or node.op != op or (bound and ops.uniform_value(node.operands[1]) != bound):
            return None
        found = node.operands
    x, scale = found
    is_scalar_scale = x.dtype == F32 and not scale.rank
    known = _constant_quantization(scale, constant(0), 0) if is_scalar_scale else None
    return Quantize(I16, known)(x) if known else None


def min_opset(model: Model) -> int:
    """Return the opset with int16 operators if the model computes in int16 only, or else 0.

    onnxruntime's optimizer breaks int8 graphs of that opset, and then refuses to load them.
    """
    values = (v for node in model.graph.walk() for v in (*node.operands, *node.outputs))
    sizes = {v.dtype.itemsize for v in values if v.type.quantization and v.data is None}
    return _INT16_OPSET if sizes == {2} else 0
