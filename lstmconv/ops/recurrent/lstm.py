"""The LSTM: the union of what ONNX, TFLite and NNAPI support."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import Array, TensorType
from lstmconv.ops.activation import SIGMOID, TANH, Activation
from lstmconv.ops.recurrent.base import Operands, Recurrent, Step, present
from lstmconv.ops.recurrent.plain import plain_lstm
from lstmconv.ops.reduction import LayerNorm

INPUT, FORGET, CELL, OUTPUT = range(4)
GATE_NORM = LayerNorm(epsilon=1e-8)
Probe = Callable[[str, Array], None]


@dataclass(frozen=True, kw_only=True)
class Lstm(Recurrent):
    """For each gate k of input, forget, cell and output:

        z_k = x W_k' + aux A_k' + h R_k' + p_k * s     s is the old c; for the output, the new
        a_k = clip(norm(z_k) * n_k + b_k, gate_clip)   without layer norm, z_k + b_k

        c = clip(gate(a_f) * c + gate(a_i) * candidate(a_c), cell_clip)
        m = gate(a_o) * output(c)
        h = clip(m P' + b_P, projection_clip)          without a projection, m

    With the input gate's operands absent (CIFG), that gate is 1 - forget. With the forget gate's
    absent (ONNX's `input_forget`), that gate is 1 - input.
    """

    gate: Activation = SIGMOID
    candidate: Activation = TANH
    output: Activation = TANH
    cell_clip: float | None = None
    projection_clip: float | None = None

    gates = ("input", "forget", "cell", "output")
    states = ("h", "c")
    optional = ("peephole", "norm", "aux", "aux_weights", "projection", "projection_bias")

    @property
    def label(self) -> str:
        return "LSTM"

    @property
    def activations(self) -> tuple[Activation, ...]:
        return self.gate, self.candidate, self.output

    def _active_gates(self, o: Operands[TensorType]) -> list[bool]:
        coupled = o.weights[INPUT] is None
        return [not coupled, coupled or o.weights[FORGET] is not None, True, True]

    def _check_presence(self, o: Operands[TensorType]) -> None:
        super()._check_presence(o)
        for clip in (self.cell_clip, self.projection_clip, self.gate_clip):
            require(clip is None or clip > 0, f"a clip must be positive, not {clip}")

    def evaluate(self, *arrays: Array | None) -> tuple[Array, ...]:
        o = self.name(arrays)
        if not o.x.size or not self._is_plain(o):
            return super().evaluate(*arrays)
        order = -1 if self.reverse else 1
        y, h, c = plain_lstm(self.by_time(o.x)[::order], o, self.cell_clip)
        return self.by_time(y[::order]), h, c

    def _is_plain(self, o: Operands[Array]) -> bool:
        usual = self.activations == (SIGMOID, TANH, TANH) and self.gate_clip is None
        full = len(present(o.weights)) == 4 and present(o.recurrent)[0].ndim == 2
        extras = any(map(o.has, ("peephole", "norm", "aux", "projection", "lengths")))
        return type(self) is Lstm and usual and full and not extras

    def stepper(self, o: Operands[Array], probe: Probe | None = None) -> Step:
        """`probe` is called on every step with each gate's name and z.

        It is then called with "c", with "m", and with "kept" for the result of the forget gate.
        """
        terms = self.input_terms(o)
        active = [k for k in range(4) if o.weights[k] is not None]
        recurrent = np.concatenate(present(o.recurrent))
        watch = probe or (lambda name, values: None)

        def activate(k: int, z: Array, c: Array) -> Array:
            peephole, norm, bias = o.peephole[k], o.norm[k], o.bias[k]
            z = z if peephole is None else z + peephole * c
            watch(self.gates[k], z)
            z = z if norm is None else GATE_NORM.evaluate(z, norm, None)
            z = self.clipped(z if bias is None else z + bias)
            return (self.candidate if k == CELL else self.gate).evaluate(z)

        def step(t: int, state: Sequence[Array]) -> Sequence[Array]:
            h, c = state
            fed = h @ recurrent.T if recurrent.ndim == 2 else np.tile(h, len(active)) * recurrent
            z = dict(zip(active, (terms[t] + fed).reshape(len(h), len(active), -1).swapaxes(0, 1)))
            activated = {k: activate(k, z[k], c) for k in active[:-1]}
            input_gate = activated[INPUT] if INPUT in activated else 1 - activated[FORGET]
            forget_gate = activated[FORGET] if FORGET in activated else 1 - input_gate
            c = _clip(forget_gate * c + input_gate * activated[CELL], self.cell_clip)
            m = activate(OUTPUT, z[OUTPUT], c) * self.output.evaluate(c)
            watch("c", c)
            watch("m", m)
            watch("kept", forget_gate)
            return self._project(o, m), c

        return step

    def _project(self, o: Operands[Array], m: Array) -> Array:
        if o.projection is None:
            return m
        h = m @ o.projection.T
        h = h if o.projection_bias is None else h + o.projection_bias
        return _clip(h, self.projection_clip)


def _clip(x: Any, bound: float | None) -> Array:
    return x if bound is None else np.minimum(np.maximum(x, -bound), bound)  # type: ignore[no-any-return]
