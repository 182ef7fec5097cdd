"""Hybrid kernels: floats in and out, 8-bit weights, and inputs that are rounded as they arrive.

The weights are ordinary values here, each a `Dequantize` of what is stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import F32, Array, Op, Shape, TensorType
from lstmconv.ops.quantization import round_away
from lstmconv.ops.recurrent.base import Operands, Recurrent, Step, present
from lstmconv.ops.recurrent.lstm import Lstm
from lstmconv.ops.recurrent.simple import Gru, Rnn

Rounding = Literal["symmetric", "asymmetric", "whole"]
"""TFLite fits a scale to each row, without or with a zero point; ONNX fits one to the tensor."""


@dataclass(frozen=True)
class Rounded(Op):
    """Rounds x to 8 bits and back. A row spans all the axes after the first `outer`."""

    rounding: Rounding
    outer: int

    @property
    def rounds(self) -> bool:
        return True

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == F32, f"cannot round {x}")
        return x

    def core_axes(self, shape: Shape) -> list[int]:
        """A scale may span more axes, but it only affects the rounding, so those can be resized."""
        return [len(shape) - 1]

    def evaluate(self, x: Array) -> Array:
        axes = tuple(range(0 if self.rounding == "whole" else self.outer, x.ndim))
        low, high = x.min(axes, keepdims=True, initial=0), x.max(axes, keepdims=True, initial=0)
        nearest = np.round if self.rounding == "whole" else round_away
        if self.rounding == "symmetric":
            scale = _nonzero(np.maximum(-low, high) / 127)
            return np.asarray(nearest(x / scale) * scale)
        scale = _nonzero((high - low) / 255)
        lowest = nearest(low / scale)
        return np.asarray(np.clip(nearest(x / scale), lowest, lowest + 255) * scale)


def _nonzero(scale: Array) -> Array:
    return np.where(scale > 0, scale, 1)


@dataclass(frozen=True, kw_only=True)
class HybridCell(Recurrent):
    """A cell that rounds whatever it multiplies by a matrix."""

    rounding: Rounding

    @property
    def rounds(self) -> bool:
        return True

    def rounded(self, x: Array) -> Array:
        return Rounded(self.rounding, x.ndim - 1).evaluate(x)

    def input_terms(self, o: Operands[Array]) -> Array:
        aux = None if o.aux is None else self.rounded(o.aux)
        return super().input_terms(replace(o, x=self.rounded(o.x), aux=aux))

    def stepper(self, o: Operands[Array], *probe: Any) -> Step:
        step = super().stepper(o, *probe)

        def rounding_step(t: int, state: Sequence[Array]) -> Sequence[Array]:
            return step(t, [self.rounded(state[0]), *state[1:]])

        return rounding_step if present(o.recurrent)[0].ndim == 2 else step


@dataclass(frozen=True, kw_only=True)
class HybridLstm(HybridCell, Lstm):
    def _project(self, o: Operands[Array], m: Array) -> Array:
        return m if o.projection is None else super()._project(o, self.rounded(m))


@dataclass(frozen=True, kw_only=True)
class HybridRnn(HybridCell, Rnn):
    pass


@dataclass(frozen=True, kw_only=True)
class HybridGru(HybridCell, Gru):
    def stepper(self, o: Operands[Array], *probe: Any) -> Step:
        """The part of the state that it keeps enters no product, and so is not rounded."""
        return Gru.stepper(self, o)


HYBRIDS: dict[type[Recurrent], type[HybridCell]] = {
    Lstm: HybridLstm,
    Gru: HybridGru,
    Rnn: HybridRnn,
}
