"""Write an integer LSTM as a loop of ordinary ops, each between Dequantize and Quantize.

It needs no calibration: every tensor has the scale, and the limits, that it has inside the kernel.
"""

from collections.abc import Sequence

from lstmconv import ops
from lstmconv.ir import F32, I8, I16, Dim, Quantization, Value, constant
from lstmconv.ops import Operands, Quantize, dequantize
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.ops.quantized.lstm import GATE_SCALE
from lstmconv.ops.recurrent import CELL, FORGET, INPUT, OUTPUT, present
from lstmconv.passes.quantize.fusion import quantizer_of
from lstmconv.passes.quantize.qdq import clipped, real_operands
from lstmconv.passes.recurrent.lower import over_time

_UNIT_SCALE = 2.0**-15
"""This is the scale of the result of a sigmoid or a tanh."""


def as_integer_loop(op: IntegerLstm, stored: Operands[Value]) -> list[Value]:
    """Lower a layer that has no layer norm, and return its dequantized results."""
    o, n = real_operands(op, stored), op.extents(stored)
    hidden, cell = Quantize(stored.x.dtype, op.hidden), _int16(op.cell_scale)
    one = _rounded(constant(1, F32), _UNIT_SCALE)

    def step(time: Dim, state: Sequence[Value]) -> Sequence[Value]:
        x, h = _widened(ops.pick(stored.x, op.time_axis, time)), _widened(state[0])
        c = dequantize(state[1])

        def gate(k: int, c: Value) -> Value:
            weights, recurrent = present((o.weights[k], o.recurrent[k]))
            z = _sum(ops.dense(x, weights, o.bias[k]), ops.dense(h, recurrent), GATE_SCALE)
            if o.peephole[k]:  # the kernel adds the peephole before it saturates
                peephole = _rounded(ops.mul(c, o.peephole[k]), 2 * GATE_SCALE)
                z = _rounded(ops.add(z, peephole), GATE_SCALE)
            return _rounded((op.candidate if k == CELL else op.gate)(z), _UNIT_SCALE)

        forget = gate(FORGET, c)
        write = gate(INPUT, c) if o.weights[INPUT] else _rounded(ops.sub(one, forget), _UNIT_SCALE)
        c = _sum(ops.mul(forget, c), ops.mul(write, gate(CELL, c)), op.cell_scale)
        if op.cell_clip and op.cell_clip < op.cell_scale * 2**15:
            c = clipped(ops.Clip(-op.cell_clip, op.cell_clip), cell, c)
        m = ops.mul(gate(OUTPUT, c), _rounded(op.output(c), _UNIT_SCALE))
        if o.projection:
            is_own = stored.projection is not None
            m = _projected(op, o, m) if is_own else ops.dense(m, o.projection, o.projection_bias)
        new_h = hidden(_rounded(m, op.hidden.scale))
        return new_h, cell(c), new_h

    initial = [
        start or ops.zeros((n.batch, width), kind.dtype, kind.quantization)
        for kind, start, width in ((hidden, stored.h, n.outputs), (cell, stored.c, n.units))
    ]
    return [dequantize(result) for result in over_time(op, n.steps, initial, step)]


def _projected(op: IntegerLstm, o: Operands[Value], m: Value) -> Value:
    """Project as the kernel does: it negates m's zero point, and clips h around the stored 0."""
    assert o.projection
    product, (scale, zero) = op.product or op.hidden, (op.hidden.scale, op.hidden.zero_point)
    quantize_m = Quantize(I8, Quantization.of(product.scale, min(-product.zero_point, 127)))
    h = ops.dense(_widened(quantize_m(_rounded(m, product.scale))), o.projection, o.projection_bias)
    if limit := int(min((op.projection_clip or 0) / scale, 127)):
        return clipped(ops.Clip((-limit - zero) * scale, (limit - zero) * scale), _int16(scale), h)
    return h


def _int16(scale: float) -> Quantize:
    return Quantize(I16, Quantization.of(scale))


def _rounded(x: Value, scale: float) -> Value:
    return dequantize(_int16(scale)(x))


def _widened(stored: Value) -> Value:
    return _rounded(dequantize(stored), quantizer_of(stored).quantization.scale)


def _sum(a: Value, b: Value, scale: float) -> Value:
    return _rounded(ops.add(_rounded(a, scale), _rounded(b, scale)), scale)
