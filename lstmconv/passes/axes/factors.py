"""Tracks where the resized axes are in each tensor, also after reshapes merge them with others."""

import itertools
from collections.abc import Iterable
from typing import TypeAlias

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import Dim, Shape, Value, dims
from lstmconv.passes.axes.readings import Chooser, Reading

Factors: TypeAlias = tuple[Dim, ...]
"""Lists the sizes whose product is one axis, outermost first."""
Layout: TypeAlias = tuple[Factors, ...]

_OTHER_INPUTS = "the same change for each input that has this axis"


class Layouts:
    def __init__(self, chooser: Chooser, trusts: bool) -> None:
        """With `trusts`, two formulas that meet are taken to be equal, as at the old sizes."""
        self.old_sizes, self._chooser, self._trusts = chooser.old, chooser, trusts
        self._known: dict[Value, Layout] = {}

    def old(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self.old_sizes)

    def is_resized(self, *sizes: Dim) -> bool:
        return any(dims.depends_on(size, self.old_sizes) for size in sizes)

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

    def reshaped(self, x: Value, shape: Shape, place: str) -> Value:
        """Reshape x to `shape`, which has the old sizes, and place each resized factor in it."""
        flat = [(factor, axis) for axis, factors in enumerate(self.of(x)) for factor in factors]
        strides = tuple(dims.product(shape[axis:]) for axis in range(len(shape) + 1))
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
                return self.reshaped(self.with_singleton_at(x, factor, 0), shape, place)
            if not fitting:
                raise UnsupportedError(f"the reshape to {list(shape)} leaves no axis to resize")
            empty = [k for k in fitting if shape[k] == 1 and not placed[k]] or fitting[:1]
            ones_before = len([*itertools.takewhile(lambda n: n == 1, x.shape[:source][::-1])])
            choices = [k for k in empty if k < len(shape) - 1] or empty  # features come last
            axis = choices[min(ones_before, len(choices) - 1)]
            if not dims.divide(stride, strides[axis + 1]):
                axis, factor, stride = self._cut(factor, stride, strides, axis, place)
            placed[axis].append((factor, stride))
        layout = [self._axis_factors(*each) for each in zip(placed, strides, strides[1:])]
        return self.given(ops.reshape(x, map(dims.product, layout)), layout)

    def _cut(
        self, factor: Dim, stride: Dim, strides: Shape, axis: int, place: str
    ) -> tuple[int, Dim, Dim]:
        """Return the axis, size and stride of the part that grows, where a factor is cut up."""
        old, piece = self.old(factor), _quotient(strides[axis + 1], stride)
        last = max(k for k, each in enumerate(strides) if dims.at_least(each, stride + 1))
        count = dims.divide(stride * old, strides[last])
        readings = [Reading("fixed", (factor // piece,), "the pieces keep their size")]
        if count and dims.divide(factor, piece) is None and dims.divide(stride, strides[last + 1]):
            readings += [Reading("scales", (old // piece,), "their number stays, and they grow")]
        subject = f"a reshape cuts an axis of {old} into {old // piece} pieces of {piece}"
        if self._chooser.choose(place, subject, readings).assumption == "fixed" or not count:
            return axis, factor // piece, strides[axis + 1]
        return last, factor // count, stride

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
            ours, theirs = dims.product(own), dims.product(wanted)
            dims.unify(ours, theirs, "two axes differ")
            if len(symbols := dims.symbols_in(own)) != 1 or symbols != dims.symbols_in(wanted):
                raise UnsupportedError("two tensors have the resized axes in different orders")
            if ours != theirs and not self._trusts:
                raise UnsupportedError("two axes that meet here would differ in size")
            return x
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
        """Keep one slice of an axis whose slices are all equal."""
        data, old = ops.known_data(x), self.old(size)
        if ops.uniform_value(x) is not None or (old == 1 and (broadcasts or data is not None)):
            return ops.narrow(x, axis, 0, 1)
        if data is None:
            why = f"an axis of {old} is resized in one tensor here, and not in another"
            raise UnsupportedError(why, hint=_OTHER_INPUTS)
        if not (data == data.take([0], axis)).all():
            raise UnsupportedError(f"a constant has a value for each of the {old} positions")
        return ops.narrow(x, axis, 0, 1)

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
