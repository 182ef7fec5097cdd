"""Tries the two sides of a region alone, on free inputs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from lstmconv.errors import Error, require
from lstmconv.ir import (
    Array,
    Bindings,
    DataSymbol,
    Environment,
    Graph,
    dims,
)
from lstmconv.ir.interpret import interpret
from lstmconv.ops import Loop
from lstmconv.passes.axes.sizes import SizeSearch
from lstmconv.passes.bounds import Bounds
from lstmconv.passes.quantize.calibration import MASKED
from lstmconv.verification.compare.drift import distance, envelope, with_noise
from lstmconv.verification.compare.tolerance import FLOAT32, Tolerance
from lstmconv.verification.inputs.sizing import number, work
from lstmconv.verification.inputs.stimuli import Stimuli, Stimulus
from lstmconv.verification.inputs.thresholds import size_thresholds, thresholds
from lstmconv.verification.matching.saturation import unclipped_forms
from lstmconv.verification.matching.simulation import Pair, Recording, is_stepped
from lstmconv.verification.matching.structure import Region
from lstmconv.verification.matching.unrounded import Uninterpreted, Unrounded

T = TypeVar("T")
# These are the executor's estimated seconds.
_SECONDS_A_FAMILY, _SECONDS_A_STIMULUS = 5.0, 1e-4
_MAX_LENGTHS = 32
_NOISY_RUNS = 3
_STEPPED_ELEMENTS = 2500
"""An arg-max or a comparison seldom shows a small change, so it gets this many more numbers."""
_DRIFT_MARGIN = 4


@dataclass(frozen=True, eq=False)
class Outcome:
    region: Region
    counterexample: Stimulus | None = None
    """On these inputs of the region, its two sides differ."""
    was_tried: bool = True
    is_noisy: bool = False
    """It has rounded constants that match none on the other side, so it may differ by noise."""

    @property
    def place(self) -> str:
        """Name the first node of the region that computes, by preference one of ours."""
        nodes = self.region.nodes
        return min(nodes, key=lambda node: node.op.moves_only).place if nodes else "a constant"


class RegionTester:
    def __init__(self, models: Unrounded, recording: Recording, seed: int) -> None:
        self._models, self._recording, self._seed = models, recording, seed
        self._model = models.pairing.reference
        self._trips = {node.op.counter: node.op.trips for node in self._model.graph.find(Loop)}

    @cached_property
    def _bounds(self) -> Bounds:
        return Bounds(self._model.graph)

    @cached_property
    def _sizes(self) -> SizeSearch:
        return SizeSearch(self._model)

    def test(self, region: Region, their_sizes: Bindings) -> Outcome:
        """`their_sizes` gives our symbol for each one that only their graph has."""
        recording, models, (ours, theirs) = self._recording, self._models, region.graphs
        is_recorded = all(value in recording.arrays for value in ours.inputs + theirs.inputs)
        if not is_recorded or any(isinstance(node.op, Uninterpreted) for node in region.nodes):
            return Outcome(region, was_tried=False)
        read = (value for node in region.nodes for value in node.operands)
        noise = models.precision * (not models.noisy.isdisjoint(read))
        sides = _Sides(region, region.graphs, recording, noise, models.step)
        forms = [sides, *(replace(sides, graphs=each) for each in unclipped_forms(region, models))]
        was_tried = False
        for family in self._stimuli(region, their_sizes):
            seconds = _SECONDS_A_FAMILY
            for stimulus in family:
                sizes = {**stimulus.sizes}
                sizes |= {symbol: number(dim, sizes) for symbol, dim in their_sizes.items()}
                with np.errstate(all="ignore"):
                    results = (form.agree(stimulus._replace(sizes=sizes)) for form in forms)
                    agrees = next((each for each in results if each is not False), False)
                are_usual = all(sizes[s] == recording.sizes[s] for s in self._model.symbols)
                if agrees is False and (are_usual or self._sizes.fits(sizes)):
                    return Outcome(region, stimulus, is_noisy=bool(noise))
                was_tried |= bool(agrees)
                if (seconds := seconds - work(ours, sizes) - _SECONDS_A_STIMULUS) < 0:
                    break
        return Outcome(region, was_tried=was_tried)

    def _stimuli(self, region: Region, their_sizes: Bindings) -> Iterator[Iterable[Stimulus]]:
        """Yield families of stimuli. Each has its own budget, so that none starves another."""
        (ours, theirs), recording = region.graphs, self._recording
        inputs = [pair.ours for pair in region.inputs]
        our_numbers, their_numbers = thresholds(ours), thresholds(theirs)
        numbers = {
            a: _unshared_first(our_numbers[a], their_numbers[b]) for a, b, _ in region.inputs
        }
        rng = np.random.default_rng(self._seed)
        stimuli = Stimuli(ours, inputs, [self._bounds[value] for value in inputs], numbers, rng)
        start = Stimulus("typical", [recording.arrays[value] for value in inputs], recording.sizes)

        shaping = dims.symbols_in(dim for v in ours.inputs + theirs.inputs for dim in v.shape)
        read = (their_sizes.get(symbol, symbol.dim) for symbol in theirs.free_symbols)
        used = {*shaping, *ours.free_symbols, *dims.symbols_in(read)}
        counters = [symbol for symbol in self._trips if symbol in used and symbol not in shaping]
        used.update(dims.symbols_in(self._trips[counter] or 0 for counter in counters))
        each_side = [sorted(size_thresholds(graph)) if used else [] for graph in region.graphs]
        lengths = set(_unshared_first(*each_side)[:_MAX_LENGTHS])
        # What was recorded fits only the recorded sizes.
        is_resizable = (
            used and not any(region.unpaired) and not any(isinstance(s, DataSymbol) for s in used)
        )
        groups = [g for g in self._sizes.groups() if not used.isdisjoint(g)] if is_resizable else []

        def on_trips(stimulus: Stimulus) -> Iterator[Stimulus]:
            """Take the first and the last trip of each loop, and those around each number."""
            if not counters:
                yield stimulus
            for counter in counters:
                trips = number(self._trips[counter] or max([0, *lengths]) + 2, stimulus.sizes)
                wanted = {0, trips - 1, *(n + k for n in lengths for k in (-1, 0, 1))}
                for trip in sorted(n for n in wanted if 0 <= n < trips):
                    yield stimulus._replace(sizes={**stimulus.sizes, counter: trip})

        def resized(start: Stimulus) -> Iterator[Stimulus]:
            return (t for each in stimuli.sizes(start, groups, lengths) for t in on_trips(each))

        if all(node.op.moves_only and not node.op.selectors for node in region.nodes):
            yield from (on_trips(start), [stimuli.varied(start, "random")], resized(start))
            return
        yield on_trips(start) if counters else ()
        yield (each for trip in on_trips(start) for each in stimuli.values(trip))
        yield from (resized(start), stimuli.rows(start))
        for k, switched in stimuli.switched(start):
            is_scalar = switched.arrays[k].size == 1
            yield itertools.chain(
                stimuli.values(switched, k), resized(switched) if is_scalar else ()
            )
        if any(map(is_stepped, region.nodes)):
            count = _STEPPED_ELEMENTS // (sum(x.size for x in start.arrays) + 20)
            yield (stimuli.varied(start, "random") for _ in range(count))


def _unshared_first(ours: list[T], theirs: list[T]) -> list[T]:
    shared = set(ours) & set(theirs)
    return sorted(dict.fromkeys(ours + theirs), key=shared.__contains__)


@dataclass
class _Sides:
    region: Region
    graphs: Sequence[Graph]
    recording: Recording
    noise: float
    """This is the relative error of the region's constants, if they were rounded."""
    step: float

    @cached_property
    def _tolerance(self) -> Tolerance:
        noise = self.noise
        return (
            replace(FLOAT32, atol=noise, rtol=2 * noise, perturbation=noise) if noise else FLOAT32
        )

    @cached_property
    def _noisy(self) -> list[Graph]:
        rngs = [np.random.default_rng(seed) for seed in range(_NOISY_RUNS)]
        return [with_noise(graph, self._tolerance, rng) for rng in rngs for graph in self.graphs]

    def agree(self, stimulus: Stimulus) -> bool | None:
        """Return None if the inputs show nothing, as where our side fails or gives only NaN."""
        pairs, (_, arrays, sizes, is_unusual) = self.region.outputs, stimulus
        expected = self._run(self.graphs[0], 0, arrays, sizes)
        if expected is None or not any(np.isfinite(x).any() or not x.size for x in expected):
            return None
        found = self._run(self.graphs[1], 1, arrays, sizes)
        if found is None:
            return None if is_unusual else False
        if not all(map(_have_one_shape, expected, found, pairs)):
            return False
        excess = np.concatenate([*map(self._excess, expected, found, pairs)])
        for k, graph in enumerate(self._noisy if excess.any() else ()):
            plain, noisy = (expected, found)[k % 2], self._run(graph, k % 2, arrays, sizes)
            if noisy is None or any(x.shape != y.shape for x, y in zip(plain, noisy)):
                return None
            excess[excess <= _DRIFT_MARGIN * np.concatenate([*map(_drift, plain, noisy)])] = 0
            if not excess.any():
                break
        return not excess.any()

    def _run(
        self, graph: Graph, side: int, arrays: Sequence[Array], sizes: Bindings
    ) -> list[Array] | None:
        """Run one side on our inputs. Our results are transposed to the order of theirs."""
        region = self.region
        held = [self.recording.arrays[value] for value in region.unpaired[side]]
        try:
            given = [
                _as_theirs(x, pair, sizes) if side else x for x, pair in zip(arrays, region.inputs)
            ]
            results = interpret(graph, given + held, Environment(sizes))
        except Error:
            return None
        return results if side else [pair.transposed(x) for x, pair in zip(results, region.outputs)]

    def _excess(self, expected: Array, found: Array, pair: Pair) -> Array:
        """Return by how much each element's error exceeds what rounding explains, at any scale."""
        x, y = expected.ravel(), found.ravel()
        if np.array_equal(x, y):
            return np.zeros(x.size)
        error = np.where(np.isfinite(x), distance(x.astype(float), y), 0)
        if x.dtype.kind != "f":
            return error
        x, tolerance = np.nan_to_num(x.astype(float), posinf=0, neginf=0), self._tolerance
        plain, usual = _unmasked(x), _unmasked(self.recording.arrays.get(pair.ours, x))
        span = 2 * max(np.ptp(plain), np.ptp(usual)) or math.inf
        allowed = tolerance.atol * min(np.sort(np.abs(plain))[plain.size * 3 // 4], span)
        relative = tolerance.rtol * np.minimum(np.abs(x), span) + 2 * tolerance.rounding * np.abs(x)
        allowed += relative + self.step * np.ptp(usual) + tolerance.underflow
        return np.asarray(np.maximum(error - allowed, 0))


def _drift(plain: Array, noisy: Array) -> Array:
    moves = np.where(np.isfinite(plain) & np.isfinite(noisy), distance(plain * 1.0, noisy), 0)
    return np.asarray(np.maximum(moves, envelope(moves * (plain > MASKED))).ravel())


def _unmasked(x: Array) -> Array:
    """The huge numbers of a mask must not excuse the errors of the others."""
    kept = x[np.isfinite(x) & (x > MASKED)].astype(float)
    return kept if kept.size else np.zeros(1)


def _as_theirs(x: Array, pair: Pair, sizes: Bindings) -> Array:
    shape = [number(dim, sizes) for dim in pair.theirs.shape]
    require(math.prod(shape) == x.size, "the two sides take different sizes")
    return pair.transposed(x).reshape(shape).astype(pair.theirs.dtype)


def _have_one_shape(x: Array, y: Array, pair: Pair) -> bool:
    sizes = zip(pair.ours.shape, pair.theirs.shape)
    is_alike = all(m == n or not (isinstance(m, int) or isinstance(n, int)) for m, n in sizes)
    is_alike &= not pair.perm and x.ndim == y.ndim
    return x.shape == y.shape if is_alike else x.size == y.size
