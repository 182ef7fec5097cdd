"""Ordinary ops on quantized tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import F32, F64, I64, Array, AxisMap, Environment, Node, Op, OpTable, TensorType
from lstmconv.ops.elementwise import Binary, Clip, Unary
from lstmconv.ops.linear import Dense, Weighted
from lstmconv.ops.quantization import Quantize, real_values
from lstmconv.ops.quantized.activations import by_table
from lstmconv.ops.quantized.fixed_point import Multiplier, centered

UNBOUNDED = Clip()
_Rounding = Callable[[Multiplier, Array], Any]
_Kernel = Callable[[Any, Sequence[Any], Sequence[Any], float], Any]
"""Maps the op, its inputs less their zero points, and the scales to the scaled result."""


@dataclass(frozen=True)
class Quantized(Op):
    """Computes `result(activation(inner(...)))` on real values, as one integer operator.

    With no `inner` and no activation, it only changes the quantization. The ops in `_KERNELS` round
    as LiteRT's kernels do; the others round once, and may be a step away from a runtime's result.
    """

    inner: Op | None
    result: Quantize
    activation: Clip = UNBOUNDED

    @property
    def rounds(self) -> bool:
        return True

    @property
    def label(self) -> str:
        return f"integer {self.inner.label}" if self.inner else "requantize"

    def infer(self, *inputs: TensorType | None) -> TensorType:
        for type_ in filter(None, inputs):
            require(type_.quantization, f"{self.label} does not take {type_}, which has no scale")
        first = inputs[0] and inputs[0].quantization
        require(first and first.axis is None, f"{self.label} takes an input with one scale")
        require(self.result.quantization.scale > 0, "the output's scale is 0")
        reals = [type_ and TensorType(F32, type_.shape) for type_ in inputs]
        return self.result.infer(self.inner.infer(*reals) if self.inner else reals[0])  # type: ignore[arg-type]

    def axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        return (self.inner or self.result).axes_mapping(node)

    def run(self, node: Node[Any], arrays: Any, env: Environment) -> list[Array]:
        inner = self.bound(env.sizes).inner or UNBOUNDED
        types = [value.type if value else None for value in node.inputs]
        tables = _TABLES[env.rounding]
        width = node.input.dtype.itemsize
        found = ((table.find(self.inner or self.result) or {}).get(width) for table in tables)
        kernel = next(filter(None, found), None)
        if kernel:
            steps = [t and centered(a, t) for a, t in zip(arrays, types)]
            stored = kernel(inner, steps, [t and _scales(t) for t in types], self._scale)
            stored = stored + self.result.quantization.zero_point
        else:
            reals = (t and real_values(a, t.quantization) for a, t in zip(arrays, types))
            stored = self.result.evaluate(np.asarray(inner.evaluate(*reals), F32))
        low, high = self.result.evaluate(np.array([self.activation.low, self.activation.high], F32))
        return [np.asarray(np.clip(stored, low, high), self.result.dtype)]

    @property
    def _scale(self) -> float:
        return self.result.quantization.scale


def _scales(type_: TensorType) -> Array:
    assert type_.quantization
    return np.array(type_.quantization.scales, F64).squeeze()


def _product(biased: _Rounding, unbiased: _Rounding | None = None) -> _Kernel:
    """LiteRT picks its routine, and so its rounding, by the types and by the bias."""

    def kernel(op: Op, steps: Sequence[Any], scales: Sequence[Any], scale: float) -> Any:
        rounding = unbiased if unbiased and steps[2] is None else biased
        return rounding(Multiplier.of(scales[0] * scales[1] / scale), op.evaluate(*steps))

    return kernel


def _requantize(op: Op, steps: Sequence[Any], scales: Sequence[Any], scale: float) -> Any:
    return Multiplier.of(scales[0] / scale)(steps[0])


def _multiply(op: Op, steps: Sequence[Any], scales: Sequence[Any], scale: float) -> Any:
    a, b, result = map(F32.type, (*scales, scale))
    return Multiplier.of(a * b / result)(op.evaluate(*steps))


def _sum(headroom: int) -> _Kernel:
    """The kernel shifts both sides left, brings them to a common scale, and combines them."""

    def kernel(op: Op, steps: Sequence[Any], scales: Sequence[Any], scale: float) -> Any:
        common = 2 * max(scales)
        terms = (Multiplier.of(s / common)(x * 2**headroom) for x, s in zip(steps, scales))
        return Multiplier.of(common / (2**headroom * scale))(op.evaluate(*terms))

    return kernel


def _table_activation(op: Any, steps: Sequence[Any], scales: Sequence[Any], scale: float) -> Any:
    return np.round(by_table(op.kind, float(scales[0]))(steps[0].astype(I64)) * (2**-15 / scale))


_ROUNDED_ONCE = _product(Multiplier.nearest)
# Each op has a kernel for each element size in bytes. `Quantize` stands for requantizing.
_KERNELS = OpTable[dict[int, _Kernel]].of(
    ([Dense], {1: _ROUNDED_ONCE, 2: _product(Multiplier.nearest, Multiplier.upwards)}),
    ([Weighted], {1: _ROUNDED_ONCE, 2: _product(Multiplier.wide)}),
    ([Quantize], {2: _requantize}),
    (Binary.variants("add sub"), {1: _sum(20), 2: _sum(15)}),
    (Binary.variants("mul"), {1: _multiply, 2: _multiply}),
    (Unary.variants("sigmoid tanh"), {2: _table_activation}),
)
_MICRO_KERNELS = OpTable[dict[int, _Kernel]].of(
    ([Weighted], {1: _product(Multiplier.__call__), 2: _product(Multiplier.wide)}),
    ([Quantize], {1: _requantize}),
)
_TABLES = {"litert": [_KERNELS], "micro": [_MICRO_KERNELS, _KERNELS], "nearest": []}


def unwrapped(op: Op) -> Op:
    """Return the inner op of a `Quantized`, and any other op as it is."""
    return op.inner if isinstance(op, Quantized) and op.inner else op
