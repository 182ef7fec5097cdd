"""Mixed precision: where a model misses its bound, the layers that lose most get more bits.

The executor ranks the layers, by quantizing one at a time. The real runtime decides when to stop.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import TypeVar

import numpy as np

from lstmconv import progress
from lstmconv.choices import Precision
from lstmconv.diagnostics import Diagnostics
from lstmconv.executor import real
from lstmconv.hints import Option
from lstmconv.ir import Array, Model
from lstmconv.ops import Recurrent
from lstmconv.passes.naming import INPUTS, OUTPUTS, layers_of
from lstmconv.passes.plan import INTEGERS, Plan
from lstmconv.passes.planner import make_plan
from lstmconv.passes.quantize.calibrated import Calibrated
from lstmconv.passes.quantize.choices import Choice
from lstmconv.passes.quantize.precision import with_narrow_weights
from lstmconv.pipeline.lowering import Planned, plan
from lstmconv.verification.check import Screen
from lstmconv.verification.compare.bounds import ComparisonResult
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.matching import pair_by_name
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.inputs.sizing import cost
from lstmconv.verification.matching.simulation import watch

T = TypeVar("T")

_AIM_DB, _MARGIN_DB = 3.5, 2
"""A search aims this far above the bound, and stops this far above it, for data yet to come."""
_STEP_DB = 4.0
"""Where the bound is not in decibels, each round lowers the noise by this much."""
_SECONDS = 1
"""This budget is in the executor's estimated seconds, for one run with each layer."""
_MIN_CALLS, _LONG_RUN, _RUNS = 18, 200, 3
_MAX_SAMPLES = 64
"""So many calls are enough to rank the layers of a model without state."""


class PrecisionSearch:
    def __init__(self, planned: Planned, calibrated: Calibrated | None) -> None:
        self._raised: dict[str, Choice] = {}
        self._best_db: float | None = None
        """The search has given up if this is set. It is the SNR with the most bits."""
        self._planned, self._calibrated = planned, calibrated
        self._floats = calibrated.model if calibrated else planned.unrounded
        self._layers = layers_of(planned.unrounded.graph)
        self._plan_in = cache(self._uniform_plan)
        self._losses: _Losses | None = None
        self._rounds, self._is_settled = 0, False
        self._last_passed: dict[str, Choice] = {}
        """These met the bound, but not its margin. They are taken if more bits fail."""

    def run(
        self, attempt: Callable[[Planned, Diagnostics, Screen | None], T], notes: Diagnostics
    ) -> T:
        """Convert with more and more bits, until verification goes on past its first figures."""
        first = planned = self._planned
        own = notes
        while self._best_db is None:
            tried = dict(self._raised)
            result = attempt(planned, own, self._accepts)
            if self._raised == tried:
                return result
            del result
            planned = plan(
                first.reference, first.target, first.form, own := Diagnostics(), self._raised
            )
        best = f", and gave {self._best_db:.1f} dB" if math.isfinite(self._best_db) else ""
        fixed = ", ".join(
            name
            for name, each in first.choices.items()
            if each.is_fixed and each.precision != "float32"
        )
        but = f" but {fixed}, which {Option('precision')} sets," if fixed else ""
        text = f"raising every layer{but} as far as {first.target.name} allows"
        text += f" missed the bound too{best}"
        notes.note("mixed-precision", text)
        return attempt(first, notes, None)

    def _accepts(self, results: Iterator[ComparisonResult]) -> bool:
        """Say whether this round is the last. If it is not, other layers have been raised."""
        missed = None
        for result in filter(self._missing_db, results):
            if not (missed := result).passed:
                break
        if not missed:
            return True
        if not self._losses or missed.comparison.pairing.call_description != self._losses.source:
            self._losses = _Losses(self._floats, missed, len(self._planned.choices))
        if missed.passed and not self._is_settled:
            self._last_passed = dict(self._raised)
        if not self._is_settled and self._raise(self._missing_db(missed)):
            return False
        if missed.passed or not self._raised:
            return True
        if self._last_passed and self._last_passed != self._raised:
            self._raised, self._last_passed, self._is_settled = self._last_passed, {}, True
            return False
        # The figures of the precision that was asked for explain a failure best.
        checks = (each.check for each in missed.output_results if each.failure)
        self._best_db, self._raised = min((each.snr_db for each in checks), default=math.inf), {}
        return False

    def _missing_db(self, result: ComparisonResult) -> float:
        """Return by how much the noise must fall. A failed call or a wrong shape is not noise."""
        outputs = [each for each in result.output_results if each.check.required]
        if any(each.failure and each.failure.found is None for each in outputs):
            return 0
        missing = [_STEP_DB] * (not result.passed)
        for each in outputs:
            gap = each.least_db - each.check.snr_db
            if 0 < gap < math.inf if each.failure else self._raised and -_MARGIN_DB < gap <= 0:
                missing.append(min(gap + _AIM_DB, 60))
        return max(missing, default=0)

    def _raise(self, decibels: float) -> bool:
        """Raise the layer that loses most, until the sum of the losses has fallen by so much."""
        choices = {**self._planned.choices, **self._raised}
        layers = progress.track(choices, "Finding the layers that lose most")
        losses = {layer: self._loss(layer, choices[layer].precision) for layer in layers}
        goal, count = sum(losses.values()) * 10 ** (-decibels / 10), 0
        # The longer the real runtime disagrees with these estimates, the less they are trusted.
        least = 2 ** max(0, self._rounds - 2)
        self._rounds += 1
        with progress.step("Raising their precision"):
            while count < least or sum(losses.values()) > goal:
                steps = {layer: p for layer in choices if (p := self._next(layer, choices))}
                if not steps:
                    break
                layer = max(steps, key=losses.__getitem__)
                snr_db = -10 * math.log10(max(losses[layer], 1e-20))
                why = f"in {choices[layer].precision} it alone gives an SNR of {snr_db:.0f} dB"
                choices[layer] = self._raised[layer] = Choice(steps[layer], why)
                losses[layer], count = self._loss(layer, steps[layer]), count + 1
        return bool(count)

    def _next(self, layer: str, choices: dict[str, Choice]) -> Precision | None:
        """Return the next wider precision that the profile allows a layer, if there is one."""
        current, integers = choices[layer].precision, self._planned.target.integers
        if choices[layer].is_fixed or current == "float32":
            return None
        if current == "int8" and integers.int16:
            if not self._loses_operator(layer):
                return "int16x8"
            if integers.hybrid:
                return "dynamic"
        ports = INPUTS, OUTPUTS
        rest = (c.precision for name, c in choices.items() if name not in (layer, *ports))
        stays_quantized = layer in ports or any(each != "float32" for each in rest)
        return "float32" if integers.floats and stays_quantized else None

    def _loses_operator(self, layer: str) -> bool:
        """Say whether 16 bits would break up a fused layer of several steps, or be refused."""
        node = self._layers.get(layer)
        if not node or not isinstance(node.op, Recurrent):
            return False
        narrow, wide = (self._plan_in(each)[node] for each in ("int8", "int16x8"))
        is_kept = wide.form == narrow.form and wide.precision in (narrow.precision, "int16x8")
        return not is_kept and (wide.form == "refused" or node.input.shape[node.op.time_axis] != 1)

    def _uniform_plan(self, precision: Precision) -> Plan:
        planned, float_io = self._planned, self._planned.reference.options.float_io
        precisions = dict.fromkeys(planned.choices, precision)
        model, ignored = planned.unrounded, Diagnostics()
        return make_plan(model, planned.target, planned.form, ignored, precisions, float_io)

    def _loss(self, layer: str, precision: Precision) -> float:
        assert self._losses
        if precision != "float32" and (layer, precision) not in self._losses.known:
            if self._calibrated and precision in INTEGERS:
                alone = replace(self._plan_in(precision), precisions={layer: precision})
                model = self._calibrated.quantized(alone)
            else:
                target, form = self._planned.target, self._planned.form
                model = with_narrow_weights(self._floats, {layer: precision}, target, form)
            self._losses.known[layer, precision] = self._losses.of(model)
        return self._losses.known.get((layer, precision), 0)


