"""Integer cells that round only their state, as standalone C computes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import F32, Array, Environment, Node, TensorType
from lstmconv.ops.quantization import Quantize, real_values
from lstmconv.ops.recurrent.base import Operands, Recurrent
from lstmconv.ops.recurrent.lstm import Lstm
from lstmconv.ops.recurrent.simple import Gru, Rnn


@dataclass(frozen=True, kw_only=True)
class Cell16x8(Recurrent):
    """A cell with int8 matrices, a scale for each of their rows, and 16-bit activations inside.

    The input and the states are quantized. Its other parameters are real constants, which the
    writer rounds far more finely. So a file's results may be a step away from those of `run`.
    """

    held: tuple[Quantize, ...]
    """Each state is held in this form from step to step."""
    result: Quantize
    """The sequence of outputs has this form."""

    @property
    def rounds(self) -> bool:
        return True

    @property
    def label(self) -> str:
        return f"integer {super().label}"

    def infer(self, *inputs: TensorType | None) -> tuple[TensorType, ...]:
        y, *states = super().infer(*inputs)
        return TensorType(self.result.dtype, y.shape, self.result.quantization), *states

    def state_types(self, o: Operands[TensorType]) -> tuple[TensorType, TensorType]:
        types = [TensorType(each.dtype, (), each.quantization) for each in self.held]
        require(o.x.quantization, f"the input cannot be {o.x}")
        for given, wanted in zip((o.h, o.c), types):
            require(not given or given.with_shape(()) == wanted, f"a state cannot be {given}")
        return types[0], types[-1]

    def run(self, node: Node[Any], arrays: Sequence[Array | None], env: Environment) -> list[Array]:
        scales = (value.type.quantization if value else None for value in node.inputs)
        o = self.name([real_values(np.asarray(x), q) if q else x for x, q in zip(arrays, scales)])
        exact = self.stepper(o)

        def step(t: int, state: Sequence[Array]) -> Sequence[Array]:
            after = zip(self.held, exact(t, state))
            return [real_values(q.evaluate(x), q.quantization) for q, x in after]

        results = zip((self.result, *self.held), self.walk(o, step))
        return [np.asarray(q.evaluate(x.astype(F32)), q.dtype) for q, x in results]


@dataclass(frozen=True, kw_only=True)
class Lstm16x8(Cell16x8, Lstm):
    @property
    def cell_scale(self) -> float:
        return self.held[1].quantization.scale


@dataclass(frozen=True, kw_only=True)
class Gru16x8(Cell16x8, Gru):
    pass


@dataclass(frozen=True, kw_only=True)
class Rnn16x8(Cell16x8, Rnn):
    pass


CELLS_16X8: dict[type[Recurrent], type[Cell16x8]] = {Lstm: Lstm16x8, Gru: Gru16x8, Rnn: Rnn16x8}
