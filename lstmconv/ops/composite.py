"""Ops whose meaning is given in other ops."""

from dataclasses import dataclass
from typing import Any

from lstmconv.ir import Array, Environment, Graph, Op, TensorType, Value
from lstmconv.ir.interpret import interpret


@dataclass(frozen=True)
class Composite(Op):
    """It stays whole for the passes, and for a target that has its operator."""

    def expand(self, *args: Any, **kwargs: Any) -> Value:
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.expand(*map(Value, inputs)).type

    def evaluate(self, *arrays: Array) -> Array:
        inputs = tuple(Value(TensorType(array.dtype, array.shape)) for array in arrays)
        return interpret(Graph(inputs, (self.expand(*inputs),)), arrays, Environment())[0]
