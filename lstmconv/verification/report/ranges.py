"""The report's section on how well each quantized tensor's range fits the inputs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from lstmconv.errors import LimitError
from lstmconv.executor import real
from lstmconv.ir import Array, Graph, Node, TensorType, Value
from lstmconv.ops import Quantize, Recurrent, Softmax, Unary, sigmoid, tanh
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.quantize.states import readers
from lstmconv.verification.compare.trials import Comparison
from lstmconv.verification.inputs.sizing import cost
from lstmconv.verification.report.findings import Findings
from lstmconv.verification.report.markup import Content, bar, counted, named, remark, table, tag
from lstmconv.verification.runner import execute

_SECONDS, _MAX_SECONDS_A_CALL, _MAX_CALLS = 1, 10, 250
"""The seconds are the executor's estimated ones."""
_OPEN_ROWS, _MAX_ROWS = 12, 100
_NOTABLE_SHARE = 0.01
_TITLES = ("Tensor", "Type", "Stored range", "Scale", "Seen", "Range used", "At the limit")


@dataclass
class _Usage:
    """What one tensor has held, in real numbers."""

    name: str
    detail: str
    type: TensorType
    is_port: bool
    is_activation: bool
    may_saturate: bool
    low: float = math.inf
    high: float = -math.inf
    count: int = 0
    at_limit: int = 0

    def __post_init__(self) -> None:
        assert self.type.quantization
        steps = np.iinfo(self.type.dtype)
        self.scale = self.type.quantization.scale
        self.least, self.most = real(np.array([steps.min, steps.max]), self.type).tolist()

    def see(self, numbers: Array) -> None:
        finite, margin = numbers[np.isfinite(numbers)], self.scale / 2
        if finite.size:
            self.low = min(self.low, float(finite.min()))
            self.high = max(self.high, float(finite.max()))
        is_outer = (numbers < self.least + margin) | (numbers > self.most - margin)
        # Nothing is lost where a ReLU ends at 0, or a sigmoid or tanh at 1.
        is_natural = np.abs(numbers) <= margin
        is_natural |= self.is_activation & (np.abs(np.abs(numbers) - 1) <= 3 * margin)
        self.at_limit += int(np.count_nonzero(is_outer & ~is_natural)) * (not self.may_saturate)
        self.count += numbers.size

    @property
    def limited(self) -> float:
        return self.at_limit / (self.count or 1)

    @property
    def used(self) -> float:
        inside = min(self.high, self.most) - max(self.low, self.least)
        return float(max(inside, 0) / (self.most - self.least))


def section(findings: Findings) -> Iterator[Element]:
    if not (first := findings.first) or not first.trials:
        return
    # State may leave its range only late in a stream, so the long one is used if there is one.
    comparisons = (result.comparison for result in reversed(findings.results))
    comparison = next(each for each in comparisons if each.pairing.inputs is first.pairing.inputs)
    usages = _scaled_tensors(findings, comparison)
    if not usages:
        return
    calls = _measure(comparison, usages)
    yield remark(
        f"The bars show the part of each range that {counted(calls, 'call')} used on the executor. "
        "A short bar wastes resolution, and values at the limit may have been clipped. "
        "The ports come first, and then the tensors that fit worst."
        if calls
        else "The executor did not run this model, so the use of these ranges is unknown."
    )
    ranked = sorted(
        usages.values(),
        key=lambda e: (not e.is_port, -e.limited * (e.limited >= _NOTABLE_SHARE), e.used),
    )
    yield table(_TITLES, map(_row, ranked[:_OPEN_ROWS]))
    if rest := ranked[_OPEN_ROWS:_MAX_ROWS]:
        summary = tag("summary", f"Show {len(rest)} more of the {len(ranked):,} tensors")
        yield tag("details", summary, table(_TITLES, map(_row, rest)))


