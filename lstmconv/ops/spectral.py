"""Framing and Fourier transforms. A last axis of 1 holds real numbers, and of 2 complex ones."""

import math
from dataclasses import dataclass

import numpy as np

from lstmconv.errors import UnsupportedError, require
from lstmconv.ir import I32, Array, Dim, Value, constant, dims
from lstmconv.ops.composite import Composite
from lstmconv.ops.elementwise import add, mul
from lstmconv.ops.indexing import Gather, Iota
from lstmconv.ops.layout import move_axis, pad_axis, reshape, transpose, unsqueeze
from lstmconv.ops.linear import dense
from lstmconv.ops.reduction import reduce
from lstmconv.ops.slicing import narrow, reverse, window_of

_LONGEST_DIRECT = 64
"""A longer transform is split, as its matrix would outweigh a small model."""
_LONGEST_PRIME = 4096


@dataclass(frozen=True)
class Frames(Composite):
    """Cuts [..., samples] into [..., frames, length]. An incomplete last frame is dropped."""

    length: int
    step: int

    core_rank = 1

    def expand(self, x: Value) -> Value:
        require(min(self.length, self.step) > 0, "frames need a positive length and step")
        *outer, samples = x.shape
        require(not dims.at_least(self.length - 1, samples), f"{x.type} is shorter than a frame")
        count, run = (samples - self.length) // self.step + 1, math.gcd(self.length, self.step)
        used = narrow(x, -1, 0, (count - 1) * self.step + self.length)
        firsts = unsqueeze(mul(Iota(count)(), self.step // run), 1)
        places = add(firsts, constant(np.arange(self.length // run), I32))
        runs = Gather(1)(reshape(used, (dims.product(outer), -1, run)), places)
        return reshape(runs, (*outer, count, self.length))


@dataclass(frozen=True)
class OverlapAdd(Composite):
    """Puts the frames of [..., frames, length] `step` apart, and sums them to [..., samples]."""

    step: int

    core_rank = 2

    def expand(self, x: Value) -> Value:
        require(self.step > 0, "frames need a positive step")
        *outer, count, length = x.shape
        rows, parts = dims.product(outer), (length + self.step - 1) // self.step
        hops = reshape(window_of(x, -1, 0, parts * self.step), (rows, count, parts, self.step))
        # Reading back with rows that are one hop shorter shifts each part one hop past the last.
        flat = reshape(pad_axis(transpose(hops, (0, 2, 1, 3)), 2, 0, parts), (rows, -1))
        span = (count + parts - 1) * self.step
        total = reduce("sum", reshape(narrow(flat, 1, 0, parts * span), (rows, parts, span)), [1])
        samples = (count - 1) * self.step + length
        return reshape(narrow(total, 1, 0, samples), (*outer, samples))


@dataclass(frozen=True)
class Dft(Composite):
    """Transforms [..., n, 1 or 2] to [..., bins, 2]. It keeps the first bins, unscaled."""

    bins: int
    inverse: bool = False

    core_rank = 2

    def expand(self, x: Value) -> Value:
        fits = x.type.is_float and x.rank > 1 and x.shape[-1] in (1, 2) and x.shape[-2] != 0
        require(fits, f"{x.type} is not a signal")
        rows = reshape(x, (dims.product(x.shape[:-2]), *x.shape[-2:]))
        return reshape(self._transform(rows, self.bins), (*x.shape[:-2], self.bins, 2))

    def _transform(self, x: Value, bins: int) -> Value:
        """Split the transform by Cooley-Tukey until the parts are short enough for a matrix."""
        rows, (n, parts) = x.shape[0], dims.static(x.shape[1:])
        a = max(factor for factor in range(1, math.isqrt(n) + 1) if n % factor == 0)
        if n <= _LONGEST_DIRECT or a == 1:
            if n > _LONGEST_PRIME:
                raise UnsupportedError(f"a transform of prime length {n} is too long")
            roots = self._roots(bins, n, n)
            matrix = np.stack([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, :parts]
            weights = constant(matrix.transpose(2, 0, 3, 1).reshape(2 * bins, -1), x.dtype)
            return reshape(dense(reshape(x, (rows, n * parts)), weights), (rows, bins, 2))

        def across(y: Value, groups: int, length: int, kept: int) -> Value:
            turned = transpose(reshape(y, (rows, length, groups, y.shape[-1])), (0, 2, 1, 3))
            result = self._transform(reshape(turned, (rows * groups, length, y.shape[-1])), kept)
            return reshape(result, (rows, groups, kept, 2))

        y, twiddles = across(x, n // a, a, a), self._roots(n // a, a, n)[..., None]
        cosines = constant(twiddles.real * [1, 1], x.dtype)
        sines = constant(twiddles.imag * [-1, 1], x.dtype)
        y = across(add(mul(y, cosines), mul(reverse(y, -1), sines)), a, n // a, -(-bins // a))
        return narrow(reshape(transpose(y, (0, 2, 1, 3)), (rows, -1, 2)), 1, 0, bins)

    def _roots(self, rows: int, columns: int, n: int) -> Array:
        turns = np.outer(range(rows), range(columns)) % n / n
        # Rounding makes the zeros exact, so that the bins that must be real are.
        return np.asarray(np.exp((2j if self.inverse else -2j) * np.pi * turns).round(15))


def dft(x: Value, axis: int, length: Dim, onesided: bool = False, inverse: bool = False) -> Value:
    """Transform along an axis, which is first cut or padded to `length`."""
    if not isinstance(length, int):
        raise UnsupportedError(f"a Fourier transform needs a fixed length, not {length}")
    require(length > 0, "a Fourier transform needs a positive length")
    op = Dft(length // 2 + 1 if onesided else length, inverse)
    y = op(move_axis(window_of(x, axis, 0, length), axis, -2))
    return move_axis(mul(y, 1 / length) if inverse else y, -2, axis)
