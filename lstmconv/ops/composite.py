"""Ops that are defined in terms of other ops."""

from dataclasses import dataclass
from typing import Any

from lstmconv.ir import Array, Environment, Graph, Op, TensorType, Value
from lstmconv.ir.interpret import interpret


@dataclass(frozen=True)
class Composite(Op):
    """`expand` defines the op. It is expanded only for a target that lacks its operator."""

    def expand(self, *args: Any, **kwargs: Any) -> Value:
        raise NotImplementedError

    def infer(self, *inputs: TensorType) -> TensorType:
        return self.expand(*map(Value, inputs)).type

    def evaluate(self, *arrays: Array) -> Array:
        inputs = tuple(Value(TensorType(array.dtype, array.shape)) for array in arrays)
        return interpret(Graph(inputs, (self.expand(*inputs),)), arrays, Environment())[0]
