"""Searches for model inputs that meet a goal: first among the stimuli, then by a hill climb."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from lstmconv.executor import bind_sizes
from lstmconv.ir import Array
from lstmconv.passes.axes.sizes import SizeSearch
from lstmconv.passes.bounds import Interval
from lstmconv.verification.inputs.levels import STANDARD
from lstmconv.verification.inputs.probes import InputGenerator, Probe, bounds_of
from lstmconv.verification.inputs.sizing import cost, number
from lstmconv.verification.inputs.stimuli import Stimuli, Stimulus
from lstmconv.verification.inputs.thresholds import Thresholds, size_thresholds, thresholds

Goal = Callable[[Probe], float]
"""Returns how far a probe is from the goal. At 0 or less, the goal is met."""

_PATIENCE = 120
"""After this many changes that gain nothing, the climb starts anew."""
_SECONDS_A_TRY = 5e-4


class Search:
    def __init__(self, generator: InputGenerator, wanted: Thresholds, max_spreads: float) -> None:
        """Inputs aim at the `wanted` numbers, and stay within `max_spreads` of their centres."""
        self._model, self._rng = generator.model, np.random.default_rng(generator.seed)
        self._levels = [domain.level or STANDARD for domain in generator.domains]
        self._domains, self._max_spreads = generator.domains, max_spreads
        graph, inputs = self._model.graph, self._model.input_values
        ranges = [Interval(*bounds_of(v.type, d)) for v, d in zip(inputs, generator.domains)]
        self._stimuli = Stimuli(graph, inputs, ranges, thresholds(graph, wanted), self._rng)

    def best(self, starts: list[Probe], goal: Goal, seconds: float) -> Probe:
        """Return the best probe that is found in an estimated number of `seconds`."""
        best, least, spent = starts[0], math.inf, 0.0

        def attempt(probe: Probe) -> float:
            nonlocal best, least, spent
            spent += len(probe.calls) * cost(self._model, probe.calls[0]) + _SECONDS_A_TRY
            distance = goal(probe)
            best, least = (probe, distance) if distance < least else (best, least)
            return distance

        if any(attempt(probe) <= 0 for probe in starts):
            return best
        # A second round goes on from the best of the first, which may have opened a branch.
        for share in (1 / 3, 2 / 3):
            for probe in self._variants(best):
                if least <= 0 or spent > share * seconds:
                    break
                attempt(probe)
        current, distance, idle = best, least, 0
        while least > 0 and spent < seconds:
            if idle == _PATIENCE:
                current, distance, idle = self.near(starts[0], 2), math.inf, 0
            reached = attempt(candidate := self.near(current))
            idle = 0 if reached < distance - 1e-3 else idle + 1
            current, distance = (candidate, reached) if reached <= distance else (current, distance)
        return best

    def _variants(self, probe: Probe) -> Iterator[Probe]:
        start = Stimulus(probe.name, probe.calls[0], bind_sizes(self._model, probe.calls[0]))
        sizes = SizeSearch(self._model)
        resized = self._stimuli.sizes(start, sizes.groups(), size_thresholds(self._model.graph))
        valid = (each for each in resized if sizes.fits(each.sizes))
        for each in itertools.chain(self._stimuli.values(start), valid, self._stimuli.rows(start)):
            calls = [[*map(self._limited, itertools.count(), each.arrays)]] * len(probe.calls)
            yield replace(probe, name=each.name, calls=calls, spec=None)

    def near(self, probe: Probe, amount: float | None = None) -> Probe:
        """Add noise of `amount` spreads, or by default make a change of random kind and size."""
        factor, noise = 1.0, amount or 2 ** self._rng.uniform(-4, 1)
        if amount is None and self._rng.random() < 0.25:
            factor, noise = 2 ** (self._rng.standard_normal() * noise), 0
        calls = [[self._moved(k, x, factor, noise) for k, x in enumerate(c)] for c in probe.calls]
        return replace(probe, calls=calls, spec=None)

    def _moved(self, k: int, x: Array, factor: float, noise: float) -> Array:
        rng, domain, (centre, spread) = self._rng, self._domains[k], self._levels[k]
        if domain.extents and x.size:
            tokens = rng.integers(
                max(min(number(dim, {}) for dim in domain.extents), 1), size=x.shape
            )
            return np.where(rng.random(x.shape) < noise / 4, tokens, x).astype(x.dtype)
        is_signal = not (domain.steps or domain.is_weight) and (x.dtype.kind == "f" or domain.level)
        if not is_signal or not x.size:
            return x
        values = (x - centre) / spread * factor
        # Noise that is the same along some axes holds a feature for all steps, or shifts them all.
        shape = [size if rng.random() < 0.6 else 1 for size in x.shape]
        values = values + noise * max(1.0, np.abs(values).mean()) * rng.standard_normal(shape)
        moved = np.clip(centre + values * spread, *self._stimuli.ranges[k])
        return self._limited(k, moved.astype(x.dtype))

    def _limited(self, k: int, x: Array) -> Array:
        (centre, spread), most = self._levels[k], self._max_spreads
        is_free = x.dtype.kind == "f" and most < math.inf and not self._domains[k].extents
        return np.asarray(
            np.clip(x, centre - most * spread, centre + most * spread) if is_free else x, x.dtype
        )
