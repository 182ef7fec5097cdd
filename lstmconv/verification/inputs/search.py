"""Search for a probe that meets a goal, by small random changes."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lstmconv.executor import real, stored
from lstmconv.ir import Array
from lstmconv.verification.inputs.levels import STANDARD
from lstmconv.verification.inputs.probes import InputGenerator, Probe, bounds_of
from lstmconv.verification.inputs.sizing import number

Goal = Callable[[Probe], float]
"""Returns how far a probe is from the goal. At 0 or less, the goal is met."""

_PATIENCE = 120
"""After this many changes that gain nothing, the search starts anew."""


class Search:
    """A hill climb that keeps each input valid, and within `max_spreads` of its centre."""

    def __init__(self, generator: InputGenerator, max_spreads: float) -> None:
        self._generator, self._limit = generator, max_spreads
        self._rng = np.random.default_rng(generator.seed)

    def climb(self, start: Probe, goal: Goal, tries: int) -> Probe:
        """Return the best probe found in `tries` changes."""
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
        """Add noise of `amount` spreads, or by default make a change of random kind and size."""
        rng = self._rng
        factor, size = 1.0, amount or 2 ** rng.uniform(-4, 1)
        if amount is None and rng.random() < 0.25:
            factor, size = 2 ** (rng.standard_normal() * size), 0
        return self.changed(probe, factor, size)

    def changed(self, probe: Probe, factor: float, noise: float = 0) -> Probe:
        """Scale each number's distance from its centre by `factor`, and then add noise."""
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
        values = np.clip(values + size * rng.standard_normal(shape), -self._limit, self._limit)
        return stored(np.clip(centre + values * spread, *bounds_of(type_, domain)), type_)
