"""What the hybrid and integer forms of the recurrent operators add to the float ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.tflite.reader import SourceNode, tensor_type
from lstmconv.formats.tflite.rules.quantized import hybrid_weights, real_weights
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.hints import Hint, Option
from lstmconv.ir import Node, Op, Replacement, Uses, Value, constant, rule
from lstmconv.ir.types import F32, I8, I16, U8, DType, Quantization, TensorType
from lstmconv.ops import Broadcast, Lstm, Operands, Recurrent, operands_of
from lstmconv.ops.quantized import HYBRIDS, HybridCell, IntegerLstm, Quantized
from lstmconv.ops.quantized.lstm import GATE_SCALE
from lstmconv.ops.recurrent import present
from lstmconv.passes.quantize.fusion import quantizer_of, requantized
from lstmconv.passes.quantize.qdq import recast
from lstmconv.passes.quantize.weights import with_matrices

BASIC_KERNEL = 1
BASIC_GATE_ORDER = (0, 2, 1, 3)
_INTERMEDIATES = 5
_TANH = 4
_REQUANTIZE = Hint("convert the float model, with {}", Option("quantize", "int8"))


def read_cell(node: SourceNode, op: Recurrent, o: Operands[Value]) -> Sequence[Value]:
    """Apply `op` in the arithmetic that its operands' types select."""
    if o.x.type.quantization and isinstance(op, Lstm):
        y, *states = _integer(node, op, o).on(o)
        return _as_declared(y, node.output_type().quantization), *states
    if not present(o.weights)[0].type.quantization:
        return op.on(o)
    rounding = "asymmetric" if node.option("AsymmetricQuantizeInputs") else "symmetric"
    real = o.map(lambda value: real_weights(value) if value.type.quantization else value)
    return recast(op, HYBRIDS[type(op)], rounding=rounding).on(real)


def _integer(node: SourceNode, op: Lstm, o: Operands[Value]) -> IntegerLstm:
    h, c = (state and state.type.quantization for state in (o.h, o.c))
    if not h or not c or len(node.operator.intermediates) > _INTERMEDIATES:
        why = "of the integer LSTMs, only those with a quantized int16 cell are supported"
        raise UnsupportedError(why, hint=_REQUANTIZE)
    if why := _peephole_fault(op, o):
        raise UnsupportedError(why, hint=_REQUANTIZE)
    cell = recast(op, IntegerLstm, hidden=h, cell_scale=c.scale)
    if o.x.dtype != I8:
        return cell
    given = dict(
        enumerate(tensor_type(node.tensor(k)).quantization for k in node.operator.intermediates)
    )
    needed = [k for k, norm in enumerate(o.norm) if norm] + [4] * o.has("projection")
    require(all(map(given.get, needed)), "an intermediate tensor has no scale")
    scales = tuple(q.scale if k in needed and (q := given[k]) else GATE_SCALE for k in range(4))
    return replace(cell, gate_scales=scales, product=given.get(4))


def _as_declared(y: Value, q: Quantization | None) -> Value:
    """The kernel copies h to the output, whatever scale that declares."""
    own = quantizer_of(y).quantization
    if not q or (math.isclose(q.scale, own.scale, rel_tol=1e-6) and q.zero_point == own.zero_point):
        return y
    return ops.Quantize(y.dtype, q)(ops.mul(ops.sub(ops.cast(y, F32), q.zero_point), q.scale))


def _peephole_fault(op: Lstm, o: Operands[Value]) -> str:
    n = op.extents(o)
    faulty = o.has("peephole") and n.units != n.outputs
    return "LiteRT miscomputes integer peepholes beside a projection" if faulty else ""


def litert_unsupported_reason(op: Lstm, o: Operands[Value], dtype: DType) -> str:
    if dtype == I16 and not isinstance(op, IntegerLstm):
        return f"LiteRT has no 16x8 LSTM operator ({Option('profile', 'micro')} has)"
    return _peephole_fault(op, o)


