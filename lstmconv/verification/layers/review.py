"""A second look at a comparison: the leads inside the two models, and probes aimed at them.

A lead is never a verdict, since converters fold and reorder. Only the real runtimes decide.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from lstmconv.ir import Array
from lstmconv.ops import Opaque
from lstmconv.verification.compare.bounds import ComparisonResult, is_quantized, least_snr_db
from lstmconv.verification.compare.tolerance import FLOAT32, default_tolerance
from lstmconv.verification.inputs.probes import InputGenerator, Probe, ProbeSpec, filled, stored
from lstmconv.verification.inputs.search import Search
from lstmconv.verification.inputs.sizing import cost, is_quick, number
from lstmconv.verification.layers import goals, power
from lstmconv.verification.layers.goals import Side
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

# Budgets, in the executor's estimated seconds.
_SECONDS_TO_WATCH = 0.02
_SECONDS_FOR_POWER = 0.5
_SECONDS_FOR_A_LEAD = 1.5
_SECONDS_FOR_A_DOUBT = 0.25
_SECONDS_FOR_A_TABLE = 5
_MAX_TRIES = 3000
_MAX_CALLS = 8
_MAX_THRESHOLDS = 4
_MAX_ROWS = 16
# How many spreads from its centre a search may take an input. Integers get noisier far out.
_QUANTIZED_REACHES, _FLOAT_REACH, _THRESHOLD_REACH = (1, 2, 3), 64, 2**24
# How many times the allowed error a damaged layer must cause, and a search tries for.
_ENOUGH, _PLENTY = 4, 30
_AROUND_A_THRESHOLD = (0.9, 0.97, 1.03, 1.1, 1.5, 3)
_EVERY_ROW = ProbeSpec("every row", steps=2, batch=64, calls=1)


class Review:
    def __init__(
        self, result: ComparisonResult, generator: InputGenerator, options: VerifyOptions
    ) -> None:
        comparison, pairing = result.comparison, result.comparison.pairing
        self._generator, self._may_aim = generator, options.inputs is None
        self.ours = Side(comparison, comparison.reference.recovered)
        self._theirs = Side(comparison, comparison.other.recovered, 1)
        theirs = layers_of(self._theirs.model)
        self.pairs = paired(layers_of(self.ours.model), theirs)
        self._spare_layers = len(theirs) - sum(bool(pair.theirs) for pair in self.pairs)
        self._quantized = is_quantized(pairing)
        self.rounds = pairing.reference.graph.rounds or pairing.other.graph.rounds
        self._is_coarse = (
            self._quantized or default_tolerance(pairing.reference, pairing.other) != FLOAT32
        )
        trial = comparison.trials[0]
        least_db = least_snr_db(pairing, options) if self._quantized else None
        self._excess = power.ErrorMetric(result, trial, least_db)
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

    # What is seen inside.

    @cached_property
    def _thresholds(self) -> list[tuple[Side, goals.Threshold]]:
        sides = () if self.rounds else (self.ours, self._theirs)
        return [(side, each) for side in sides for each in goals.thresholds(side.model)]

    @cached_property
    def _seen(self) -> Watched:
        layers = (layer for pair in self.pairs for layer in (pair.ours, pair.theirs) if layer)
        values = [layer.node.output for layer in layers] + [t.value for _, t in self._thresholds]
        sides = (self.ours, self._theirs) if self._can_execute and values else ()
        return {k: v for side in sides for k, v in side.watch(self._probe, values)[1].items()}

    def checks(self) -> tuple[LayerCheck, ...]:
        def check(pair: LayerPair) -> LayerCheck:
            ours, theirs = pair.ours, pair.theirs
            results = (self._seen.get(each.node.output, []) for each in (ours, theirs or ours))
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
    def leads(self) -> list[LayerPair]:
        return [pair for pair in self.pairs if pair.agreement == "different" or pair.lost_clips]

    @cached_property
    def suspect(self) -> Side:
        """The reference with those of the other model's parameters that differ."""
        return self._changed(None)

    @cached_property
    def control(self) -> Side:
        """As `suspect`, with those parameters rounded otherwise."""
        return self._changed(np.random.default_rng(0))

    def _changed(self, rng: np.random.Generator | None) -> Side:
        numbers = {old: new for pair in self.leads for old, new in pair.changes(rng).items()}
        clips = {pair.ours.node: pair.lost_clips for pair in self.leads}
        return replace(self.ours, model=with_changes(self.ours.model, numbers, clips))

    @cached_property
    def parameters_match(self) -> bool:
        alike = all(pair.agreement in ("equal", "rounded") for pair in self.pairs)
        models = self.ours.model, self._theirs.model
        is_whole = alike and not self._spare_layers and bool(self.pairs)
        return is_whole and have_same_constants(*models, self._is_coarse)

    # Probes.

    def probes(self) -> list[Probe]:
        """Measure the power of the probes so far, and give those that are still needed."""
        aimed = [*self._for_power()] if self._can_execute else []
        if self._may_aim:
            aimed += self._for_tables()
        if self._may_aim and self._can_execute:
            aimed += [*self._for_leads(), *self._for_thresholds()]
        return aimed

    def _tries(self, seconds: float) -> int:
        return min(int(seconds / self._seconds / len(self._start.calls)), _MAX_TRIES)

    def _moves(self, perturbed_model: Side, probe: Probe) -> bool:
        expected, found = self._expected(probe), perturbed_model.run(probe)
        if isinstance(expected, str) or isinstance(found, str):
            return not isinstance(expected, str)
        return self._excess(expected, found) >= (1 if self._quantized else _ENOUGH)

    def _for_power(self) -> Iterator[Probe]:
        """A layer whose damage shows vouches for those that it shows through."""
        layers = [pair.ours for pair in self.pairs]
        later = power.passed_through(self.ours.model.graph, layers)
        pending = (layer for layer in layers if layer not in self._checked)
        probes, searches = [self._start, self._probe], 2 * (self._may_aim and not self._quantized)
        for layer in itertools.islice(pending, max(2, self._tries(_SECONDS_FOR_POWER) // 3)):
            perturbed_model = replace(self.ours, model=power.damaged(self.ours.model, [layer]))
            shows = any(self._moves(perturbed_model, probe) for probe in probes)
            if not shows and searches:
                searches -= 1
                found = self._aimed(perturbed_model, layer.name, _SECONDS_FOR_A_DOUBT, _FLOAT_REACH)
                if shows := self._moves(perturbed_model, found):
                    probes.append(found)
                    yield found
            self._checked |= dict.fromkeys([layer, *later[layer]] if shows else [layer], shows)

    def _aimed(self, perturbed_model: Side, name: str, seconds: float, reach: float) -> Probe:
        """The input that shows the rival best, and several near it, so that chance counts less."""
        search = Search(self._generator, reach)
        goal = goals.showing(self.ours, perturbed_model, self._excess, _PLENTY)
        best = search.climb(search.changed(self._start, 1), goal, self._tries(seconds))
        count = min(_MAX_CALLS, self._tries(_SECONDS_FOR_A_DOUBT))
        near = (search.varied(best, 0.05) for _ in range(count))
        return replace(_joined([best, *near]), name=f"aimed at {name}")

    def _for_leads(self) -> Iterator[Probe]:
        doubts = not self._is_coarse and False in self._checked.values()
        if self.leads or doubts:
            name = self.leads[0].ours.name if self.leads else "the unchecked layers"
            perturbed_model = self.suspect if self._is_coarse else self._theirs
            seconds = _SECONDS_FOR_A_LEAD if self.leads else _SECONDS_FOR_A_DOUBT
            reaches = _QUANTIZED_REACHES if self._quantized else [_FLOAT_REACH]
            yield from (
                self._aimed(perturbed_model, name, seconds / len(reaches), each) for each in reaches
            )

    def _for_thresholds(self) -> Iterator[Probe]:
        """Those that only one model has, and the branches that no probe has taken both ways."""
        counts = Counter((side.index, each.bound) for side, each in self._thresholds)
        wanted = []
        for side, each in self._thresholds:
            is_own = counts[side.index, each.bound] > counts[1 - side.index, each.bound]
            is_own &= each.bound != 0
            is_crossed = each.is_crossed(self._seen.get(each.value, []))
            is_branch = each.decides and (each.value.type.size == 1 or not self.parameters_match)
            if (is_own and each.decides) or ((is_own or is_branch) and not is_crossed):
                wanted.append((side, each))
        search = Search(self._generator, _THRESHOLD_REACH)
        for side, each in wanted[:_MAX_THRESHOLDS]:
            goal = goals.reaching(side, each)
            found = search.climb(self._start, goal, self._tries(_SECONDS_FOR_A_DOUBT / 2))
            if goal(found) < goal(self._start) or goal(found) <= 0:
                around = [search.changed(found, factor) for factor in _AROUND_A_THRESHOLD]
                yield replace(_joined([found, *around]), name=f"around {each.bound:g}")

    def _for_tables(self) -> Iterator[Probe]:
        """The rows of an embedding that differ, or all of them if it has no counterpart."""
        for pair in (pair for pair in self.pairs if pair.agreement in ("different", "unpaired")):
            for index, domain in enumerate(self._generator.domains):
                if pair.ours.node in domain.tables and pair.ours.node.op.axis == 0:
                    offset = number(domain.tables[pair.ours.node], {})
                    extent = min(number(dim, {}) for dim in domain.extents)
                    rows = pair.differing_rows() - offset if pair.theirs else np.arange(extent)
                    if (rows := rows[(rows >= 0) & (rows < extent)]).size:
                        yield self._on_rows(index, rows, pair)

    def _on_rows(self, index: int, rows: Array, pair: LayerPair) -> Probe:
        type_ = self.ours.model.input_values[index].type
        probe = self._start if pair.theirs else self._generator.make(_EVERY_ROW)
        first = probe.calls[0]
        shape = first[index].shape
        if pair.theirs:
            tokens = [filled(row, shape, type_) for row in rows[:_MAX_ROWS]]
        else:
            affordable = _SECONDS_FOR_A_TABLE / cost(self.ours.model, first)
            count = int(max(1, min(-(-len(rows) // first[index].size), affordable)))
            tokens = [stored(each, type_) for each in np.resize(rows[::-1], (count, *shape))]
        calls = [[*first[:index], each, *first[index + 1 :]] for each in tokens]
        return replace(probe, name=f"rows of {pair.ours.name}", calls=calls, spec=None)


def _joined(probes: Sequence[Probe]) -> Probe:
    return replace(probes[0], calls=[call for probe in probes for call in probe.calls], spec=None)
