"""Running the float model on the user's samples, to see what its tensors hold."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from lstmconv import ops, progress
from lstmconv.executor import Executor, checked_inputs, with_initial_state
from lstmconv.ir import Array, Environment, Graph, Model, Node, Value
from lstmconv.ir.interpret import interpret
from lstmconv.passes.quantize.scales import Moments, Range

Feed = dict[str, Array]

_WIDEST_MOMENTS = 1024
_BLOCKS = 8
_SMALL = 4096


class Statistics:
    """The ranges that calibration saw. The keys are values, and (node, name) inside an op."""

    def __init__(
        self,
        model: Model,
        runs: Sequence[Sequence[Feed]],
        lowered: Mapping[Node[Any], Graph] | None = None,
    ) -> None:
        """State is carried through each run of calls, and starts afresh with the next.

        With `lowered`, the values inside loops are seen too, and those of each such cell's graph.
        """
        self.lowered = lowered or {}
        self._environment = Environment(observe_nested=None if lowered is None else self._observe)
        self.ranges: dict[Hashable, Range] = defaultdict(Range)
        self._moments: dict[Hashable, Moments] = {}
        self._waiting: dict[tuple[Any, Hashable], list[Array]] = defaultdict(list)
        self._contents = cache(_contents)
        self.least_peaks: dict[Node[Any], float] = {}
        """For each softmax, this is the lowest of its rows' maxima."""
        execute = Executor(model, self._observe, self._environment)
        state: Feed = {}
        pairs = model.state_pairs.items()
        self._blocks: list[dict[Hashable, Range]] = []
        feeds = [(feed, not call) for run in runs for call, feed in enumerate(run)]
        for number, (feed, is_first) in enumerate(progress.track(feeds, "Calibrating")):
            if is_first:
                execute.reset()
                state = {}
            if len(self._blocks) * len(feeds) <= number * min(_BLOCKS, len(feeds)):
                self._blocks.append(defaultdict(Range))
            given = with_initial_state(model, state | feed)
            for value, array in zip(model.input_values, checked_inputs(model, given)):
                self._see(value, array)
            results = execute(given)
            while self._waiting:
                (use, key), parts = self._waiting.popitem()
                use(key, np.concatenate(parts))
            state = {model.inputs[i].name: results[model.outputs[o].name] for i, o in pairs}
        for key in {key for block in self._blocks for key in block}:
            self.ranges[key] = Range.expected([block[key] for block in self._blocks], len(feeds))
        for held, (before, after) in zip(model.states, model.state_values):
            self.ranges[before] = Range.of(held.initial) | self.ranges[after]

    def range(self, value: Value) -> Range:
        data = ops.known_data(value)
        return self.ranges[value] if data is None else Range.of(data)

    def moments(self, matrix: Value) -> Moments | None:
        """Give the moments of all rows that a matrix multiplied, so that it is rounded once."""
        return self._moments.get(self._contents(matrix))

    def _observe(self, node: Node[Any], inputs: Sequence[Any], outputs: Sequence[Array]) -> None:
        for value, array in zip(node.outputs, outputs):
            self._see(value, array)
        if graph := self.lowered.get(node):
            given = dict(zip(node.inputs, inputs))
            interpret(graph, [given[v] for v in graph.inputs], self._environment, self._observe)
        if type(node.op) is ops.Lstm:
            self._look_inside(node, node.op.name(inputs))
        elif isinstance(node.op, ops.Dense):
            self._correlate(node.operands[1:2], inputs[0])
        elif isinstance(node.op, ops.Softmax):
            peak = float(inputs[0].max(node.op.axis).min())
            self.least_peaks[node] = min(self.least_peaks.get(node, peak), peak)

    def _look_inside(self, node: Node[ops.Lstm], o: ops.Operands[Array]) -> None:
        seen: dict[str, list[Array]] = defaultdict(list)
        y, _, _ = node.op.walk(o, node.op.stepper(o, lambda name, x: seen[name].append(x)))
        for name, steps in seen.items():
            self._see((node, name), np.array(steps))
        matrices = ops.operands_of(node)
        self._correlate(matrices.weights, o.x)
        self._correlate(matrices.recurrent, y)
        if o.projection is not None:
            self._correlate([matrices.projection], np.array(seen["m"]))

    def _see(self, key: Hashable, array: Array) -> None:
        if array.dtype.kind == "f":
            self._gather(self._widen, key, array.reshape(-1))

    def _correlate(self, matrices: Sequence[Value | None], x: Array) -> None:
        if x.shape[-1] <= _WIDEST_MOMENTS:
            self._gather(self._add_moments, tuple(matrices), x.reshape(-1, x.shape[-1]))

    def _gather(self, use: Callable[[Any, Array], None], key: Hashable, rows: Array) -> None:
        """The small arrays of a loop's trips wait for the end of the call, and are used at once."""
        if rows.size > _SMALL:
            use(key, rows)
        else:
            self._waiting[use, key].append(rows)

    def _widen(self, key: Hashable, numbers: Array) -> None:
        self._blocks[-1][key] |= Range.of(numbers)

    def _add_moments(self, matrices: Sequence[Value | None], rows: Array) -> None:
        new = Moments.of(rows)
        sums = cache(lambda old: old + new if old else new)
        for key in {self._contents(matrix) for matrix in matrices if matrix}:
            self._moments[key] = sums(self._moments.get(key))


def _contents(matrix: Value) -> Hashable:
    data = ops.known_data(matrix)
    return matrix if data is None else (data.shape, hash(data.tobytes()))