def stored_operands(halves: Sequence[tuple[Recurrent, Operands[Value]]]) -> list[Operands[Value]]:
    """Return the operands with int8 matrices, if the hybrid kernel can take them all."""
    given = [o for _, o in halves]
    if not isinstance(halves[0][0], HybridCell):
        return given
    found: list[Value | None] = []

    def narrow(value: Value) -> Value:
        found.append(hybrid_weights(value, per_channel=False))
        return found[-1] or value

    stored = [with_matrices(o, narrow) for o in given]
    return stored if all(found) else given


def options(op: Recurrent) -> dict[str, Any]:
    hybrid = isinstance(op, HybridCell) and op.rounding != "symmetric"
    return {"AsymmetricQuantizeInputs": True} if hybrid else {}


def intermediates(op: Lstm, o: Operands[Value]) -> list[TensorType]:
    """Make the tensors that hold the scales of the gates and m, which some parsers always need."""
    types = [TensorType(F32, (0,))] * _INTERMEDIATES
    if isinstance(op, IntegerLstm):
        types[4] = TensorType(o.x.dtype, (0,), op.product or op.hidden)
        if o.has("norm"):
            types[:4] = (TensorType(I16, (0,), Quantization.of(s)) for s in op.gate_scales)
    return types


def fill_state(w: Writer, start: Value, variable: int) -> None:
    """QUANTIZE copies integers on every call, and every runtime and NPU has it."""
    spread = start.made_by(Broadcast)
    if spread and not start.type.is_static:
        w.emit("BROADCAST_TO", [spread.input, w.vector(start.shape)], [variable])
    else:
        w.emit("QUANTIZE", [start], [variable])


def read_cell_state(w: Writer, variable: int, h: Value, c: Value) -> None:
    """Read c as c + 0 * h, which no delegate can run before the LSTM."""
    like_c = quantizer_of(c)
    zero = constant([[0]], I16, like_c.quantization)
    column = ops.narrow(h, 1, 0, 1)
    wide = requantized(column, like_c)
    if wide is not column and wide.producer and not w.context.profile.supports(wide.producer):
        wide = like_c(ops.dequantize(column))
    nothing = Quantized(ops.mul, like_c)(wide, zero)
    w.emit("ADD", [variable, nothing], [c], FusedActivationFunction=0, PotScaleInt16=False)


@dataclass(frozen=True)
class BasicStep(Op):
    """The uint8 kernel, with its own operands: x, h, the joined weights, the bias and c."""

    folds = False

    def infer(self, x: TensorType, h: TensorType, *rest: TensorType) -> tuple[TensorType, ...]:
        return h, rest[-1]


@rule(IntegerLstm)
def use_basic_kernel(node: Node[IntegerLstm], uses: Uses) -> Replacement:
    op, o, (_, h, c) = node.op, operands_of(node), node.outputs
    if o.x.dtype != U8:
        return None
    h = o.h or ops.zeros(h.shape, h.dtype, h.type.quantization)
    c = o.c or ops.zeros(c.shape, c.dtype, c.type.quantization)
    weights, recurrent, bias = (
        ops.concat([present(gates)[k] for k in BASIC_GATE_ORDER], 0)
        for gates in (o.weights, o.recurrent, o.bias)
    )
    x = ops.squeeze(o.x, op.time_axis)
    h, c = BasicStep().apply(x, h, ops.concat([weights, recurrent], 1), bias, c)
    return ops.unsqueeze(h, op.time_axis), h, c


@writes(BasicStep)
def write_basic(node: Node[BasicStep], w: Writer) -> None:
    """The kernel overwrites the states that it reads, so it is given copies."""
    x, h, weights, bias, c = node.operands
    copies = [w.tensor(state.type, "state") for state in (h, c)]
    for state, copy in zip((h, c), copies):
        fill_state(w, state, copy)
    joined = x.type.with_shape((x.shape[0], weights.shape[1]))
    gates = TensorType(I16, (x.shape[0], weights.shape[0]), Quantization.of(GATE_SCALE))
    outputs: list[Value | int] = [
        *node.outputs,
        w.tensor(joined, "joined"),
        w.tensor(gates, "gates"),
    ]
    inputs: list[Value | int] = [x, copies[0], weights, bias, copies[1]]
    w.emit("LSTM", inputs, outputs, FusedActivationFunction=_TANH, KernelType=BASIC_KERNEL)