class _Losses:
    """Measures models against the float one, on some of the calls that missed the bound."""

    def __init__(self, floats: Model, missed: ComparisonResult, layers: int) -> None:
        self.known: dict[tuple[str, Precision], float] = {}
        self._floats, pairing = floats, missed.comparison.pairing
        self.source = pairing.call_description
        deciding = pairing.deciding_outputs(missed.comparison.trials[0].probe)
        self._powers = {
            pairing.outputs[k][0].index: missed.comparator.signal(k).power or 1 for k in deciding
        }
        self._probes = _some_calls(floats, missed, layers)
        self._expected = self._outputs(floats)

    def of(self, model: Model) -> float:
        """Return the power of a model's errors, as a share of that of the outputs."""
        found, loss = self._outputs(model), 0.0
        for k, power in self._powers.items():
            pairs = ((a[k], b[k]) for a, b in zip(self._expected, found))
            errors = [distance(a, b).ravel() for a, b in pairs if a.shape == b.shape]
            squares = np.square(np.concatenate([np.zeros(1), *errors])).mean()
            loss += float(np.nan_to_num(squares / power, posinf=1))
        return loss

    def _outputs(self, model: Model) -> list[list[Array]]:
        floats = self._floats
        starts = {port.name: floats.initial_input(k) for k, port in enumerate(floats.inputs)}
        pairing = pair_by_name(floats, model, floats.state_pairs, starts)
        runs = (watch(pairing, 1, probe)[0] for probe in self._probes)
        return [call for run in runs if not isinstance(run, str) for call in run]


def _some_calls(floats: Model, missed: ComparisonResult, layers: int) -> list[Probe]:
    """Spread a few runs of calls over the trials. A stream gets one long run if there is time."""
    pairing, probes = missed.comparison.pairing, [each.probe for each in missed.comparison.trials]
    calls = [(probe, k) for probe in probes for k in range(len(probe.calls))]
    seconds = layers * cost(floats, probes[0].calls[0]) or 1e-6
    count = min(max(_MIN_CALLS, int(_SECONDS / seconds)), len(calls))
    is_stream = pairing.remembers(probes[0]) and probes[0].steps < 2 * len(probes[0].calls)
    count = count if is_stream else min(count, _MAX_SAMPLES)
    length = count if count >= _LONG_RUN else max(2, count // _RUNS)
    length = min(length, len(probes[0].calls)) if pairing.remembers(probes[0]) else 1
    types = [value.type for value in pairing.reference.input_values]
    dtypes = [value.dtype for value in floats.input_values]
    runs = max(1, count // length)
    starts = (calls[k * len(calls) // runs] for k in range(runs))
    return [
        replace(
            probe,
            calls=[
                [real(x, type_).astype(dtype) for x, type_, dtype in zip(call, types, dtypes)]
                for call in probe.calls[start : start + length]
            ],
        )
        for probe, start in starts
    ]
