"""Compare two models layer by layer, and aim further probes at the layers that differ.

Such a layer is only a lead, since converters fold and reorder. The real runtimes give the verdict.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from lstmconv.executor import filled, stored
from lstmconv.ir import Array
from lstmconv.ops import Opaque
from lstmconv.verification.compare.bounds import ComparisonResult, is_coarse, is_quantized
from lstmconv.verification.compare.tolerance import required_snr_db
from lstmconv.verification.inputs.probes import InputGenerator, Probe, ProbeSpec
from lstmconv.verification.inputs.search import Search
from lstmconv.verification.inputs.sizing import cost, is_quick, number
from lstmconv.verification.layers import goals, power
from lstmconv.verification.layers.goals import ModelRunner
from lstmconv.verification.layers.parameters import (
    Layer,
    LayerPair,
    have_same_constants,
    layers_of,
    paired,
    with_changes,
)
from lstmconv.verification.layers.results import Watched, error_of
from lstmconv.verification.models import VerifyOptions
from lstmconv.verification.result import LayerCheck

# These budgets are in the executor's estimated seconds.
_SECONDS_TO_WATCH = 0.02
_SECONDS_FOR_COVERAGE = 0.5
_SECONDS_PER_LEAD = 1.5
_SECONDS_PER_SEARCH = 0.25
_SECONDS_PER_TABLE = 5
_MAX_TRIES = 3000
_MAX_CALLS = 8
_MAX_THRESHOLDS = 4
_MAX_ROWS = 16
# A search stays within this many spreads of an input's centre. Integers get noisier far out.
_QUANTIZED_SPREADS, _FLOAT_SPREADS, _THRESHOLD_SPREADS = (1, 2, 3), 64, 2**24
# A damaged layer must cause the first multiple of the allowed error. A search aims at the second.
_DETECTED_RATIO, _TARGET_RATIO = 4, 30
_AROUND_A_THRESHOLD = (0.9, 0.97, 1.03, 1.1, 1.5, 3)
_EVERY_ROW = ProbeSpec("every row", steps=2, batch=64, calls=1)


class Review:
    def __init__(
        self, result: ComparisonResult, generator: InputGenerator, options: VerifyOptions
    ) -> None:
        comparison, pairing = result.comparison, result.comparison.pairing
        self._generator, self._may_search = generator, options.inputs is None
        self.ours = ModelRunner(comparison, comparison.reference.recovered)
        self._theirs = ModelRunner(comparison, comparison.other.recovered, 1)
        theirs = layers_of(self._theirs.model)
        self.pairs = paired(layers_of(self.ours.model), theirs)
        self._unpaired_count = len(theirs) - sum(bool(pair.theirs) for pair in self.pairs)
        self._quantized = is_quantized(pairing)
        self.rounds = pairing.reference.graph.rounds or pairing.other.graph.rounds
        self._is_coarse = is_coarse(pairing)
        trial = comparison.trials[0]
        least_db = required_snr_db(pairing, options) if self._quantized else None
        self._error_ratio = power.ErrorMetric(result, trial, least_db)
        self._seconds = cost(self.ours.model, trial.probe.calls[0]) or 1e-6
        remembers = pairing.remembers(trial.probe)
        calls = min(max(1 + remembers, int(_SECONDS_TO_WATCH / self._seconds)), _MAX_CALLS)
        self._probe = replace(trial.probe, calls=trial.probe.calls[:calls])
        self._start = replace(self._probe, calls=self._probe.calls[: 3 if remembers else 1])
        self._expected = cache(self.ours.run)
        self._checked: dict[Layer, bool] = {}

    @cached_property
    def _can_execute(self) -> bool:
        quick = is_quick(self.ours.model, self._start.calls[0])
        return quick and not self.ours.model.graph.find(Opaque)

    @cached_property
    def _thresholds(self) -> list[tuple[ModelRunner, goals.Threshold]]:
        runners = () if self.rounds else (self.ours, self._theirs)
        return [(runner, each) for runner in runners for each in goals.thresholds(runner.model)]

    @cached_property
    def _watched(self) -> Watched:
        layers = (layer for pair in self.pairs for layer in (pair.ours, pair.theirs) if layer)
        values = [layer.node.output for layer in layers] + [t.value for _, t in self._thresholds]
        runners = (self.ours, self._theirs) if self._can_execute and values else ()
        return {k: v for runner in runners for k, v in runner.watch(self._probe, values)[1].items()}

    def checks(self) -> tuple[LayerCheck, ...]:
        def check(pair: LayerPair) -> LayerCheck:
            ours, theirs = pair.ours, pair.theirs
            results = (self._watched.get(each.node.output, []) for each in (ours, theirs or ours))
            error, snr_db = (theirs and error_of(*results)) or (None, None)
            return LayerCheck(
                name=ours.name,
                origin=ours.node.origin.place,
                counterpart=theirs.node.origin.place or theirs.name if theirs else None,
                parameters=pair.agreement,
                max_error=error,
                snr_db=snr_db,
                checked=self._checked.get(ours),
            )

        return tuple(map(check, self.pairs))

    @cached_property
    def differing_layers(self) -> list[LayerPair]:
        return [pair for pair in self.pairs if pair.agreement == "different" or pair.lost_clips]

    @cached_property
    def suspect(self) -> ModelRunner:
        """This is the reference, with the other model's parameters wherever the two differ."""
        return self._changed(None)

    @cached_property
    def control(self) -> ModelRunner:
        """This is the same as `suspect`, but with those parameters rounded differently."""
        return self._changed(np.random.default_rng(0))

    def _changed(self, rng: np.random.Generator | None) -> ModelRunner:
        numbers = {
            old: new for pair in self.differing_layers for old, new in pair.changes(rng).items()
        }
        clips = {pair.ours.node: pair.lost_clips for pair in self.differing_layers}
        return replace(self.ours, model=with_changes(self.ours.model, numbers, clips))

    @cached_property
    def parameters_match(self) -> bool:
        alike = all(pair.agreement in ("equal", "rounded") for pair in self.pairs)
        models = self.ours.model, self._theirs.model
        is_whole = alike and not self._unpaired_count and bool(self.pairs)
        return is_whole and have_same_constants(*models, self._is_coarse)

    def probes(self) -> list[Probe]:
        """Measure which layers the probes so far have checked, and return further probes."""
        aimed = [*self._coverage_probes()] if self._can_execute else []
        if self._may_search:
            aimed += self._embedding_probes()
        if self._may_search and self._can_execute:
            aimed += [*self._lead_probes(), *self._threshold_probes()]
        return aimed

    def _tries(self, seconds: float) -> int:
        return min(int(seconds / self._seconds / len(self._start.calls)), _MAX_TRIES)

    def _is_detected(self, perturbed: ModelRunner, probe: Probe) -> bool:
        expected, found = self._expected(probe), perturbed.run(probe)
        if isinstance(expected, str) or isinstance(found, str):
            return not isinstance(expected, str)
        return self._error_ratio(expected, found) >= (1 if self._quantized else _DETECTED_RATIO)

    def _coverage_probes(self) -> Iterator[Probe]:
        """If damaging a layer changes the outputs, mark it and its post-dominators as checked."""
        layers = [pair.ours for pair in self.pairs]
        later = power.post_dominators(self.ours.model.graph, layers)
        pending = (layer for layer in layers if layer not in self._checked)
        probes = [self._start, self._probe]
        searches = 2 if self._may_search and not self._quantized else 0
        for layer in itertools.islice(pending, max(2, self._tries(_SECONDS_FOR_COVERAGE) // 3)):
            perturbed = replace(self.ours, model=power.damaged(self.ours.model, [layer]))
            is_detected = any(self._is_detected(perturbed, probe) for probe in probes)
            if not is_detected and searches:
                searches -= 1
                found = self._search(perturbed, layer.name, _SECONDS_PER_SEARCH, _FLOAT_SPREADS)
                if is_detected := self._is_detected(perturbed, found):
                    probes.append(found)
                    yield found
            affected = [layer, *later[layer]] if is_detected else [layer]
            self._checked |= dict.fromkeys(affected, is_detected)

    def _search(
        self, perturbed: ModelRunner, name: str, seconds: float, max_spreads: float
    ) -> Probe:
        """Search for the input that best exposes `perturbed`, and add some near it."""
        search = Search(self._generator, max_spreads)
        goal = goals.difference_goal(self.ours, perturbed, self._error_ratio, _TARGET_RATIO)
        best = search.climb(search.changed(self._start, 1), goal, self._tries(seconds))
        count = min(_MAX_CALLS, self._tries(_SECONDS_PER_SEARCH))
        near = (search.varied(best, 0.05) for _ in range(count))
        return replace(_concatenated([best, *near]), name=f"aimed at {name}")

    def _lead_probes(self) -> Iterator[Probe]:
        has_unchecked = not self._is_coarse and False in self._checked.values()
        if self.differing_layers or has_unchecked:
            name = (
                self.differing_layers[0].ours.name
                if self.differing_layers
                else "the unchecked layers"
            )
            perturbed = self.suspect if self._is_coarse else self._theirs
            seconds = _SECONDS_PER_LEAD if self.differing_layers else _SECONDS_PER_SEARCH
            limits = _QUANTIZED_SPREADS if self._quantized else [_FLOAT_SPREADS]
            yield from (
                self._search(perturbed, name, seconds / len(limits), each) for each in limits
            )

    def _threshold_probes(self) -> Iterator[Probe]:
        """Aim at thresholds that only one model has, and at branches not yet taken both ways."""
        counts = Counter((runner.side, each.bound) for runner, each in self._thresholds)
        wanted = []
        for runner, each in self._thresholds:
            is_own = counts[runner.side, each.bound] > counts[1 - runner.side, each.bound]
            is_own &= each.bound != 0
            is_crossed = each.is_crossed(self._watched.get(each.value, []))
            is_scalar = each.value.type.size == 1
            is_branch = each.is_comparison and (is_scalar or not self.parameters_match)
            if (is_own and each.is_comparison) or ((is_own or is_branch) and not is_crossed):
                wanted.append((runner, each))
        search = Search(self._generator, _THRESHOLD_SPREADS)
        for runner, each in wanted[:_MAX_THRESHOLDS]:
            goal = goals.threshold_goal(runner, each)
            found = search.climb(self._start, goal, self._tries(_SECONDS_PER_SEARCH / 2))
            if goal(found) < goal(self._start) or goal(found) <= 0:
                around = [search.changed(found, factor) for factor in _AROUND_A_THRESHOLD]
                yield replace(_concatenated([found, *around]), name=f"around {each.bound:g}")

    def _embedding_probes(self) -> Iterator[Probe]:
        """Look up the embedding rows that differ, or all rows if there is no counterpart."""
        for pair in (pair for pair in self.pairs if pair.agreement in ("different", "unpaired")):
            for index, domain in enumerate(self._generator.domains):
                if pair.ours.node in domain.tables and pair.ours.node.op.axis == 0:
                    offset = number(domain.tables[pair.ours.node], {})
                    extent = min(number(dim, {}) for dim in domain.extents)
                    rows = pair.differing_rows() - offset if pair.theirs else np.arange(extent)
                    if (rows := rows[(rows >= 0) & (rows < extent)]).size:
                        yield self._row_probe(index, rows, pair)

    def _row_probe(self, index: int, rows: Array, pair: LayerPair) -> Probe:
        type_ = self.ours.model.input_values[index].type
        probe = self._start if pair.theirs else self._generator.make(_EVERY_ROW)
        first = probe.calls[0]
        shape = first[index].shape
        if pair.theirs:
            tokens = [filled(row, shape, type_) for row in rows[:_MAX_ROWS]]
        else:
            affordable = _SECONDS_PER_TABLE / cost(self.ours.model, first)
            count = int(max(1, min(-(-len(rows) // first[index].size), affordable)))
            tokens = [stored(each, type_) for each in np.resize(rows[::-1], (count, *shape))]
        calls = [[*first[:index], each, *first[index + 1 :]] for each in tokens]
        return replace(probe, name=f"rows of {pair.ours.name}", calls=calls, spec=None)


def _concatenated(probes: Sequence[Probe]) -> Probe:
    return replace(probes[0], calls=[call for probe in probes for call in probe.calls], spec=None)
