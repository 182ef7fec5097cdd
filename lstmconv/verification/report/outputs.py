"""The report's plots of each output against the reference: over time, where there is time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from lstmconv.ir import Array
from lstmconv.verification.compare.bounds import ComparisonResult
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.trials import Comparison, Trial
from lstmconv.verification.inputs.probes import InputGenerator
from lstmconv.verification.report import plot
from lstmconv.verification.report.findings import Findings
from lstmconv.verification.report.markup import counted, figure, remark, side_by_side, tag

_MAX_OUTPUTS = 6
_WINDOW = 160
_FEW_STEPS = 16


class _Piece(NamedTuple):
    """Some calls' results, as [sequences, steps, columns]. They begin at step `start`."""

    sequence: int
    """Pieces with the same number continue each other."""
    start: int
    expected: Array
    found: Array

    @property
    def errors(self) -> Array:
        return distance(self.expected, self.found)


def section(findings: Findings) -> Iterator[Element]:
    if not (result := _telling_result(findings.results)):
        return
    comparison, checks = result.comparison, [each.check for each in result.output_results]
    pairing = comparison.pairing
    generator = InputGenerator(comparison.reference.recovered)
    state = {
        k for k, (ref, _) in enumerate(pairing.outputs) if ref.index in pairing.feedback.values()
    }
    telling = [k for k, check in enumerate(checks) if k not in state or not check.passed]
    ranked = sorted(telling or state, key=lambda k: (checks[k].passed, k in state))
    plots = []
    for k in ranked[:_MAX_OUTPUTS]:
        shape, failure = pairing.outputs[k][0].type.shape, result.output_results[k].failure
        axis = generator.output_time_axis(shape)
        if checks[k].has_classes and axis == len(shape) - 1:  # as many classes as steps
            axis = None
        output = _Output(comparison, k, axis)
        trials = [failure.trial] if failure else comparison.trials
        if figures := output.over_time(trials) or output.scattered(trials):
            badge = [tag("span", "failed", kind="badge bad")] if failure else []
            plots += [tag("h3", checks[k].output, tag("small", str(list(shape))), *badge)]
            plots += [side_by_side(*figures)]
    if plots:
        yield remark(f"The plots show {checks[0].other} against {checks[0].reference}.")
        yield from plots
    if plots and len(ranked) > _MAX_OUTPUTS:
        yield remark(
            f"The checks below cover {counted(len(ranked) - _MAX_OUTPUTS, 'more output')}."
        )


def _telling_result(results: Sequence[ComparisonResult]) -> ComparisonResult | None:
    """Choose the comparison that failed, or else the one with the longest stream."""

    def rank(result: ComparisonResult) -> tuple[bool, int]:
        comparison = result.comparison
        lengths = (len(t.expected) for t in comparison.trials if _is_stream(comparison, t))
        return not result.passed, max(lengths, default=0) if result.passed else 0

    deciding = (each for each in results if each.required and each.output_results)
    gates = (each for each in deciding if each.comparator.purpose == "gate" or not each.passed)
    return max(gates, key=rank, default=None)


def _is_stream(comparison: Comparison, trial: Trial) -> bool:
    """Say whether the calls follow each other in time. State kept by accident is no sign."""
    pairing, streamed = comparison.pairing, comparison.reference.tested.streamed
    is_meant = streamed or pairing.feedback or any(s.deliberate for s in pairing.reference.states)
    return bool(is_meant) and pairing.remembers(trial.probe) and len(trial.expected) > 1


@dataclass(frozen=True)
class _Output:
    comparison: Comparison
    index: int
    time_axis: int | None

    def _pieces(self, trial: Trial) -> Iterator[_Piece]:
        """Results of a wrong shape are left out, as the diagnosis describes them."""
        if isinstance(trial.found, str):
            return
        start, is_stream = 0, _is_stream(self.comparison, trial)
        blocks = zip(trial.expected.blocks(self.index), trial.found.blocks(self.index))
        for number, pair in enumerate(blocks):
            if pair[0].shape != pair[1].shape or not pair[0].size:
                return
            axis = self.time_axis
            timed = [x[:, None] if axis is None else np.moveaxis(x, axis + 1, 1) for x in pair]
            calls, steps = timed[0].shape[:2]
            shape = (1, calls * steps, -1) if is_stream else (calls, steps, -1)
            expected, found = (x.reshape(shape).astype(float) for x in timed)
            yield _Piece(0 if is_stream else number, start, expected, found)
            start += calls * steps * is_stream

    def over_time(self, trials: Sequence[Trial]) -> list[Element]:
        """Plot the worst column around its worst step, and the error at every step."""
        if self.time_axis is None:
            trials = [trial for trial in trials if _is_stream(self.comparison, trial)]
        spans, peaks = [], []
        for trial in trials:
            for piece in self._pieces(trial):
                errors = piece.errors
                spans.append((piece.start, errors.max((0, 2))))
                row, step, column = map(int, np.unravel_index(errors.argmax(), errors.shape))
                # A very short probe makes a poor picture, even where its error is the largest.
                rank = min(trial.probe.steps + len(trial.expected), _FEW_STEPS), errors.max()
                peaks.append((rank, trial, piece.sequence, row, piece.start + step, column))
        by_step = np.zeros(max((start + len(errors) for start, errors in spans), default=0))
        if len(by_step) < 2:
            return []
        for start, errors in spans:
            part = by_step[start : start + len(errors)]
            np.maximum(part, errors, out=part)
        _, trial, sequence, row, step, column = max(peaks, key=lambda peak: peak[0])
        own = (
            p for p in self._pieces(trial) if p.sequence == sequence and column < p.found.shape[2]
        )
        curves = np.hstack(
            [np.stack([p.expected[row, :, column], p.found[row, :, column]]) for p in own]
        )
        first = max(min(step - _WINDOW // 2, curves.shape[1] - _WINDOW), 0)
        before, after = curves[:, first : first + _WINDOW]
        unit = "call" if self.time_axis is None else "step"
        steps = np.arange(first, first + len(before))
        overlay = plot.lines(steps, {"before": before, "after": after}, unit, "value")
        where = f"Element {column} is furthest off, at {unit} {step:,} (probe: {trial.probe.name})."
        worst = f"Each {unit} shows its worst element, over {counted(len(trials), 'probe')}."
        return [
            figure("Values over time", overlay, where, keys=("before", "after")),
            figure("Error over time", plot.peaks(by_step, unit, "error"), worst + _edge(by_step)),
        ]

    def scattered(self, trials: Sequence[Trial]) -> list[Element]:
        count, parts = 0, []
        for piece in (piece for trial in trials for piece in self._pieces(trial)):
            points = np.stack([piece.expected.ravel(), piece.found.ravel(), piece.errors.ravel()])
            parts.append(points[:, plot.thinned(points[2])])
            count += points.shape[1]
        if not parts:
            return []
        points = np.hstack(parts)
        before, after, errors = points[:, plot.thinned(points[2])]
        values = plot.scatter(before, {"after": after}, "before", "after", slope=1)
        signed = np.where(after < before, -errors, errors)
        residuals = plot.scatter(before, {"after": signed}, "before", "after - before", slope=0)
        drawn = f" Of {count:,}, the worst and a sample are drawn." * (len(before) < count)
        return [
            figure("Values", values, f"Equal values lie on the diagonal.{drawn}"),
            figure("Error by value", residuals, f"A slope or a bend shows a bias.{_edge(errors)}"),
        ]


def _edge(errors: Array) -> str:
    return "" if np.isfinite(errors).all() else " A NaN or an infinity is drawn at the edge."
