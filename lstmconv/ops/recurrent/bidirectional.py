"""Two directions as one operator. Pairs are formed only when a model is legalized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from lstmconv.ir import Array, Op, TensorType
from lstmconv.ops.layout import Concat
from lstmconv.ops.recurrent.base import Operands, Recurrent

T = TypeVar("T")


@dataclass(frozen=True)
class Bidirectional(Op):
    """Takes the inputs of `forward`, then those of `backward`.

    It returns both sequences, joined on the last axis if `merged`; then the forward states; then
    the backward states. The halves read the same x, except with parallel linking.
    """

    forward: Recurrent
    backward: Recurrent
    merged: bool = False

    folds = False
    needs_elements = True

    @property
    def label(self) -> str:
        return f"bidirectional {self.forward.label}"

    @property
    def rounds(self) -> bool:
        return self.forward.rounds

    def halves(self, items: Sequence[T | None]) -> tuple[Operands[T], Operands[T]]:
        middle = len(items) // 2
        return self.forward.name(items[:middle]), self.backward.name(items[middle:])

    def infer(self, *inputs: TensorType | None) -> tuple[TensorType, ...]:
        first, second = self.halves(inputs)
        ahead, behind = self.forward.infer(*first.flat()), self.backward.infer(*second.flat())
        sequences = [Concat(2).infer(ahead[0], behind[0])] if self.merged else [ahead[0], behind[0]]
        return *sequences, *ahead[1:], *behind[1:]

    def evaluate(self, *arrays: Array | None) -> tuple[Array, ...]:
        first, second = self.halves(arrays)
        ahead, behind = self.forward.evaluate(*first.flat()), self.backward.evaluate(*second.flat())
        sequences = [ahead[0], behind[0]]
        sequences = [np.concatenate(sequences, 2)] if self.merged else sequences
        return *sequences, *ahead[1:], *behind[1:]
