"""Free inputs for a graph: tiny, huge and zero values, its own thresholds, and other sizes."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lstmconv.ir import Array, Bindings, Dim, Graph, Symbol, Value, dims
from lstmconv.passes.bounds import Interval
from lstmconv.verification.inputs.domains import domain_of
from lstmconv.verification.inputs.sizing import number, work
from lstmconv.verification.inputs.thresholds import Thresholds

_SECONDS_A_CALL = 0.5
_SECONDS_A_SWEEP = 5
_LARGEST_NUMBER = 1e30
_LARGEST_INTEGER = 2**31 - 1
_LONG, _LONGEST = 64, 1 << 22
_MAX_STRIDE = 16
_NEIGHBOURS = (1, 0.999, 1.001, 0.95, 1.05, 1.5)
_MAX_THRESHOLDS, _MAX_SWITCHES = 32, 4


def _along_some_axes(x: Array, rng: np.random.Generator) -> list[int]:
    return [size if rng.random() < 0.5 else 1 for size in x.shape]


def _sustained(x: Array, rng: np.random.Generator) -> Array:
    """Repeat one row over time and then flip its sign, so that cells grow large and come back."""
    if not x.ndim:
        return x
    steps = np.moveaxis(
        rng.standard_normal(x.shape), axis := int(np.argmax(x.shape[:-1] or x.shape)), 0
    )
    steps[:] = steps[0]
    steps[len(steps) // 2 :] *= -1
    return np.moveaxis(steps, 0, axis) * 2 ** rng.uniform(0, 6)


def _scaled(scale: float) -> Callable[[Array, np.random.Generator], Array]:
    return lambda x, rng: scale * rng.standard_normal(x.shape)


_FLOATS: dict[str, Callable[[Array, np.random.Generator], Array]] = {
    "random": _scaled(1),
    "shuffled": lambda x, rng: rng.permuted(x.ravel()).reshape(x.shape),
    "large": lambda x, rng: 8 * x,
    "wide": lambda x, rng: x.mean() + 30 * (x - x.mean()),
    "small": lambda x, rng: x / 30,
    "quiet": lambda x, rng: x * 1e-3,
    "tiny": _scaled(1e-6),
    "huge": _scaled(100),
    "enormous": _scaled(1e4),
    "positive": lambda x, rng: np.abs(x) * 2 ** rng.uniform(-8, 8),
    "negative": lambda x, rng: -np.abs(x) * 2 ** rng.uniform(-8, 8),
    "zeros": lambda x, rng: np.zeros(x.shape),
    "some zeros": lambda x, rng: x * (rng.random(x.shape) < 0.7),
    "rows of zeros": lambda x, rng: x * (rng.random(_along_some_axes(x, rng)) < 0.6),
    "ties": lambda x, rng: np.round(4 * rng.standard_normal(x.shape)) / 2,
    "sustained": _sustained,
}


class Stimulus(NamedTuple):
    name: str
    arrays: list[Array]
    sizes: Bindings
    is_unusual: bool = False
    """An index lies outside its table, or a length outside its sequence, so a call may fail."""


@dataclass
class Stimuli:
    """Varies the inputs of a graph, each within its range."""

    graph: Graph
    inputs: Sequence[Value]
    ranges: Sequence[Interval]
    numbers: Thresholds
    """These are tried for an input, with their neighbours."""
    rng: np.random.Generator

    def __post_init__(self) -> None:
        self._domains = [domain_of(self.graph, value) for value in self.inputs]

    def values(self, start: Stimulus, kept: int | None = None) -> Iterator[Stimulus]:
        """Yield inputs of the same sizes as `start`. Input `kept` stays as it is."""
        yield start
        for k in (k for k in range(len(self.inputs)) if k != kept and self._thresholds(k)):
            for n in self._thresholds(k):
                yield from self._around(start, k, n)
            for _ in range(4 * (len(self._thresholds(k)) > 1)):
                drawn = self.rng.choice(self._thresholds(k), start.arrays[k].shape)
                yield self._with(start, "thresholds", k, drawn)
        for floats in dict.fromkeys(value.type.is_float for value in self.inputs):
            for kind in _FLOATS if floats or kept is None else ():
                yield self.varied(start, kind, floats, kept)
        for _ in range(8 * (len(self.inputs) > 1 and kept is None)):
            yield self.varied(start)

    def switched(self, start: Stimulus) -> Iterator[tuple[int, Stimulus]]:
        """Set each input that may choose between ways of computing, such as a sample rate."""
        for k, x in enumerate(start.arrays if len(start.arrays) > 1 else ()):
            is_switch = x.dtype.kind != "f" or x.size == 1
            numbers = [0, 1] if x.dtype.kind == "b" else self._thresholds(k)[:_MAX_SWITCHES]
            for n in numbers if is_switch else ():
                for each in dict.fromkeys([n, n + 1, n - 1] if x.size == 1 else [n]):
                    yield k, self._with(start, f"around {n:g}", k, np.full(x.shape, each))

    def _thresholds(self, k: int) -> list[float]:
        is_float, numbers = self.inputs[k].type.is_float, self.numbers.get(self.inputs[k], ())
        usable = (
            n for n in numbers if abs(n) < _LARGEST_NUMBER or (is_float and not math.isfinite(n))
        )
        return [*itertools.islice(usable, _MAX_THRESHOLDS)]

    def varied(
        self, start: Stimulus, kind: str = "", floats: bool = True, kept: int | None = None
    ) -> Stimulus:
        """Change the `floats`, or else the other inputs, in one way. By default, mix the ways."""
        arrays = list(start.arrays)
        for k, x in enumerate(arrays):
            if not x.size or k == kept or (kind and floats != (x.dtype.kind == "f")):
                continue
            change = _FLOATS[kind or str(self.rng.choice([*_FLOATS]))]
            y = change(np.nan_to_num(x.astype(float), posinf=0, neginf=0), self.rng)
            if x.dtype.kind == "b":
                y = self.rng.random(x.shape) < self.rng.choice([0, 0.2, 0.5, 0.8, 1])
            elif x.dtype.kind != "f":
                y = np.round(np.abs(y) if self.rng.random() < 0.7 else y)
            arrays[k] = self._valid(k, np.asarray(y), start.sizes)
        return start._replace(name=kind or "mixed", arrays=arrays)

    def resized(self, start: Stimulus, sizes: Bindings) -> Stimulus:
        """Draw inputs of other sizes from the numbers of `start`."""
        shapes = ([number(dim, sizes) for dim in value.shape] for value in self.inputs)
        drawn = (
            self.rng.choice(x.ravel() if x.size else [0], s) for x, s in zip(start.arrays, shapes)
        )
        changed = ", ".join(f"{s} is {n}" for s, n in sizes.items() if n != start.sizes.get(s))
        arrays = [self._valid(k, np.asarray(x), sizes) for k, x in enumerate(drawn)]
        return Stimulus(f"sizes where {changed}", arrays, sizes, start.is_unusual)

    def sizes(
        self, start: Stimulus, groups: Sequence[Sequence[Symbol]], numbers: set[int]
    ) -> Iterator[Stimulus]:
        """Yield inputs with each group of axes at every remainder, and around each number."""
        axes = [dim for value in self.inputs for dim in value.shape]
        for group in groups:
            usual = number(start.sizes[group[0]], {})
            step = _step(axes, group, start.sizes)
            stride = max((n for n in numbers if n <= _MAX_STRIDE), default=1)
            wanted = [
                *range(1, 4),
                *(usual + k * each for each in (1, step) for k in range(1, stride + 1)),
            ]
            wanted += [k * step for k in range(1, _MAX_STRIDE // 2)]
            for n, each in ((n, each) for n in sorted(numbers) if n > 3 for each in (1, step)):
                past = max(usual - usual % (n * each), 0)
                wanted += [past + (n + k) * each for k in (-1, 0, 1, 2, n // 2)]
            for size in (n for n in dict.fromkeys([*wanted, _LONG * step]) if n <= _LONGEST):
                sizes = {**start.sizes, **dict.fromkeys(group, size)}
                shapes = [number(dim, sizes) for dim in axes]
                if min(shapes, default=1) > 0 and work(self.graph, sizes) < _SECONDS_A_CALL:
                    yield (resized := self.resized(start, sizes))
                    for _ in range(4 if size == _LONG * step else size > _LONG * step):
                        yield self.varied(resized, "sustained")

    def _range(self, k: int, sizes: Bindings) -> tuple[float, float]:
        domain, (low, high) = self._domains[k], self.ranges[k]
        limits = [
            *(number(d, sizes) - 1 for d in domain.extents),
            *(number(d, sizes) for d in domain.steps),
        ]
        if not self.inputs[k].type.is_float:
            low, high = max(low, -_LARGEST_INTEGER), min(high, _LARGEST_INTEGER)
        return (max(low, bool(domain.steps)), min(high, *limits)) if limits else (low, high)

    def _valid(self, k: int, x: Array, sizes: Bindings) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(
                np.clip(x.astype(float), *self._range(k, sizes)), self.inputs[k].dtype
            )

    def _with(self, start: Stimulus, name: str, k: int, x: Array) -> Stimulus:
        """Replace one input. It may leave its usual range, in case the graph brings it back."""
        usual = self._valid(k, x, start.sizes)
        with np.errstate(all="ignore"):
            x = np.asarray(np.clip(x, *self.ranges[k]), usual.dtype)
        arrays = [*dims.replace_at(tuple(start.arrays), k, x)]
        return Stimulus(
            name,
            arrays,
            start.sizes,
            start.is_unusual or (x.dtype.kind != "f" and (x != usual).any()),
        )

    def _around(self, start: Stimulus, k: int, n: float) -> Iterator[Stimulus]:
        x = start.arrays[k]
        if x.dtype.kind == "f":
            near = [n * factor for factor in _NEIGHBOURS] if math.isfinite(n) and n else [n]
        else:
            near = [round(n) + offset for offset in (0, -1, 1)]
        for each in near:
            yield self._with(start, f"around {n:g}", k, np.full(x.shape, each))
        for shape in (x.shape, _along_some_axes(x, self.rng)) if x.size > 1 else ():
            mixed = np.where(self.rng.random(shape) < 0.4, self.rng.choice(near, shape), x)
            yield self._with(start, f"around {n:g}", k, mixed)

    def rows(self, start: Stimulus) -> Iterator[Stimulus]:
        """Look up every row of each table, from the last, as far as the time allows."""
        most = int(_SECONDS_A_SWEEP / (work(self.graph, start.sizes) + 1e-4))
        for k, x in enumerate(start.arrays):
            low, high = self._range(k, start.sizes)
            if x.size and (self._domains[k].extents or self._domains[k].steps):
                for last in range(int(high), int(low) - 1, -x.size)[:most]:
                    yield self._with(
                        start,
                        "every row",
                        k,
                        np.maximum(last - np.arange(x.size), low).reshape(x.shape),
                    )


def _step(axes: Sequence[Dim], group: Sequence[Symbol], sizes: Mapping[Symbol, Dim]) -> int:
    """Return by how much the axes of a model's input must grow, for these axes to grow by 1."""
    far = 1 << 20
    growth = (
        number(d, {**sizes, **dict.fromkeys(group, far)}) for d in axes if dims.depends_on(d, group)
    )
    return max(round(far / max(min(growth, default=far), 1 << 8)), 1)
