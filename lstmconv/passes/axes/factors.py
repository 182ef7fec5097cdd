"""Tracks where the resized axes are in each tensor, also after reshapes merge them with others."""

import itertools
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.ir import Bindings, Dim, Shape, Value, constant, dims

Factors: TypeAlias = tuple[Dim, ...]
"""Lists the sizes whose product is one axis, outermost first."""
Layout: TypeAlias = tuple[Factors, ...]

_OTHER_INPUTS = "the same change for each input that has this axis"


class Layouts:
    def __init__(self, old_sizes: Bindings, diagnostics: Diagnostics) -> None:
        """`old_sizes` maps the symbol of each resized axis to the size that the file gives it."""
        self.old_sizes, self._diagnostics = old_sizes, diagnostics
        self._known: dict[Value, Layout] = {}

    def old(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self.old_sizes)

    def is_resized(self, *sizes: Dim) -> bool:
        return not self.old_sizes.keys().isdisjoint(dims.symbols_in(sizes))

    def of(self, x: Value) -> Layout:
        return self._known.get(x) or tuple(self._merged([dim]) for dim in x.shape)

    def given(self, x: Value, layout: Iterable[Iterable[Dim]]) -> Value:
        self._known[x] = tuple(map(self._merged, layout))
        return x

    def _merged(self, factors: Iterable[Dim]) -> Factors:
        groups = itertools.groupby((each for each in factors if each != 1), self.is_resized)
        runs = (run if is_resized else [dims.product(run)] for is_resized, run in groups)
        return tuple(itertools.chain.from_iterable(runs))

    def singleton_axes(self, x: Value) -> dict[Dim, int]:
        """Map the symbol of each resized axis of old size 1 to the axis of x that holds it."""
        return {
            factor: axis
            for axis, factors in enumerate(self.of(x))
            for factor in factors
            if dims.as_symbol(factor) and self.old(factor) == 1
        }

    def with_singleton_at(self, x: Value, singleton: Dim, axis: int) -> Value:
        """Make a singleton the outermost factor of `axis`. At the old sizes, no element moves."""
        old = [factor for factors in self.of(x) for factor in factors]
        layout = [[factor for factor in factors if factor != singleton] for factors in self.of(x)]
        place = sum(map(len, layout[:axis]))
        layout[axis].insert(0, singleton)
        x = ops.move_axis(ops.reshape(x, old), old.index(singleton), place)
        return self.given(ops.reshape(x, map(dims.product, layout)), layout)

    def reshaped(self, x: Value, shape: Shape) -> Value:
        """Reshape x to `shape`, which has the old sizes, and place each resized factor in it."""
        flat = [(factor, axis) for axis, factors in enumerate(self.of(x)) for factor in factors]
        strides = [dims.product(shape[axis:]) for axis in range(len(shape) + 1)]
        placed: list[list[tuple[Dim, Dim]]] = [[] for _ in shape]
        axis = 0
        for index, (factor, source) in enumerate(flat):
            if not self.is_resized(factor):
                continue
            stride = self.old(dims.product(each for each, _ in flat[index + 1 :]))
            top, is_singleton = stride * self.old(factor), self.old(factor) == 1
            fitting = [
                k
                for k in range(axis, len(shape))
                if dims.divide(strides[k], top) and dims.divide(top, strides[k + 1])
                if is_singleton or top != strides[k + 1]
            ]
            if not fitting and is_singleton and index:
                return self.reshaped(self.with_singleton_at(x, factor, 0), shape)
            if not fitting:
                raise UnsupportedError(f"the reshape to {list(shape)} leaves no axis to resize")
            empty = [k for k in fitting if shape[k] == 1 and not placed[k]] or fitting[:1]
            ones_before = len([*itertools.takewhile(lambda n: n == 1, x.shape[:source][::-1])])
            choices = [k for k in empty if k < len(shape) - 1] or empty  # features come last
            axis = choices[min(ones_before, len(choices) - 1)]
            if not dims.divide(stride, strides[axis + 1]):
                factor = self._outer_part(factor, _quotient(strides[axis + 1], stride))
                stride = strides[axis + 1]
            placed[axis].append((factor, stride))
        layout = [self._axis_factors(*each) for each in zip(placed, strides, strides[1:])]
        return self.given(ops.reshape(x, map(dims.product, layout)), layout)

    def _outer_part(self, factor: Dim, inner: Dim) -> Dim:
        if dims.divide(factor, inner) is None:
            old = self.old(factor)
            text = f"a reshape cuts an axis of {old} into pieces of {inner}, which keep their size"
            self._diagnostics.note("size-assumed", text)
        return factor // inner

    def _axis_factors(self, resized: list[tuple[Dim, Dim]], top: Dim, bottom: Dim) -> list[Dim]:
        """Return the factors of one axis, given the resized ones with their old strides."""
        factors = []
        for factor, stride in resized:
            factors += [_quotient(top, stride * self.old(factor)), factor]
            top = stride
        return [*factors, _quotient(top, bottom)]

    def grown(self, x: Value, axis: int, wanted: Factors, broadcasts: bool = False) -> Value:
        """Grow an axis of the old size to the `wanted` factors, unless the op `broadcasts` it."""
        layout, own = list(self.of(x)), self.of(x)[axis]
        missing = [each for each in wanted if self.is_resized(each) and each not in own]
        kept = self._merged(self.old(each) if each in missing else each for each in wanted)
        if kept != own:
            dims.unify(dims.product(own), dims.product(wanted), "two axes differ")
            raise UnsupportedError("two tensors have the resized axes in different orders")
        if not missing or (broadcasts and x.shape[axis] == 1):
            return x
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        x = ops.reshape(x, (*before, *(self.old(f) if f in missing else f for f in wanted), *after))
        for place, factor in enumerate(wanted, axis):
            x = self._extended(x, place, factor, broadcasts) if factor in missing else x
        if not broadcasts or len(wanted) > 1:
            x = ops.broadcast(x, (*before, *wanted, *after))
            layout[axis] = wanted
            x = self.given(ops.reshape(x, map(dims.product, layout)), layout)
        return x

    def _extended(self, x: Value, axis: int, size: Dim, broadcasts: bool) -> Value:
        """Extend a constant axis: keep one slice if all are equal, or continue a linear ramp."""
        data, old = ops.known_data(x), self.old(size)
        if ops.uniform_value(x) is not None or (old == 1 and (broadcasts or data is not None)):
            return ops.narrow(x, axis, 0, 1)
        if data is None:
            why = f"an axis of {old} is resized in one tensor here, and not in another"
            raise UnsupportedError(why, hint=_OTHER_INPUTS)
        first = data.take([0], axis)
        if (data == first).all():
            return ops.narrow(x, axis, 0, 1)
        differences = np.diff(np.nan_to_num(data).astype(np.float64), axis=axis)
        is_ramp = not np.ptp(differences) and not differences.flat[0] % 1
        if not is_ramp or data.dtype.kind == "b" or x.type.quantization:
            raise UnsupportedError(f"a constant has a value for each of the {old} positions")
        text = f"a constant that counts the {old} positions of a resized axis now counts them all"
        self._diagnostics.note("size-assumed", text)
        counts = ops.cast(ops.positions(dims.replace_at(x.shape, axis, size), axis), x.dtype)
        return ops.add(ops.mul(counts, differences.flat[0]), constant(first))

    def conformed(self, x: Value, like: Value) -> Value:
        """Give x the resized axes of `like`, which had the same shape."""
        for singleton, axis in self.singleton_axes(like).items():
            if self.singleton_axes(x).get(singleton, axis) != axis:
                x = self.with_singleton_at(x, singleton, axis)
        for axis, factors in enumerate(self.of(like)):
            x = self.grown(x, axis, factors)
        return x


def _quotient(size: Dim, part: Dim) -> Dim:
    if (quotient := dims.divide(size, part)) is None:
        raise UnsupportedError("a reshape mixes the resized axis with others")
    return quotient
