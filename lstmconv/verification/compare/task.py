"""Measures how well both models of a comparison do the user's task, on labelled samples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lstmconv.errors import UsageError
from lstmconv.formats.labels import Labels
from lstmconv.hints import Hint, Option
from lstmconv.ir import Array, dims
from lstmconv.verification.compare.overlap import Overlap
from lstmconv.verification.compare.trials import Comparison, Trial
from lstmconv.verification.models import MaxDrop, VerifyOptions
from lstmconv.verification.outputs import Outputs
from lstmconv.verification.result import Answers, Metric, Task


class _Rows(NamedTuple):
    """Each has a row for every answer."""

    labels: Array
    reference: Array
    other: Array


def measure_task(comparison: Comparison, options: VerifyOptions) -> Task | None:
    """Judge the first output that is no state and fits the labels."""
    pairing, labels = comparison.pairing, options.labels
    trials = [trial for trial in comparison.trials if trial.probe.labels is not None]
    if not labels or not trials or any(isinstance(trial.found, str) for trial in trials):
        return None
    outputs = [(a.index, k) for k, (a, _) in enumerate(pairing.outputs)]
    errors = []
    for _, output in sorted(each for each in outputs if each[0] not in pairing.feedback.values()):
        judged = _JudgedOutput(comparison, output, labels)
        try:
            found = judged.answers(trials)
        except UsageError as error:
            errors.append(error)
            continue
        if found is None:
            return None
        metric, answers = found
        ours, theirs = (
            _score(metric, answers.labels, x) for x in (answers.reference, answers.other)
        )
        return Task(
            metric=metric,
            reference=ours,
            other=theirs,
            output=judged.name,
            samples=sum(len(np.asarray(trial.probe.labels)) for trial in trials),
            max_drop=_allowed(options.drop, metric, ours),
            answers=answers,
        )
    raise errors[0] if errors else UsageError("every output is state", at=str(Option("labels")))


def _score(metric: Metric, labels: Array, answers: Array) -> float:
    return float(np.mean(answers == labels if metric == "accuracy" else np.abs(answers - labels)))


def _allowed(drop: MaxDrop | None, metric: Metric, reference: float) -> float | None:
    if drop is None:
        return None
    if drop.is_percent:
        return drop.amount / 100 * (reference if metric == "mae" else 1)
    if metric == "accuracy" and drop.amount >= 1:
        why = f"{drop.amount:g} may mean percentage points, or a share of the samples"
        hint = Hint("{}, for percentage points", Option("max_drop", f"{drop.amount:g}%"))
        raise UsageError(why, at=str(Option("max_drop")), hint=hint)
    return drop.amount


@dataclass(frozen=True)
class _JudgedOutput:
    comparison: Comparison
    output: int
    labels: Labels

    @property
    def name(self) -> str:
        return self.comparison.pairing.outputs[self.output][0].port.name

    def answers(self, trials: Sequence[Trial]) -> tuple[Metric, Answers] | None:
        """Return None if the other model's output has a wrong shape, which fails anyway."""
        parts = []
        for trial in trials:
            assert trial.probe.labels is not None and not isinstance(trial.found, str)
            ours, theirs = (self._samples(run, trial) for run in (trial.expected, trial.found))
            if ours.shape != theirs.shape:
                return None
            parts.append(self._aligned(trial.probe.labels, ours, theirs))
        if len({(each.labels.shape[1], each.reference.shape[1]) for each in parts}) > 1:
            raise self._misfit("the labels or the answers differ in size from sample to sample")
        return self._interpreted(_Rows(*map(np.concatenate, zip(*parts))))

    def _samples(self, run: Outputs, trial: Trial) -> Array:
        """Return the output of each labelled sample, along the first axis."""
        blocks = [*run.blocks(self.output)]
        if len({block.shape[1:] for block in blocks}) > 1 or not blocks[0].size:
            raise self._misfit("its size depends on the data")
        calls, streamed = np.concatenate(blocks), self.comparison.reference.tested.streamed
        if streamed and not isinstance(self.comparison.pairing, Overlap):
            if line := streamed.outputs.get(self.name):
                whole = np.concatenate([*calls], line.axis)
                late = min(line.delay, whole.shape[line.axis] - 1)
                calls = np.delete(whole, slice(late), line.axis)[None]
            calls = calls[-1:]
        axis = next(self._batch_axes(calls.shape[1:], trial), None)
        if axis is not None:
            calls = np.moveaxis(calls, axis + 1, 1).reshape(-1, *np.delete(calls.shape[1:], axis))
        assert trial.probe.labels is not None
        # A single call is made twice, and a single label is for the end of its clip.
        return calls[: trial.probe.samples][-len(trial.probe.labels) :]

    def _batch_axes(self, shape: Sequence[int], trial: Trial) -> Iterator[int]:
        """Yield the axes of the output that may be the batch, the likeliest first."""
        pairing = self.comparison.pairing
        model, declared = self.comparison.reference.recovered, pairing.outputs[self.output][0].type
        for k in (k for k in range(len(model.inputs)) if k not in pairing.state_inputs):
            if (axis := model.axes(k).batch) is not None and trial.probe.calls[0][k].shape[
                axis
            ] > 1:
                size, dim = trial.probe.calls[0][k].shape[axis], model.input_values[k].shape[axis]
                names = [*map(dims.as_declared, declared.shape)]
                fitting = [each for each in range(declared.rank) if shape[each] == size]
                yield from sorted(
                    fitting, key=lambda a: (names[a] != dims.as_declared(dim), a != axis)
                )

    def _aligned(self, labels: Array, *outputs: Array) -> _Rows:
        """Pair labels with every step if each has one, and otherwise with the last."""
        count, shape = len(outputs[0]), outputs[0].shape[1:]
        if count != len(labels):
            raise self._misfit(f"it has {count:,} answers for {len(labels):,} labels")
        size, long = labels[0].size, [n for n in shape if n != 1]
        steps = labels.shape[1] if self.labels.by_row else size
        if len(long) == 2 and long[1] == steps != long[0] and not self._is_streamed:
            is_last = labels.ndim == 2 and (labels.dtype.kind == "f" or _is_one_hot(labels))
            if not is_last:  # the scores come before the steps, as PyTorch's losses take them
                outputs = tuple(x.reshape(count, *long).swapaxes(1, 2) for x in outputs)
        width = outputs[0].shape[-1] if shape else 1
        if self.labels.by_row and 1 < steps == math.prod(shape) and not self._has_fixed_width:
            width = 1
        ours, theirs = (x.reshape(count, -1, width) for x in outputs)
        steps = ours.shape[1]
        labels = labels if self.labels.by_row else self._by_step(labels, steps, width)
        if self._is_streamed and labels.shape[1] > steps:  # a stream ends before its clip does
            labels = labels[:, :steps]
        kept = slice(None) if labels.shape[1] == steps else slice(-1, None)
        return _Rows(*(x[:, kept].reshape(-1, x.shape[2]) for x in (labels, ours, theirs)))

    def _by_step(self, labels: Array, steps: int, width: int) -> Array:
        """Shape an array of labels as [samples, steps, values]."""
        count, size = len(labels), labels[0].size
        if size == 1 or (size == width and (size != steps or _is_one_hot(labels))):
            return labels.reshape(count, 1, -1)
        if size in (steps * width, steps):
            return labels.reshape(count, steps, -1)
        if self._is_streamed and size > steps:
            return labels.reshape(count, -1, width if labels.shape[-1] == width else 1)
        raise self._misfit(f"it has {steps} rows of {width}, and a label has {size} values")

    @property
    def _has_fixed_width(self) -> bool:
        shape = self.comparison.pairing.outputs[self.output][0].type.shape
        return all(isinstance(size, int) for size in shape[-1:]) and not self._is_streamed

    @property
    def _is_streamed(self) -> bool:
        """Say whether a stream gives this output for each step that has a label."""
        streamed = self.comparison.reference.tested.streamed
        if not streamed or not (line := streamed.outputs.get(self.name)):
            return False
        return line.steps == streamed.frames or not self.labels.by_row

    def _interpreted(self, rows: _Rows) -> tuple[Metric, Answers]:
        labels, width, names = (
            rows.labels.astype(float),
            rows.reference.shape[1],
            self.labels.classes,
        )
        is_whole, is_binary = np.all(labels == labels.round()), np.isin(labels, (0, 1)).all()
        type_ = self.comparison.pairing.outputs[self.output][0].type
        if width > 1 and labels.shape[1] == width and _is_one_hot(labels):
            labels = labels.argmax(1)[:, None]
        if labels.shape[1] == 1 < width and is_whole:
            count, answers = width, [x.argmax(1) for x in rows[1:]]
        elif labels.shape[1] != width:
            raise self._misfit(f"it has {width} values in an answer, and a label {labels.shape[1]}")
        elif is_whole and not (type_.is_float or type_.quantization or self._is_stored):
            count = max(int(labels.max()), int(rows.reference.max()), len(names) - 1) + 1
            answers = [*rows[1:]]
        elif is_binary or names:
            is_probability = rows.reference.min() >= 0 and rows.reference.max() <= 1
            count, answers = 2, [x > (0.5 if is_probability else 0) for x in rows[1:]]
        else:
            return "mae", Answers(labels, rows.reference, rows.other)
        self._check_classes(labels, count)
        right, ours, theirs = (x.ravel().astype(int) for x in (labels, *answers))
        return "accuracy", Answers(right, ours, theirs, names or tuple(map(str, range(count))))

    @property
    def _is_stored(self) -> bool:
        """An ONNX port does not state its quantization, though its partner may."""
        return bool(self.comparison.pairing.outputs[self.output][1].type.quantization)

    def _check_classes(self, labels: Array, count: int) -> None:
        names = self.labels.classes
        if names and len(names) != count:
            listed = ", ".join(names[:12])
            raise self._misfit(f"it has {count} classes, and they name {len(names)}: {listed}")
        if labels.min() < 0 or labels.max() >= count:
            span = f"{labels.min():g} to {labels.max():g}"
            raise self._misfit(f"its classes are 0 to {count - 1}, and they go from {span}")
        if names:
            listed = ", ".join(f"{k} is {name!r}" for k, name in enumerate(names[:12]))
            text = f"the classes are numbered so: {listed}{', and so on' * (count > 12)}"
            self.comparison.diagnostics.note("data-read", text)

    def _misfit(self, why: str) -> UsageError:
        hint = "the number of each class, counted from 0, or targets in the output's shape"
        why = f"the labels do not fit the output {self.name!r}: {why}"
        return UsageError(why, at=str(Option("labels")), hint=hint)


def _is_one_hot(labels: Array) -> bool:
    return bool(np.isin(labels, (0, 1)).all() and np.all(labels.sum(-1) == 1))
