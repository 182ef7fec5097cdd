"""Running the float model on the user's samples, to see what its tensors hold."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops, progress
from lstmconv.executor import Executor, bind_sizes, checked_inputs, with_initial_state
from lstmconv.ir import Array, Bindings, Environment, Graph, Model, Node, Value
from lstmconv.ir.interpret import interpret
from lstmconv.passes.quantize.cell_range import CellRanges, saturable_cells
from lstmconv.passes.quantize.scales import Moments, Range

Feed = dict[str, Array]
MASKED = -1e4
"""Masks hold this number or a lower one, even after a converter has narrowed them to float16."""

_WIDEST_MOMENTS = 1024
_BLOCKS = 8
_SMALL, _MAX_WAITING = 4096, 32
_MAX_CELL_STEPS = 20_000
"""Over all layers, about this many steps are run again in ordinary ops."""
_MIN_CELL_CALLS = 40
_MAX_CELL_BYTES = 1 << 26


class _CellCall(NamedTuple):
    arrays: Sequence[Array | None]
    sizes: Bindings


class Statistics:
    """The ranges that calibration saw. The keys are values, and (node, name) inside an op."""

    def __init__(
        self, model: Model, runs: Sequence[Sequence[Feed]], in_loops: bool, fuses_cells: bool
    ) -> None:
        """State is carried through each run of calls, and starts afresh with the next.

        With `in_loops`, the values inside loops are seen too. With `fuses_cells`, a GRU or an
        RNN may stay one operator, so what its matrices multiply is seen now.
        """
        self._fuses_cells = fuses_cells
        self.ranges: dict[Hashable, Range] = defaultdict(Range)
        self.masked: set[Hashable] = set()
        """These held minus infinity, which their ranges leave out."""
        self.least_peaks: dict[Node[Any], float] = {}
        """For each softmax, this is the lowest of its rows' maxima."""
        self.cell_ranges = {node: CellRanges() for node in saturable_cells(model)}
        self._moments: dict[Hashable, Moments] = {}
        self._given: dict[Hashable, Moments | None] = {}
        self._waiting: dict[tuple[Any, Hashable], list[Array]] = defaultdict(list)
        self._contents = cache(_contents)
        self._cell_calls: dict[Node[Any], list[_CellCall]] = defaultdict(list)
        self._cell_steps = self._cell_bytes = 0
        self._block: dict[Hashable, Range] = {}
        self._sizes: Bindings | None = None
        """These are the sizes of the present call, if the inputs of its cells are to be kept."""
        self._measure(self._calls(model, runs, in_loops), sum(map(len, runs)))
        for held, (before, after) in zip(model.states, model.state_values):
            self.ranges[before] = Range.of(held.initial) | self.ranges[after]

    def range(self, value: Value) -> Range:
        data = ops.known_data(value)
        return self.ranges[value] if data is None else Range.of(data)

    def moments(self, matrix: Value) -> Moments | None:
        """Give the moments of all rows that a matrix multiplied, so that it is rounded once.

        They stay as they were first given, even if a layer that shares the matrix is lowered later.
        """
        key = self._contents(matrix)
        return self._given.setdefault(key, self._moments.get(key))

    def add_lowered(self, node: Node[Any], graph: Graph) -> None:
        """See the values of a graph that computes a recurrent node from its operands."""

        def replayed() -> Iterator[None]:
            for arrays, sizes in progress.track(calls, f"Calibrating {node.place}"):
                given = dict(zip(node.inputs, arrays))
                inputs: list[Any] = [given[value] for value in graph.inputs]
                with np.errstate(all="ignore"):
                    environment = Environment(sizes, observe_nested=self._observe)
                    interpret(graph, inputs, environment, self._observe)
                yield

        calls = self._cell_calls[node]
        self._measure(replayed(), len(calls))

    def _calls(
        self, model: Model, runs: Sequence[Sequence[Feed]], in_loops: bool
    ) -> Iterator[None]:
        """Run the model, and yield after each call."""
        environment = Environment(observe_nested=self._observe if in_loops else None)
        execute, pairs = Executor(model, self._observe, environment), model.state_pairs
        feeds = [(feed, not call) for run in runs for call, feed in enumerate(run)]
        state: Feed = {}
        stride = 1
        for number, (feed, is_first) in enumerate(progress.track(feeds, "Calibrating")):
            if is_first:
                execute.reset()
                state = {}
            given = with_initial_state(model, state | feed)
            arrays = checked_inputs(model, given)
            for value, array in zip(model.input_values, arrays):
                self._see(value, array)
            self._sizes = None if number % stride else bind_sizes(model, arrays)
            results = execute(given)
            state = {model.inputs[i].name: results[model.outputs[o].name] for i, o in pairs.items()}
            if not number:
                share = max(self._cell_steps / _MAX_CELL_STEPS, self._cell_bytes / _MAX_CELL_BYTES)
                stride = max(1, min(math.ceil(share * len(feeds)), len(feeds) // _MIN_CELL_CALLS))
            yield

    def _measure(self, calls: Iterable[None], count: int) -> None:
        """Estimate the range of each value that these calls show, from blocks of the calls."""
        blocks: list[dict[Hashable, Range]] = []
        remaining, parts = iter(calls), min(_BLOCKS, count)
        for k in range(parts):
            self._block = defaultdict(Range)
            blocks.append(self._block)
            size = count * (k + 1) // parts - count * k // parts
            for _ in itertools.islice(remaining, size if k + 1 < parts else None):
                if max(map(len, self._waiting.values()), default=0) > _MAX_WAITING:
                    self._flush()
            self._flush()
        for key in {key for block in blocks for key in block}:
            self.ranges[key] = Range.expected([block[key] for block in blocks], count)

    def _observe(self, node: Node[Any], inputs: Sequence[Any], outputs: Sequence[Array]) -> None:
        for value, array in zip(node.outputs, outputs):
            self._see(value, array)
        if isinstance(node.op, ops.Recurrent) and self._sizes is not None:
            self._cell_calls[node].append(_CellCall(inputs, self._sizes))
            self._cell_steps += inputs[0].shape[node.op.time_axis]
            self._cell_bytes += inputs[0].nbytes
        if type(node.op) is ops.Lstm:
            self._look_inside(node, node.op.name(inputs))
        elif isinstance(node.op, ops.Recurrent) and self._fuses_cells:
            self._correlate(ops.operands_of(node).weights, inputs[0])
            self._correlate(ops.operands_of(node).recurrent, outputs[0])
        elif isinstance(node.op, ops.Dense):
            self._correlate(node.operands[1:2], inputs[0])
        elif isinstance(node.op, ops.Softmax):
            peaks = inputs[0].max(node.op.axis)
            earlier = self.least_peaks.get(node, math.inf)
            self.least_peaks[node] = float(peaks.min(initial=earlier, where=peaks > MASKED / 2))

    def _look_inside(self, node: Node[ops.Lstm], o: ops.Operands[Array]) -> None:
        seen: dict[str, list[Array]] = defaultdict(list)
        y, _, _ = node.op.walk(o, node.op.stepper(o, lambda name, x: seen[name].append(x)))
        for name, steps in seen.items():
            self._see((node, name), np.array(steps))
        if seen and node in self.cell_ranges:
            self.cell_ranges[node].follow(o.c, seen["c"], seen["kept"])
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
        """Small arrays wait for others of their kind, as using many at once is faster."""
        if rows.size > _SMALL:
            use(key, rows)
        else:
            self._waiting[use, key].append(rows)

    def _flush(self) -> None:
        while self._waiting:
            (use, key), parts = self._waiting.popitem()
            use(key, np.concatenate(parts))

    def _widen(self, key: Hashable, numbers: Array) -> None:
        self._block[key] |= Range.of(numbers)
        if numbers.min(initial=0) == -math.inf:
            self.masked.add(key)

    def _add_moments(self, matrices: Sequence[Value | None], rows: Array) -> None:
        new = Moments.of(rows)
        sums = cache(lambda old: old + new if old else new)
        for key in {self._contents(matrix) for matrix in matrices if matrix}:
            self._moments[key] = sums(self._moments.get(key))


def _contents(matrix: Value) -> Hashable:
    data = ops.known_data(matrix)
    return matrix if data is None else (data.shape, hash(data.tobytes()))
