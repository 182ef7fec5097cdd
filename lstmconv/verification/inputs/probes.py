"""Seeded inputs that are valid for a model, and that bring out what recurrence can hide."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lstmconv.executor import filled, stored
from lstmconv.ir import Array, Bindings, Model, Shape, TensorType, dims
from lstmconv.verification.inputs.domains import Domain, domain_of
from lstmconv.verification.inputs.levels import input_levels
from lstmconv.verification.inputs.sizing import (
    Sizer,
    affordable_calls,
    check_cost,
    number,
    step_counts,
    work,
)

_SECONDS_A_LARGE_CALL = 0.3
_SECONDS_A_HUGE_CALL = 60
_MIN_STEPS = 16
"""A probe is never shortened below this, which is past a cell clip of 10."""
_HELD_STEPS = 24
_STREAM_STEPS = 96
_MAX_RETRIES = 3
_FREE_INTEGERS = 4


@dataclass(frozen=True)
class ProbeSpec:
    """This says how to make a probe. `steps` and `batch` are wishes for the dynamic axes."""

    name: str
    magnitude: float = 1
    steps: int = 7
    batch: int = 2
    calls: int = 2
    held: bool = False
    """One input is sustained, and then another. tanh hides a cell past its clip until it falls."""
    padded: bool = False
    """Rows end early, and lengths are ragged."""
    streams: bool = False
    """State starts from its initial value and is fed back, where otherwise it is random."""
    retries: int = 0
    sizes: Bindings | None = field(default=None, compare=False)
    """These sizes are used as they are, in place of `steps` and `batch`."""

    def milder(self) -> "ProbeSpec | None":
        """Return a milder spec, for when the reference fails or overflows on this."""
        if self.retries == _MAX_RETRIES or self.sizes:
            return None
        return replace(
            self,
            magnitude=self.magnitude / 4,
            steps=max(self.steps // 2, 1),
            calls=max(self.calls // 2, 1),
            padded=self.padded and not self.retries,
            retries=self.retries + 1,
        )


TYPICAL = ProbeSpec("typical", calls=3)
_SMALL = ProbeSpec("small and short", magnitude=0.1, steps=1, batch=1)
_MILD = ProbeSpec("mild", magnitude=0.5, steps=20, batch=1)
LARGE = ProbeSpec("large", magnitude=8, steps=12, batch=3)
PADDED = ProbeSpec("ragged", steps=9, batch=3, padded=True)
_LONG = ProbeSpec("long", steps=256, batch=1, calls=1)
HELD = ProbeSpec("sustained", steps=64, calls=4, held=True, streams=True)
_HELD_LARGE = replace(HELD, name="sustained and large", magnitude=4)
_STREAM = ProbeSpec("stream", steps=3, batch=1, streams=True)


@dataclass(frozen=True, eq=False)
class Probe:
    """Calls to make in order. Each has an array for every input of the reference."""

    name: str
    calls: list[list[Array]]
    streams: bool
    steps: int
    """This counts the steps of all the calls together."""
    spec: ProbeSpec | None = None
    samples: int = 0
    """It holds so many of the user's samples."""
    labels: Array | None = None
    """These are the right answers for the last of those."""


