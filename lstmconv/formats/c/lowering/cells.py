"""Writes each recurrent layer as one loop over its steps.

A float layer takes the lowering that all targets share. An integer one has its own steps, which
round only the state: the gates go from the int32 sums to the new state in one pass.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lstmconv import ops
from lstmconv.formats.c.lowering.fixed_point import (
    UNIT,
    Fixed,
    Matrix,
    activated,
    added,
    affine,
    quantized,
)
from lstmconv.formats.c.lowering.primitives import KNOTS, Checked, Function, Product
from lstmconv.ir import I16, I64, Array, Dim, Node, OpTable, Replacement, Uses, Value, dims, rule
from lstmconv.ops import Operands
from lstmconv.ops.quantized import Cell16x8, Gru16x8, Lstm16x8, Rnn16x8
from lstmconv.ops.recurrent import CELL, FORGET, GATE_NORM, INPUT, OUTPUT, present
from lstmconv.ops.recurrent.base import Gates
from lstmconv.passes.recurrent import lower


@rule(ops.Recurrent)
def as_loop(node: Node[ops.Recurrent], uses: Uses) -> Replacement:
    op, o = node.op, ops.operands_of(node)
    n = op.extents(o)
    if o.lengths:
        o = replace(o, lengths=Checked(*dims.static([n.steps]))(o.lengths))
    if not isinstance(op, Cell16x8):
        return lower.as_loop(op, o, hoists=False)
    cell = _CELLS.find(op)
    assert cell

    def step(time: Dim, state: Sequence[Value]) -> Sequence[Value]:
        x = Fixed.of(ops.pick(o.x, op.time_axis, time)).widened()
        return cell(op, _Step(op, o, x), *map(Fixed.of, state))

    def row(h: Value) -> Value:
        return quantized([Fixed.of(h)], op.result)

    return lower.within_lengths(op, o, step, row)


@dataclass(frozen=True)
class _Step:
    """The parts of one step that the cells share."""

    op: Cell16x8
    o: Operands[Value]
    x: Fixed

    def sums(self, gates: Sequence[int], h: Fixed | None, others: float = 0) -> Fixed:
        """Multiply the input and h for these gates, and add the bias unless a norm comes first.

        Terms of up to the size `others` are still to be added.
        """
        products = [(self.x, _matrix(self.o.weights, gates))]
        products += [(h.widened(), _matrix(self.o.recurrent, gates))] if h else []
        if self.o.has("norm"):  # it magnifies small sums, so they need finer steps
            return affine(products, 0, UNIT / 256)
        bias = np.concatenate([_real(self.o.bias[k]) for k in gates])
        return affine(products, bias, saturation=KNOTS[-1] + others)

    def activated(self, name: str, activation: ops.Activation, *terms: Fixed) -> Fixed:
        return activated(activation, terms, _clip(self.op.gate_clip), name)


def _matrix(operand: Gates[Value], gates: Sequence[int]) -> Matrix:
    return Matrix.of(*present(tuple(operand[k] for k in gates)))


def _real(value: Value | None) -> Array:
    return np.asarray(ops.real_data(value) if value else 0)


def _clip(bound: float | None) -> ops.Clip:
    return ops.Clip(-bound, bound) if bound else ops.Clip()


def _normalized(terms: Sequence[Fixed]) -> Fixed:
    """Apply layer norm without its scale. The steps are as fine as the sum of squares allows."""
    units = dims.static(terms[0].value.shape[-1:])[0]
    peak = sum(term.peak for term in terms)
    scale = max(peak * math.sqrt(units) * 2.0**-29, terms[0].scale)
    z = added(terms, scale)
    deviation = added([z, -z.mean([-1], keep=True)], scale)
    squares = (deviation * deviation).sum([-1], keep=True)
    epsilon = Fixed.nearest(np.array(max(GATE_NORM.epsilon * units, scale**2)), scale**2)
    length = Function("root_of")(added([squares, epsilon], scale**2, dtype=I64).value)
    inverse = Fixed(length, scale, 1, 2**31 - 1).reciprocal(50, least=1)
    # No element is larger than the vector's length, which has been rounded down to half at worst.
    share = Fixed(Product(I64)(deviation.value, inverse.value), 2.0**-50, -(2**51), 2**51)
    return added([replace(added([share], 2.0**-28), scale=math.sqrt(units) * 2.0**-28)], UNIT)


def _lstm(op: Lstm16x8, step: _Step, h: Fixed, c: Fixed) -> Sequence[Value]:
    o, (to_h, to_c) = step.o, op.held
    active = [k for k in range(4) if o.weights[k]]
    from_cell = c.peak * max((np.abs(_real(p)).max() for p in present(o.peephole)), default=0)
    sums = dict(zip(active, step.sums(active, h, from_cell).split(len(active))))

    def gate(k: int, c: Fixed) -> Fixed:
        terms = [sums[k], *([c.times(_real(o.peephole[k]), UNIT)] if o.peephole[k] else [])]
        if o.norm[k]:
            scaled = _normalized(terms).times(_real(o.norm[k]), UNIT)
            saturation = KNOTS[-1] + scaled.peak
            terms = [scaled, Fixed.nearest(_real(o.bias[k]).clip(-saturation, saturation), UNIT)]
        return step.activated(f"{op.gates[k]}_gate", op.candidate if k == CELL else op.gate, *terms)

    opened = {k: gate(k, c) for k in active[:-1]}
    write = opened.get(INPUT) or opened[FORGET].complement()
    keep = opened.get(FORGET) or write.complement()
    c = Fixed.of(quantized([keep * c, write * opened[CELL]], to_c, _clip(op.cell_clip)))
    m = gate(OUTPUT, c) * activated(op.output, [c], name="cell_output")
    if not o.projection:
        return quantized([m], to_h), c.value
    products = [(added([m], 2 * UNIT, dtype=I16), Matrix.of(o.projection))]
    scale = to_h.quantization.scale
    projected = affine(products, _real(o.projection_bias), scale * UNIT, saturation=scale * 2**16)
    return quantized([projected], to_h, _clip(op.projection_clip)), c.value


def _gru(op: Gru16x8, step: _Step, h: Fixed) -> Sequence[Value]:
    update, reset = step.activated("gates", op.gate, step.sums([0, 1], h)).split(2)
    if op.reset_after:
        products = [(h.widened(), _matrix(step.o.recurrent, [2]))]
        memory = affine(products, _real(step.o.reset_bias))
        terms = [step.sums([2], None, memory.peak), reset * memory]
    else:
        terms = [step.sums([2], added([reset * h], h.widened().scale, dtype=I16))]
    candidate = step.activated("candidate", op.candidate, *terms)
    return [quantized([update * h, update.complement() * candidate], op.held[0])]


def _rnn(op: Rnn16x8, step: _Step, h: Fixed) -> Sequence[Value]:
    return [quantized([step.activated("hidden", op.candidate, step.sums([0], h))], op.held[0])]


_CELLS = OpTable[Callable[..., Sequence[Value]]]({Lstm16x8: _lstm, Gru16x8: _gru, Rnn16x8: _rnn})
