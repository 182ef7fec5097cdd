"""QuantizeLinear and DequantizeLinear.

ONNX's tensors carry no scales; the operators that read them do. So an input or a weight gets its
quantization only once the whole graph is known.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.tensors import CODES, dtype_of
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import (
    F32,
    U8,
    DType,
    Graph,
    Inputs,
    Model,
    Node,
    Op,
    Quantization,
    Replacement,
    TensorType,
    Uses,
    Value,
    constant,
    replay,
    rule,
)
from lstmconv.ops import Dequantize, Quantize

_OPSETS = {1: 10, 2: 21}
"""By the bytes of a stored number."""
_PER_AXIS_OPSET = 13


@dataclass(frozen=True)
class _Scaled(Op):
    """DequantizeLinear, until `with_quantized_types` has looked at what it reads."""

    quantization: Quantization

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(F32, x.shape)


def _parameters(node: SourceNode) -> tuple[Value, Value, int]:
    """The scales and zero points as floats that broadcast against the input, and their axis."""
    x, scales, zero_points = node.input(0), node.input(1), node.optional(2)
    if node.integer("block_size", 0) or scales.rank > 1:
        raise UnsupportedError("scales for blocks are not supported", hint="quantize per channel")
    axis = 0 if scales.type.size == 1 else node.axis(x.rank, 1)
    shape = () if scales.type.size == 1 else (-1, *[1] * (x.rank - 1 - axis))
    offsets = ops.reshape(ops.cast(zero_points, F32), shape) if zero_points else constant(0, F32)
    return ops.reshape(ops.cast(scales, F32), shape), offsets, axis


def _known(scales: Value, zero_points: Value, axis: int) -> Quantization | None:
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
    if q := _known(scales, zero_points, axis):
        return Quantize(dtype, q)(x)
    steps = ops.add(ops.Unary("round")(ops.div(x, scales)), zero_points)
    return ops.cast(saturated(steps, dtype), dtype)


@reads("DequantizeLinear", "com.microsoft.DequantizeLinear")
def read_dequantize(node: SourceNode) -> Value:
    x, (scales, zero_points, axis) = node.input(), _parameters(node)
    require(x.dtype.kind in "iu", f"cannot dequantize {x.type}")
    q = _known(scales, zero_points, axis)
    if q and x.data is not None:
        real = ops.dequantize(constant(x.data, q=q))
    elif q:
        real = ops.dequantize(x) if x.type.quantization == q else _Scaled(q)(x)
    else:
        real = ops.mul(ops.sub(ops.cast(x, F32), zero_points), scales)
    code = node.integer("output_dtype", 0)
    return ops.cast(real, dtype_of(code) if code else node.input(1).dtype)


def with_quantized_types(model: Model) -> Model:
    """An input or a constant that is only ever read with one scale gets that in its type."""
    graph = model.graph
    if not graph.find(_Scaled):
        return model

    def typed(value: Value) -> Value:
        q = _only_reading(graph, value)
        return Value(replace(value.type, quantization=q), value.data) if q else value

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if not isinstance(node.op, _Scaled) or not (x := inputs[0]):
            return None
        if x.type.quantization == node.op.quantization:
            return [ops.dequantize(x)]
        scales, zero_points = (constant(a, F32) for a in node.op.quantization.arrays(x.rank))
        return [ops.mul(ops.sub(ops.cast(x, F32), zero_points), scales)]

    inputs = tuple(map(typed, graph.inputs))
    return model.with_graph(Graph(inputs, replay(graph, inputs, visit=visit, constants=typed)))


def _only_reading(graph: Graph, value: Value) -> Quantization | None:
    readings, pending = set(), [value]
    for each in pending:
        for user in graph.users.get(each, []):
            moved = [v for v in user.operands if v.dtype == value.dtype] == [each]
            if isinstance(user.op, _Scaled) and (
                each is value or user.op.quantization.axis is None
            ):
                readings.add(user.op.quantization)
            elif user.op.moves_only and moved and user.input is each:
                pending.append(user.output)
            else:
                return None
    return readings.pop() if len(readings) == 1 else None


@rule(Dequantize)
def expand_wide_weights(node: Node[Dequantize], uses: Uses) -> Replacement:
    """DequantizeLinear takes no int64, and a 16-bit constant is not worth a newer opset."""
    x = node.input
    wide = x.type.quantization and x.data is not None and x.dtype.itemsize in (2, 8)
    return ops.expanded(node.output) if wide else None


@writes(Quantize, Dequantize)
def write_linear(node: Node[Quantize | Dequantize], w: Writer) -> None:
    stored = node.output if isinstance(node.op, Quantize) else node.input
    q = stored.type.quantization
    if not q:
        w.emit("Cast", node.inputs, node.outputs, to=CODES[F32])
        return
    w.needs(_OPSETS.get(stored.dtype.itemsize, _OPSETS[1]))
    w.needs(0 if q.axis is None else _PER_AXIS_OPSET)
    shape, axis = ((), {}) if q.axis is None else (-1, {"axis": q.axis})
    scales = constant(np.reshape(q.scales, shape), F32)
    zero_points = constant(np.reshape(q.zero_points, shape), stored.dtype)
    x = ops.cast(node.input, F32) if stored is node.output else stored
    w.emit(f"{node.op.label}Linear", [x, scales, zero_points], node.outputs, **axis)
