"""The LSTM in integers, bit for bit as its three kernels compute it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from lstmconv.errors import UnsupportedError, require
from lstmconv.ir.graph import Environment, Node
from lstmconv.ir.types import F32, I8, I16, I32, I64, U8, Array, DType, Quantization, TensorType
from lstmconv.ops.activation import SIGMOID, TANH
from lstmconv.ops.quantized.activations import ONE, by_series, by_table
from lstmconv.ops.quantized.fixed_point import (
    Multiplier,
    centered,
    divide,
    inverse_sqrt,
    saturate,
    shift_away,
    shift_up,
)
from lstmconv.ops.recurrent.base import Operands, Step, present
from lstmconv.ops.recurrent.lstm import CELL, FORGET, INPUT, OUTPUT, Lstm

GATE_SCALE = 2.0**-12
"""The arguments of the gates' activations have this scale, so they saturate at 8."""
NORM_BIAS_SCALE = 2.0**-10
"""A bias that follows layer norm has this scale, relative to the norm's scale."""
CELL_SCALES = tuple(2.0**power for power in range(-15, -8))


@dataclass(frozen=True, kw_only=True)
class IntegerLstm(Lstm):
    """An LSTM whose operands are all quantized, each with one scale. The cell state is int16.

    The type of x and h picks the kernel. int8 is LiteRT's and Android's, and the only one with
    optional operands. int16 is TFLite Micro's 16x8. uint8 is the "basic" kernel.
    """

    hidden: Quantization
    """This is the quantization of h, and so of the output."""
    cell_scale: float
    gate_scales: tuple[float, ...] = (GATE_SCALE,) * 4
    """With layer norm, each gate's z has its own scale."""
    product: Quantization | None = None
    """This is the quantization of m, if it differs from that of h."""

    @property
    def rounds(self) -> bool:
        return True

    @property
    def label(self) -> str:
        return "integer LSTM"

    @property
    def cell_bits(self) -> int:
        """Return the number of fractional bits in the cell state."""
        return -round(math.log2(self.cell_scale))

    def state_types(self, o: Operands[TensorType]) -> tuple[TensorType, TensorType]:
        require(o.x.dtype in _KERNELS and o.x.quantization, f"the input cannot be {o.x}")
        h = TensorType(o.x.dtype, (), self.hidden)
        c = TensorType(I16, (), Quantization.of(self.cell_scale))
        for given, wanted in ((o.h, h), (o.c, c)):
            require(not given or given.with_shape(()) == wanted, f"a state cannot be {given}")
        require(min(self.hidden.scale, self.cell_scale, *self.gate_scales) > 0, "a scale is 0")
        exact = math.isclose(self.cell_scale, 2.0**-self.cell_bits, rel_tol=1e-3)
        require(exact, "the cell's scale is not a power of two")
        require(not self.product or self.product.scale > 0, "a scale is 0")
        self._check_operands(o)
        return h, c

    def _check_operands(self, o: Operands[TensorType]) -> None:
        matrix = U8 if o.x.dtype == U8 else I8
        dtypes = {"weights": [matrix], "recurrent": [matrix], "bias": [I32, I64]}
        if o.x.dtype == I8:
            dtypes |= {"peephole": [I16], "norm": [I16], "projection": [I8]}
            dtypes |= {"projection_bias": [I32]}
        for name in (field.name for field in fields(o)[1:] if field.name not in self.states):
            group = getattr(o, name)
            for type_ in present(group if type(group) is tuple else (group,)):
                if type_.dtype not in dtypes.get(name, []):
                    raise UnsupportedError(f"no {o.x.dtype} LSTM kernel takes {name} of {type_}")
                q = type_.quantization
                require("bias" in name or (q and q.scale), f"the {name} operand has no scale")
        coupled = len(present(o.weights)) < 4 and (o.x.dtype != I8 or not o.weights[FORGET])
        other = self.activations != (SIGMOID, TANH, TANH) or self.gate_clip
        if coupled or other or present(o.recurrent)[0].rank != 2:
            raise UnsupportedError(f"the {o.x.dtype} LSTM kernel computes only the plain gates")
        if o.x.dtype == U8:
            halves = {self.hidden, o.x.quantization}
            fits = all(q and q.zero_point == 128 for q in halves) and self.cell_bits == 11
            require(fits, "the uint8 LSTM needs zero points of 128, and a cell scale of 2^-11")
        if o.x.dtype != I16 and 2.0**-self.cell_bits not in CELL_SCALES:
            raise UnsupportedError("the cell's scale must be from 2^-15 to 2^-9")

    def run(self, node: Node[Any], arrays: Sequence[Array | None], env: Environment) -> list[Array]:
        types = self.name(node.inputs).map(lambda value: value.type)
        stored = self.name(arrays)
        o = self.name([a if t is None else centered(a, t) for a, t in zip(arrays, types.flat())])  # type: ignore[arg-type]
        kind = (
            _Micro if env.rounding == "micro" and stored.x.dtype == I8 else _KERNELS[stored.x.dtype]
        )
        kernel = kind(self, o, types.map(_scale), stored.x.dtype)
        y, h, c = self.walk(o, kernel.stepper())
        y, h = ((each + self.hidden.zero_point).astype(stored.x.dtype) for each in (y, h))
        return [y, h, c.astype(I16)]