class InputGenerator:
    """Makes the probes for one model."""

    def __init__(
        self,
        model: Model,
        *,
        seed: int = 0,
        pinned: Bindings | None = None,
        state_inputs: Mapping[int, Array] | None = None,
        spans: Mapping[int, tuple[float, float]] | None = None,
    ) -> None:
        """`state_inputs` gives their initial values; `spans` bounds the values of inputs."""
        self.model, self.seed, self._state_inputs = model, seed, state_inputs or {}
        self.sizer = Sizer(model, pinned or {})
        self._stateful = bool(model.states or state_inputs)
        self._walks = step_counts(model.graph)
        self.domains = [domain_of(model.graph, value) for value in model.input_values]
        for index, span in (spans or {}).items():
            self.domains[index].span = self.domains[index].span or span
        levels = input_levels(model.graph, self.sizer.choose(1, 1))
        for index, (value, domain) in enumerate(zip(model.input_values, self.domains)):
            domain.level = None if index in self._state_inputs else levels.get(value)

    def specs(self, quantized: bool) -> list[ProbeSpec]:
        """Quantized arithmetic is made for ordinary inputs, and is judged on many of them."""
        stream = [_STREAM] if self._stateful else []
        seconds = work(self.model.graph, self.sizer.choose(TYPICAL.steps, 1))
        if seconds > _SECONDS_A_HUGE_CALL:
            return [TYPICAL]
        if seconds > _SECONDS_A_LARGE_CALL:
            return [TYPICAL, replace(PADDED, calls=1), *([] if quantized else [_HELD_LARGE])]
        if quantized:
            usual = (replace(spec, calls=12, streams=True) for spec in (TYPICAL, _MILD, PADDED))
            return [*usual, *([replace(_LONG, streams=True)] if self.sizer.timed else [])]
        return [
            TYPICAL,
            _SMALL,
            LARGE,
            PADDED,
            _LONG,
            HELD,
            _HELD_LARGE,
            *stream,
            *self._edges(),
        ]

    def _edges(self) -> Iterator[ProbeSpec]:
        usual = self.sizer.choose(TYPICAL.steps, TYPICAL.batch)
        for sizes in self.sizer.edges(usual):
            listed = ", ".join(f"{axis} is {n}" for axis, n in sizes.items() if n != usual[axis])
            yield ProbeSpec(f"sizes where {listed}", calls=1, sizes=sizes)

    def make(self, spec: ProbeSpec) -> Probe:
        sizes, count = self._extent(spec)
        check_cost(self.model.graph, sizes)
        rng = np.random.default_rng([self.seed, zlib.crc32(spec.name.encode()), spec.retries])
        calls = [self._call(spec, sizes, rng)]
        hold = -(-_HELD_STEPS // self.sizer.steps(sizes)) if spec.held and self._stateful else 1
        while len(calls) < count:
            again = len(calls) % hold
            calls.append(calls[-1] if again else self._call(spec, sizes, rng, calls[0]))
        name = spec.name + (", made milder" if spec.retries else "")
        return Probe(name, calls, spec.streams, count * self.sizer.steps(sizes), spec)

    def _extent(self, spec: ProbeSpec) -> tuple[Bindings, int]:
        """Choose the sizes and the number of calls, scaled down for a costly model."""
        if spec.sizes:
            return spec.sizes, spec.calls
        steps, batch = spec.steps, spec.batch
        sizes = self.sizer.choose(steps, batch, spec.padded)
        while not (most := affordable_calls(self.model.graph, sizes)) and (
            steps > _MIN_STEPS or batch > 2
        ):
            steps, batch = (steps // 2, batch) if steps > _MIN_STEPS else (steps, 2)
            sizes = self.sizer.choose(steps, batch, spec.padded)
        wanted, least = spec.calls, 1 if spec.held else min(spec.calls, 2)
        if spec.streams and self._stateful:
            each = self.sizer.steps(sizes) << spec.retries
            wanted = max(wanted, _STREAM_STEPS // each)
            least = max(least, _MIN_STEPS // each)
        return sizes, max(least, min(wanted, most))

    def _call(
        self,
        spec: ProbeSpec,
        sizes: Bindings,
        rng: np.random.Generator,
        first: list[Array] | None = None,
    ) -> list[Array]:
        arrays = []
        for index, (value, domain) in enumerate(zip(self.model.input_values, self.domains)):
            shape = tuple(number(dim, sizes) for dim in value.shape)
            if first and domain.is_weight:
                arrays.append(first[index])
            elif index in self._state_inputs and spec.streams:
                arrays.append(filled(self._state_inputs[index], shape, value.type))
            else:
                values = _draw(value.type, shape, domain, sizes, spec, rng)
                if not domain.is_weight and index not in self._state_inputs:
                    _shape_in_time(values, self.model.axes(index).time, domain, spec, rng)
                arrays.append(stored(values, value.type))
        return arrays

    def output_time_axis(self, shape: Shape) -> int | None:
        """Return the axis of an output that is as long as the layers' walk over time."""
        axes = sorted(range(len(shape)), key=lambda axis: axis != 1) if len(shape) > 1 else []
        timed = [a for a in axes if set(dims.symbols_in([shape[a]])) & set(self.sizer.timed)]
        walked = [a for a in axes if shape[a] != 1 and shape[a] in self._walks]
        return next(iter(timed + walked), None)


def _draw(
    type_: TensorType,
    shape: tuple[int, ...],
    domain: Domain,
    sizes: Bindings,
    spec: ProbeSpec,
    rng: np.random.Generator,
) -> Array:
    if domain.steps:
        steps = max(1, min(number(dim, sizes) for dim in domain.steps) >> spec.retries)
        lengths = np.asarray(rng.integers(steps if spec.held else 1, steps + 1, shape))
        lengths.flat[:1] = lengths.flat[:1] if spec.padded else steps
        return lengths
    if domain.extents or not (type_.is_float or type_.quantization or domain.level):
        free = {"b": 2, "u": 256}.get(type_.dtype.kind, _FREE_INTEGERS)
        extent = min((number(dim, sizes) for dim in domain.extents), default=free)
        low = int(spec.retries == 1 and extent > 1)  # 0 may be a divisor or an empty length
        return np.asarray(rng.integers(low, max(extent >> 3 * (spec.retries // 2), low + 1), shape))
    values = np.asarray(rng.standard_normal(shape))
    if domain.is_weight:
        return np.asarray(values / math.sqrt(max((*shape[-1:], 4))))
    values *= spec.magnitude
    if domain.level and not spec.retries:
        values = domain.level.centre + values * domain.level.spread
        return np.asarray(np.clip(values, *bounds_of(type_, domain)))
    if domain.span:
        low_end, high_end = domain.span
        one_sided = min(-low_end, high_end) < (high_end - low_end) / 8
        middle = sum(domain.span) / 2 * rng.random() if one_sided else 0
        values = np.clip(middle + values * (high_end - low_end) / 8, low_end, high_end)
    return np.asarray(abs(values) if spec.retries > 1 else values)  # for logarithms and roots


def bounds_of(type_: TensorType, domain: Domain) -> tuple[float, float]:
    """Return the range of real numbers that an input can hold."""
    if type_.dtype.kind == "b":
        return 0, 1
    limits: Any = (np.finfo if type_.is_float else np.iinfo)(type_.dtype)
    return domain.span or (float(limits.min), float(limits.max))


def _shape_in_time(
    values: Array, axis: int | None, domain: Domain, spec: ProbeSpec, rng: np.random.Generator
) -> None:
    if axis is None or values.ndim < 2 or values.shape[axis] == 1 or not values.size:
        return
    by_time = np.moveaxis(values, axis, 0)
    if spec.held:
        share = rng.uniform(0.5, 0.8) if len(by_time) >= _MIN_STEPS else 1
        turn = round(len(by_time) * share)
        signed = by_time.dtype.kind == "f" and not (domain.span or domain.level or spec.retries)
        by_time[:turn] = by_time[0]
        by_time[turn:] = -by_time[0] if signed else by_time[-1]
    if spec.padded:
        steps, rows = by_time.shape[:2]
        masked = np.arange(steps)[:, None] >= rng.integers(1, max(steps, 2), rows)
        masked |= rng.random(masked.shape) < 1 / 8  # a mask may have holes, and may come first
        valid_index = not domain.extents or domain.padding >= 0
        by_time[masked] = domain.padding if valid_index else 0
