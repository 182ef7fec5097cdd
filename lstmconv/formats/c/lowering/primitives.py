"""The ops that only this format has.

Each computes in NumPy what its C does, bit for bit in integers. They read a quantized tensor as
the integers that it stores.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import F32, F64, I32, I64, Array, DType, Op, Quantization, Shape, TensorType, dims
from lstmconv.ops import Elementwise, Window
from lstmconv.ops.quantized.fixed_point import shift_up

KNOTS = np.arange(-256, 257) / 16
"""`Interpolate`'s table holds a function at these arguments."""
_MAX_COLUMNS = 504
"""So many products of int16 and int8 fit int32, whatever their values."""
_EXP2_SERIES = (-1022902, 9905155, -59392554, 257897349, -744258022, 1 << 30)


def _shape(*inputs: TensorType) -> Shape:
    return dims.broadcast(*(each.shape for each in inputs))


@dataclass(frozen=True)
class Rescale(Elementwise):
    """Adds each input times its multiplier to the offset, and divides by 2**shift.

    The result is rounded, with halves going up, and then brought within `limits`.
    """

    multipliers: tuple[int, ...]
    offset: int
    shift: int
    reach: int
    """No part of the sum is larger than this."""
    limits: tuple[int, int] | None
    dtype: DType
    quantization: Quantization | None = None

    @property
    def label(self) -> str:
        return "scaled"

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, _shape(*inputs), self.quantization)

    def evaluate(self, *inputs: Array) -> Any:
        total = sum(x.astype(I64) * multiplier for x, multiplier in zip(inputs, self.multipliers))
        result = shift_up(total + self.offset, self.shift)
        return np.clip(result, *self.limits) if self.limits else result


@dataclass(frozen=True)
class Product(Elementwise):
    """Multiplies two integers, whose product is known to fit the type."""

    dtype: DType

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        return TensorType(self.dtype, _shape(a, b))

    def evaluate(self, a: Array, b: Array) -> Any:
        return a.astype(I64) * b


@dataclass(frozen=True)
class Interpolate(Elementwise):
    """Computes a gate's function less a half. All its numbers have 16 fractional bits."""

    table: tuple[int, ...]
    kind: str
    """The table is named after this function."""
    name: str = field(compare=False)
    """The result is named this."""

    @property
    def label(self) -> str:
        return self.name

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(I32, x.shape)

    def evaluate(self, x: Array) -> Any:
        index, rest = np.divmod(np.clip(x, -(2**20), 2**20 - 1) + 2**20, 4096)
        below, above = np.take(self.table, [index, index + 1])
        return below + (((above - below) * rest + 2048) >> 12)


@dataclass(frozen=True)
class Lookup(Elementwise):
    """Takes the entry that each byte of the input numbers."""

    table: tuple[int, ...]
    dtype: DType
    quantization: Quantization

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape, self.quantization)

    def evaluate(self, x: Array) -> Any:
        return np.take(self.table, x.astype(np.uint8))


def _exp2_of_negative(x: int) -> int:
    total = 0
    for coefficient in _EXP2_SERIES:
        total = coefficient + (total * (x & 65535) >> 16)
    return total >> (x >> 16)


def _log2_of(x: int) -> int:
    result = x.bit_length() - 1
    x = x << 30 >> result
    for _ in range(16):
        x = x * x >> 30
        result, x = 2 * result + (x >> 31), x >> (x >> 31)
    return result


_FUNCTIONS = {"exp2_of_negative": _exp2_of_negative, "log2_of": _log2_of, "root_of": math.isqrt}


@dataclass(frozen=True)
class Function(Elementwise):
    """Calls the function of this name in `kernels/fixed_point.c`."""

    name: str

    @property
    def label(self) -> str:
        return self.name.partition("_")[0]

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(I32, x.shape)

    def evaluate(self, x: Array) -> Any:
        return np.frompyfunc(_FUNCTIONS[self.name], 1, 1)(x.astype(object))


@dataclass(frozen=True)
class Checked(Op):
    """Gives x as it is. The call fails if an element is negative, or above `largest`."""

    largest: int

    def infer(self, x: TensorType) -> TensorType:
        return x

    def evaluate(self, x: Array) -> Array:
        require(np.all((x >= 0) & (x <= self.largest)), f"a length is outside 0 to {self.largest}")
        return x


@dataclass(frozen=True)
class Windows(Window):
    """Gives what each output position reads, as [batch, *space, *kernel, channels]."""

    moves_only = True

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape((x.shape[0], *self._space(x.shape), *self.kernel, x.shape[-1]))

    def evaluate(self, x: Array) -> Array:
        taps = np.stack([tap for _, tap in self._taps(x, 0)], -2)
        return taps.reshape(*taps.shape[:-2], *self.kernel, -1)


@dataclass(frozen=True)
class MatrixProduct(Op):
    """Computes start + (x times weights[rows, columns] transposed) * scales[rows].

    The weights and the optional scales are constants. With an int16 x, the sums are int32 and the
    scales have 32 fractional bits.
    """

    column_axes: int = 1
    """So many last axes of x make up the columns."""
    finish: Rescale | None = None

    folds = False

    @property
    def label(self) -> str:
        return "sums"

    def infer(
        self, x: TensorType, start: TensorType, weights: TensorType, *scales: Any
    ) -> TensorType:
        sums = TensorType(start.dtype, (*x.shape[: -self.column_axes], weights.shape[0]))
        return self.finish.infer(sums) if self.finish else sums

    @staticmethod
    def column_groups(columns: int, dtype: DType) -> list[slice]:
        """Each of these groups is summed and scaled on its own."""
        width = columns if dtype == F32 else _MAX_COLUMNS
        return [slice(k, min(k + width, columns)) for k in range(0, columns, width)]

    def evaluate(self, x: Array, start: Array, weights: Array, scales: Any = 1) -> Any:
        x = x.reshape(*x.shape[: -self.column_axes], -1)
        if x.dtype == F32:
            return start + x @ weights.T * scales
        for group in self.column_groups(x.shape[-1], x.dtype):
            sums = (x[..., group].astype(F64) @ weights[:, group].T).astype(I64)
            start = start + ((sums * scales + (1 << 31)) >> 32)
        return self.finish.evaluate(start) if self.finish else start