def _scale(type_: TensorType) -> Any:
    return F32.type(type_.quantization.scales[0] if type_.quantization else 0)


@dataclass(frozen=True)
class _Kernel:
    """A kernel holds its operands and states with their zero points subtracted."""

    op: IntegerLstm
    o: Operands[Any]
    scales: Operands[Any]
    dtype: DType

    def stepper(self) -> Step:
        raise NotImplementedError

    def _each_row(self, factors: Sequence[Any]) -> Multiplier:
        """Repeat each gate's factor for each of that gate's rows in the joined matrices."""
        return Multiplier.of(np.repeat(factors, len(self.o.weights[CELL])))  # type: ignore[arg-type]

    def _input_sums(self) -> Array:
        terms = self.op.input_terms(self.o)
        biased = self.o.has("bias") and not self.o.has("norm")
        return terms + np.concatenate(present(self.o.bias)) if biased else terms

    def _bounded_cell(self, c: Array) -> Any:
        limit = int(min((self.op.cell_clip or 0) / self.op.cell_scale, ONE))
        return np.minimum(np.maximum(c, -limit), limit) if limit else saturate(c, I16)


class _Int8(_Kernel):
    """Factors are computed in float32, as the kernel does."""

    def stepper(self) -> Step:
        op, o, scales = self.op, self.o, self.scales
        active = [k for k in range(4) if o.weights[k] is not None]
        z_scales = [F32.type(op.gate_scales[k] if o.has("norm") else GATE_SCALE) for k in range(4)]
        h_scale = F32.type(op.hidden.scale)
        from_x = self._each_row([scales.weights[k] * scales.x / z_scales[k] for k in active])
        from_h = self._each_row([scales.recurrent[k] * h_scale / z_scales[k] for k in active])
        terms = saturate(from_x(self._input_sums()), I16)
        recurrent = np.concatenate(present(o.recurrent)).T
        gates = {k: self._gate(k, z_scales[k]) for k in active}
        cell_tanh, to_h = by_series("tanh", op.cell_bits), self._hidden_function()

        def step(t: int, state: Sequence[Array]) -> Sequence[Array]:
            h, c = state[0], state[1].astype(I64)
            sums = saturate(terms[t] + from_h(h @ recurrent), I16)
            z = dict(zip(active, sums.reshape(len(h), len(active), -1).swapaxes(0, 1)))
            forget_gate = gates[FORGET](z[FORGET], c)
            input_gate = gates[INPUT](z[INPUT], c) if INPUT in z else ONE - forget_gate
            added = shift_away(input_gate * gates[CELL](z[CELL], c), 30 - op.cell_bits)
            c = self._bounded_cell(shift_away(forget_gate * c, 15) + added)
            return to_h(gates[OUTPUT](z[OUTPUT], c) * cell_tanh(c)), c

        return step

    def _gate(self, k: int, z_scale: Any) -> Callable[[Array, Array], Any]:
        peephole, activation = self.o.peephole[k], by_series("tanh" if k == CELL else "sigmoid")
        from_c = Multiplier.of((self.scales.peephole[k] or 0) * 2.0**-self.op.cell_bits / z_scale)

        def gate(z: Array, c: Array) -> Any:
            z = z if peephole is None else saturate(z + from_c(peephole * c), I16)
            return activation(self._normalized(k, z) if self.o.has("norm") else z)

        return gate

    def _normalized(self, k: int, z: Array) -> Any:
        """Apply layer norm. The mean and the normalized values have ten more bits than z."""
        units, scale, bias = z.shape[1], self.scales.norm[k], self.o.bias[k]
        mean = divide(z.sum(1, keepdims=True) << 10, units)
        variance = divide((z * z).sum(1, keepdims=True) * (2**20 // units) - mean * mean, 2**20)
        variance = np.where(variance < 1, max(1, int(10000 * scale)), variance)  # type: ignore[operator]
        scaled = inverse_sqrt(variance)((z << 10) - mean) * self.o.norm[k]
        total = (scaled if bias is None else scaled + bias).astype(I64)
        return saturate(Multiplier.of(scale / GATE_SCALE)(shift_away(total, 10)), I16)  # type: ignore[operator]

    def _hidden_function(self) -> Callable[[Array], Any]:
        """Return the function that computes h from m, which is in Q0.30."""
        op, o = self.op, self.o
        product, zero = op.product or op.hidden, op.hidden.zero_point
        to_product = Multiplier.of(F32.type(2.0**-30 / product.scale))
        if o.projection is None:
            return lambda m: saturate(to_product(m) + product.zero_point, I8) - zero
        h_scale = F32.type(op.hidden.scale)
        to_hidden = Multiplier.of(self.scales.projection * F32.type(product.scale) / h_scale)
        limit = int(min((op.projection_clip or 0) / h_scale, 127))
        bias = 0 if o.projection_bias is None else o.projection_bias

        def to_h(m: Array) -> Any:
            # The kernel stores m with its zero point negated, and clips h around the stored 0.
            stored_m = saturate(to_product(m) - product.zero_point, I8) + product.zero_point
            h = to_hidden(stored_m @ o.projection.T + bias) + zero  # type: ignore[union-attr]
            return (np.clip(h, -limit, limit) if limit else saturate(h, I8)) - zero

        return to_h


class _Micro(_Kernel):
    def stepper(self) -> Step:
        op, scales, dtype = self.op, self.scales, self.dtype
        from_x, from_h = (
            self._each_row([float(w) * float(source) / GATE_SCALE for w in present(gates)])
            for source, gates in ((scales.x, scales.weights), (op.hidden.scale, scales.recurrent))
        )
        zero = op.hidden.zero_point
        rescale = Multiplier.wide if dtype == I16 else Multiplier.__call__
        terms = saturate(rescale(from_x, self._input_sums()), I16)
        recurrent = np.concatenate(present(self.o.recurrent)).T
        sigmoid, tanh = by_table("sigmoid"), by_table("tanh")
        cell_tanh = by_table("tanh", 2.0**-op.cell_bits)
        scale_old, scale_new = Multiplier.of(2.0**-15), Multiplier.of(2.0**-30 / op.cell_scale)
        to_h = Multiplier.of(2.0**-30 / op.hidden.scale)

        def step(t: int, state: Sequence[Array]) -> Sequence[Array]:
            z = saturate(terms[t] + saturate(rescale(from_h, state[0] @ recurrent), I16), I16)
            input_gate, forget_gate, candidate, output_gate = np.split(z, 4, axis=1)
            addition = saturate(scale_new(sigmoid(input_gate) * tanh(candidate)), I16)
            c = self._bounded_cell(scale_old(sigmoid(forget_gate) * state[1]) + addition)
            return saturate(to_h(sigmoid(output_gate) * cell_tanh(c)) + zero, dtype) - zero, c

        return step


class _Basic(_Kernel):
    """One accumulator takes both products, so all the matrices share their quantization."""

    def stepper(self) -> Step:
        to_gate = Multiplier.of(self.scales.weights[CELL] * self.scales.x / GATE_SCALE)
        terms, recurrent = self._input_sums(), np.concatenate(present(self.o.recurrent)).T
        sigmoid, tanh = by_series("sigmoid"), by_series("tanh")

        def step(t: int, state: Sequence[Array]) -> Sequence[Array]:
            z = saturate(to_gate.upwards(terms[t] + state[0] @ recurrent), I16)
            input_gate, forget_gate, candidate, output_gate = np.split(z, 4, axis=1)
            addition = shift_away(shift_up(sigmoid(input_gate) * tanh(candidate), 15), 4)
            c = saturate(shift_up(sigmoid(forget_gate) * state[1].astype(I64), 15) + addition, I16)
            m = shift_up(sigmoid(output_gate) * tanh(saturate(c << 1, I16)), 15)
            return saturate(shift_away(m, 8), I8), c

        return step


_KERNELS: dict[Any, type[_Kernel]] = {I8: _Int8, I16: _Micro, U8: _Basic}