def _scaled_tensors(findings: Findings, comparison: Comparison) -> dict[Value, _Usage]:
    """List the ports and the computed tensors that have one scale."""
    model, pairing = comparison.other.model, comparison.pairing
    layers = {each.counterpart: each.name for each in findings.verification.layers}
    names: dict[Value, tuple[str, str]] = {}
    for node in (node for node in model.graph.walk() if node.op.rounds):
        name = layers.get(node.origin.place) or node.op.label.removeprefix("integer ")
        parts = ("", " h", " c") if len(node.outputs) <= 3 else [""] * len(node.outputs)
        names |= {v: (name + part, node.origin.place) for v, part in zip(node.outputs, parts)}
    fed = (b for a, b in pairing.inputs if a.index not in pairing.state_inputs)
    ports = {model.input_values[b.index]: (b.port.name, "input") for b in fed}
    for port, value in zip(model.outputs, model.output_values):
        while value.producer and value.producer.op.moves_only and len(value.producer.operands) == 1:
            value = value.producer.input
        ports |= {value: (port.name, "output")} if value in names else {}
    return {
        value: _Usage(
            *name,
            value.type,
            value in ports,
            _is_activation(value),
            _only_feeds_gates(model.graph, value),
        )
        for value, name in (names | ports).items()
        if (q := value.type.quantization) and q.axis is None and q.scale
    }


def _is_activation(value: Value) -> bool:
    if not (node := value.producer):
        return False
    is_cell_output = isinstance(node.op, Recurrent) and value in node.outputs[:2]
    return is_cell_output or isinstance(unwrapped(node.op), Unary | Softmax)


def _only_feeds_gates(graph: Graph, value: Value) -> bool:
    """The range of such a value ends where the gates no longer change."""
    users = [unwrapped(node.op) for node in readers(graph, [value]) if not node.op.moves_only]
    return bool(users) and value not in graph.outputs and all(op in (sigmoid, tanh) for op in users)


def _measure(comparison: Comparison, usages: dict[Value, _Usage]) -> int:
    """Run as many calls as are quick, and return their number."""
    pairing, runner, done = comparison.pairing, comparison.other.executed(), 0

    def observe(node: Node[Any], inputs: Sequence[Any], outputs: list[Array]) -> None:
        for value, array in zip(node.outputs, outputs):
            if usage := usages.get(value):
                usage.see(inputs[0] if isinstance(node.op, Quantize) else real(array, value.type))

    seconds, total = 0.0, sum(len(trial.probe.calls) for trial in comparison.trials)
    for probe in (trial.probe for trial in comparison.trials if not isinstance(trial.found, str)):
        sequence = pairing.other_calls(probe)
        calls = sequence["calls"]
        each = cost(runner.model, calls[0]) or 1e-6
        if each > _MAX_SECONDS_A_CALL or seconds > _SECONDS or done >= _MAX_CALLS:
            continue
        count = math.ceil(len(calls) * min(min(_SECONDS / each, _MAX_CALLS) / total, 1))
        # Samples may be sorted by class, so they are spread unless each follows from the last.
        stride = 1 if pairing.remembers(probe) else len(calls) // count
        chosen = slice(0, count * stride, stride)
        with suppress(LimitError):
            some = sequence | {"calls": calls[chosen]}
            if not isinstance(execute(runner.model, some, observe, runner.rounding, observe), str):
                done, seconds = done + count, seconds + count * each
        for a, b in pairing.inputs:
            if usage := usages.get(runner.model.input_values[b.index]):
                for call in probe.calls[chosen]:
                    usage.see(real(call[a.index], a.type))
    return done


def _row(usage: _Usage) -> list[Content]:
    stored: list[Content] = [
        named(usage.name, usage.detail),
        usage.type.dtype.name,
        f"{usage.least:.3g} to {usage.most:.3g}",
        f"{usage.scale:.3g}",
    ]
    if usage.low > usage.high:
        return [*stored, "", "", ""]
    start, end = ((x - usage.least) / (usage.most - usage.least) for x in (usage.low, usage.high))
    is_notable = usage.limited >= _NOTABLE_SHARE
    limited = f"{usage.limited:.2%}" if usage.limited >= 1e-4 else "under 0.01%"
    return [
        *stored,
        f"{usage.low:.3g} to {usage.high:.3g}",
        bar(start, end, "fair" if is_notable else "after", f"{usage.used:.0%}"),
        tag("span", limited, kind="badge fair" * is_notable) if usage.at_limit else "none",
    ]
