"""The cells with one state: the GRU and the plain RNN."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lstmconv.ir import Array
from lstmconv.ops.activation import SIGMOID, TANH, Activation
from lstmconv.ops.recurrent.base import Operands, Recurrent, Step, present


@dataclass(frozen=True, kw_only=True)
class Gru(Recurrent):
    """z = gate(x W_z' + h R_z' + b_z), and the reset gate r likewise. Then:

    n = candidate(x W_n' + b_n + r * (h R_n' + reset_bias))     with `reset_after`
    n = candidate(x W_n' + b_n + (r * h) R_n')                  without
    h = (1 - z) * n + z * h
    """

    gate: Activation = SIGMOID
    candidate: Activation = TANH
    reset_after: bool = True

    gates = ("update", "reset", "candidate")
    optional = ("reset_bias",)

    @property
    def label(self) -> str:
        return "GRU"

    @property
    def activations(self) -> tuple[Activation, ...]:
        return self.gate, self.candidate

    def rounded(self, x: Array) -> Array:
        """Return x as it enters a product."""
        return x

    def stepper(self, o: Operands[Array]) -> Step:
        terms = self.input_terms(o) + (np.concatenate(present(o.bias)) if o.has("bias") else 0)
        units = terms.shape[-1] // 3
        gate_terms, candidate_terms = terms[..., : 2 * units], terms[..., 2 * units :]
        *gate_weights, candidate_weights = present(o.recurrent)
        packed = np.concatenate(gate_weights).T
        reset_bias = 0 if o.reset_bias is None else o.reset_bias

        def step(t: int, state: Sequence[Array]) -> Sequence[Array]:
            (h,) = state
            seen = self.rounded(h)
            gates = self.gate.evaluate(self.clipped(gate_terms[t] + seen @ packed))
            z, r = gates[:, :units], gates[:, units:]
            if self.reset_after:
                fed = r * (seen @ candidate_weights.T + reset_bias)
            else:
                fed = self.rounded(r * h) @ candidate_weights.T
            n = self.candidate.evaluate(self.clipped(candidate_terms[t] + fed))
            return ((1 - z) * n + z * h,)

        return step


@dataclass(frozen=True, kw_only=True)
class Rnn(Recurrent):
    """h = candidate(x W' + aux A' + h R' + b)"""

    candidate: Activation = TANH

    gates = ("only",)
    optional = ("aux", "aux_weights")

    @property
    def label(self) -> str:
        return "RNN"

    @property
    def activations(self) -> tuple[Activation, ...]:
        return (self.candidate,)

    def stepper(self, o: Operands[Array]) -> Step:
        terms = self.input_terms(o) + (0 if o.bias[0] is None else o.bias[0])
        recurrent = present(o.recurrent)[0].T

        def step(t: int, state: Sequence[Array]) -> Sequence[Array]:
            return (self.candidate.evaluate(self.clipped(terms[t] + state[0] @ recurrent)),)

        return step
