"""Changing a probe a little at a time, towards a goal."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lstmconv.ir import Array
from lstmconv.verification.inputs.levels import STANDARD
from lstmconv.verification.inputs.probes import InputGenerator, Probe, bounds_of, real, stored
from lstmconv.verification.inputs.sizing import number

Goal = Callable[[Probe], float]
"""How far a probe is from what is wanted: 0 or less once it is there."""

_PATIENCE = 120
"""After this many changes that gain nothing, the search starts anew."""


class Search:
    """A hill climb that keeps every input valid, and within `reach` spreads of its centre."""

    def __init__(self, generator: InputGenerator, reach: float) -> None:
        self._generator, self._reach = generator, reach
        self._rng = np.random.default_rng(generator.seed)

    def climb(self, start: Probe, goal: Goal, tries: int) -> Probe:
        """The best probe that was seen."""
        best = current = start
        least = distance = goal(start)
        idle = 0
        for _ in range(tries):
            if least <= 0:
                break
            if idle == _PATIENCE:
                current, distance, idle = self.varied(start, 2), math.inf, 0
            candidate = self.varied(current)
            reached = goal(candidate)
            idle = 0 if reached < distance - 1e-3 else idle + 1
            if reached <= distance:
                current, distance = candidate, reached
            if reached < least:
                best, least = candidate, reached
        return best

    def varied(self, probe: Probe, amount: float | None = None) -> Probe:
        """With noise of this many spreads; by default, with a change of any kind and size."""
        rng = self._rng
        factor, size = 1.0, amount or 2 ** rng.uniform(-4, 1)
        if amount is None and rng.random() < 0.25:
            factor, size = 2 ** (rng.standard_normal() * size), 0
        return self.changed(probe, factor, size)

    def changed(self, probe: Probe, factor: float, noise: float = 0) -> Probe:
        """Every number is `factor` times as far from its centre, and then gets noise."""
        calls = [
            [self._changed(index, array, factor, noise) for index, array in enumerate(call)]
            for call in probe.calls
        ]
        return replace(probe, calls=calls, spec=None)

    def _changed(self, index: int, array: Array, factor: float, noise: float) -> Array:
        rng, domain = self._rng, self._generator.domains[index]
        type_ = self._generator.model.input_values[index].type
        if domain.steps or domain.is_weight or not array.size:
            return array
        if domain.extents:
            extent = min(number(dim, {}) for dim in domain.extents)
            tokens = rng.integers(0, max(extent, 1), array.shape)
            return stored(np.where(rng.random(array.shape) < noise / 4, tokens, array), type_)
        if not (type_.is_float or type_.quantization or domain.level):
            return array
        centre, spread = domain.level or STANDARD
        values = (real(array, type_) - centre) / spread * factor
        # Noise that is the same along some axes holds a feature for all steps, or shifts them all.
        shape = [size if rng.random() < 0.6 else 1 for size in array.shape]
        size = noise * max(1.0, float(np.abs(values).mean()))
        values = np.clip(values + size * rng.standard_normal(shape), -self._reach, self._reach)
        return stored(np.clip(centre + values * spread, *bounds_of(type_, domain)), type_)
