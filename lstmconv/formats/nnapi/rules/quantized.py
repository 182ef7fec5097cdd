"""The two integer LSTMs, and ordinary operations on 8-bit tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.formats.nnapi.builder import FUSE_CODES
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.codes import OperandType
from lstmconv.formats.nnapi.reader import Reader, reads
from lstmconv.formats.nnapi.rules.recurrent import clip, named_operands, read_operands
from lstmconv.formats.nnapi.signatures import GATES
from lstmconv.formats.nnapi.writer import Writer, writes
from lstmconv.ir import I32, U8, Node, Quantization, Value, constant
from lstmconv.ops import Operands, operands_of
from lstmconv.ops.quantized import IntegerLstm, Quantized
from lstmconv.ops.quantized.lstm import GATE_SCALE
from lstmconv.ops.recurrent import present
from lstmconv.passes.quantize.fusion import product_scales, quantizer_of

_FUSED = {ops.relu: "RELU", ops.relu1: "RELU1", ops.relu6: "RELU6"}


def _one_step(r: Reader) -> tuple[IntegerLstm, Operands[Value]]:
    o = read_operands(r, ops.unsqueeze(r.stored("input"), 0))
    hidden = quantizer_of(r.stored("output_state_in")).quantization
    cell = quantizer_of(r.stored("cell_state_in")).quantization
    return IntegerLstm(hidden=hidden, cell_scale=cell.scale, single_step=True), o


@reads("QUANTIZED_LSTM")
def read_int8_lstm(r: Reader) -> Sequence[Value]:
    op, o = _one_step(r)
    scales = tuple(
        r.number(f"{gate}_gate_scale") if weights else GATE_SCALE
        for gate, weights in zip(GATES, o.weights)
    )
    if not o.has("norm") and not np.allclose(scales, GATE_SCALE, 1e-3, 0):
        raise UnsupportedError("without layer norm, the gates' scales must be 2^-12")
    _, h, c = replace(
        op,
        gate_scales=scales,
        product=Quantization.of(r.number("hidden_scale"), r.number("hidden_zero_point")),
        cell_clip=clip(r, "cell_clip"),
        projection_clip=clip(r, "projection_clip") if o.projection else None,
    ).on(o)
    return h, c, h


@reads("QUANTIZED_16BIT_LSTM")
def read_uint8_lstm(r: Reader) -> Sequence[Value]:
    """Split the weights again, because the kernel multiplies concat(x, h) by concat(R, W)."""
    op, o = _one_step(r)
    joined = (ops.concat(pair, 1) for pair in zip(present(o.recurrent), present(o.weights)))
    widths = o.x.shape[2], op.extents(o).units
    weights, recurrent = zip(*(ops.split(matrix, 1, widths) for matrix in joined))
    _, h, c = op.on(replace(o, weights=weights, recurrent=recurrent))
    return c, h


@writes(IntegerLstm)
def write_lstm(node: Node[IntegerLstm], w: Writer) -> None:
    op, o, (y, h, c) = node.op, operands_of(node), node.outputs
    n = op.extents(o)
    x = w.tensor(o.x, (n.batch, n.inputs))
    if o.x.dtype == U8:
        joined = (ops.concat(pair, 1) for pair in zip(present(o.weights), present(o.recurrent)))
        recurrent, weights = zip(*(ops.split(each, 1, (n.units, n.inputs)) for each in joined))
        named = named_operands(op, replace(o, weights=weights, recurrent=recurrent))
        w.emit("QUANTIZED_16BIT_LSTM", c, h, input=x, **{k: v for k, v in named.items() if v})
        w.alias(y, h)
        return
    for matrix in present((*o.weights, *o.recurrent, o.projection)):
        w.tensor(matrix).type = OperandType.TENSOR_QUANT8_SYMM
    if o.projection and not o.projection_bias:  # the kernel would crash
        o = replace(o, projection_bias=ops.zeros([n.outputs], I32))
    product = op.product or op.hidden
    outputs = [w.result(h), w.result(c), w.result(y, (n.batch, n.outputs))]
    w.equal_outputs |= {outputs[0]: outputs[2], outputs[2]: outputs[0]}
    w.emit(
        "QUANTIZED_LSTM",
        *outputs,
        input=x,
        **named_operands(op, o),
        **{f"{gate}_gate_scale": scale for gate, scale in zip(GATES, op.gate_scales)},
        cell_clip=op.cell_clip or 0,
        projection_clip=0,
        hidden_zero_point=product.zero_point,
        hidden_scale=product.scale,
    )


@writes(Quantized)
def write_quantized(node: Node[Quantized], w: Writer) -> None:
    op, inputs = node.op, list(node.inputs)
    if op.inner is None:
        w.alias(node.output, op.result(ops.dequantize(node.input)))
        return
    if isinstance(op.inner, ops.Weighted):
        x, weights, *bias = node.operands
        steps = bias[0].data if bias else np.zeros(weights.type.static_shape[0])
        if steps is not None:
            inputs[2] = constant(steps, I32, product_scales(x, weights))
    stand_in = Node(op.inner, inputs, [node.output.type])
    w.write(stand_in)
    if op.activation in _FUSED:
        operation = w.builder.operations[-1]
        code = w.builder.literal(OperandType.INT32, FUSE_CODES[_FUSED[op.activation]])
        operation.inputs[Call.of(operation).position("fuse")] = code
    w.alias(node.output, stand_in.output)
