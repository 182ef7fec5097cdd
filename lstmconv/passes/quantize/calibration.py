"""Running the float model on the user's samples, to see what its tensors hold."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from lstmconv import ops, progress
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError
from lstmconv.executor import Executor, bind_sizes, checked_inputs, with_zeros_for_rest
from lstmconv.hints import worded
from lstmconv.ir import Array, Dim, Environment, Graph, Model, Node, Shape, Value
from lstmconv.ir.interpret import interpret
from lstmconv.ops.quantization import real_values
from lstmconv.passes.quantize.scales import Moments, Range

Feed = dict[str, Array]
Pairs = Sequence[tuple[int, int]]
"""The positions of each state input, and of the output that feeds it."""

_WIDEST_MOMENTS = 1024
_MIN_SAMPLES_TO_SPLIT = 10
_HELD_OUT = 5
"""One sample in this many."""
_BLOCKS = 8
_SMALL = 4096


def layout(model: Model, state: Collection[int] = ()) -> str:
    """The arrays that are expected, in words."""
    parts = [
        f"{port.name!r} of shape [{', '.join(map(str, ('N', *value.shape)))}]"
        + (" (or leave it out, to carry the state)" if index in state else "")
        for index, (port, value) in enumerate(zip(model.inputs, model.input_values))
    ]
    holder = worded(library="a dict", shell="an .npz file")
    return f"{holder} of N samples, with {', '.join(parts)}; N may replace a batch of 1"


def as_real(model: Model, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Integers that are given for a quantized input are its stored numbers."""
    real = dict(arrays)
    for port, value in zip(model.inputs, model.input_values):
        for name in filter(port.answers_to, arrays):
            if value.type.quantization and (array := np.asarray(arrays[name])).dtype.kind in "iu":
                real[name] = real_values(array, value.type.quantization)
    return real


def samples(model: Model, arrays: Mapping[str, Any], pairs: Pairs = ()) -> list[Feed]:
    """A checked feed for each sample. It lacks the state inputs that `arrays` leaves out."""
    try:
        return _samples(model, arrays, {index for index, _ in pairs})
    except UsageError as error:
        why = error.problems[0].why
        raise UsageError(why, hint=layout(model, dict(pairs))) from error


def split(count: int, streams: bool, diagnostics: Diagnostics) -> tuple[list[int], list[int]]:
    """The samples to calibrate on, and those to judge the result on: the end, of a stream."""
    everything = list(range(count))
    if count < _MIN_SAMPLES_TO_SPLIT:
        text = (
            f"calibration has fewer than {_MIN_SAMPLES_TO_SPLIT} samples, so none is held out to "
            "judge the result on"
        )
        diagnostics.note("few-samples", text)
        return everything, everything
    order = everything if streams else np.random.default_rng(0).permutation(count).tolist()
    spared = sorted(order[-(count // _HELD_OUT) :])
    return sorted(set(everything) - set(spared)), spared


def _samples(model: Model, arrays: Mapping[str, Any], carried: set[int]) -> list[Feed]:
    stacks, batches = {}, batch_sizes(model)
    for index, (port, value) in enumerate(zip(model.inputs, model.input_values)):
        if name := next(filter(port.answers_to, arrays), None):
            stacks[port.name] = _stack(name, np.asarray(arrays[name]), value, batches)
        elif index not in carried:
            found = ", ".join(map(repr, arrays)) or "no arrays"
            raise UsageError(f"there is no array named {port.name!r}; found {found}")
    counts = {name: len(stack) for name, stack in stacks.items()}
    if len(set(counts.values())) != 1:
        raise UsageError(f"the arrays must hold equally many samples, not {counts}")
    feeds = [dict(zip(stacks, sample)) for sample in zip(*stacks.values())]
    bind_sizes(model, checked_inputs(model, with_zeros_for_rest(model, feeds[0])))
    return feeds


def _stack(name: str, array: Array, value: Value, batches: Collection[Dim]) -> Array:
    if not array.ndim or not array.size:
        raise UsageError(f"{name!r} holds no samples")
    if array.dtype.kind not in "biuf" or not np.all(np.isfinite(array)):
        raise UsageError(f"{name!r} holds values that are not finite numbers")
    if value.type.is_float and float(np.abs(array).max()) > float(np.finfo(value.dtype).max):
        raise UsageError(f"{name!r} holds values that are too large for {value.dtype}")
    stack = fitted_stack(array, value.shape, batches)
    if stack is None:
        raise UsageError(f"{name!r} has shape {list(array.shape)}")
    return stack


def batch_sizes(model: Model) -> set[Dim]:
    """The dynamic sizes that recurrent layers take as their batch."""
    layers = model.graph.find(ops.Recurrent)
    sizes = (node.op.extents(ops.operands_of(node)).batch for node in layers)
    return {size for size in sizes if not isinstance(size, int)}


def fitted_stack(array: Array, shape: Shape, batches: Collection[Dim]) -> Array | None:
    """Samples of this shape along a first axis, which may stand in for an axis of size 1.

    That axis is one of the `batches`, before it is any other dynamic one such as time.
    """
    candidates = [array.shape[1:]] if array.ndim else []
    if array.ndim == len(shape):
        axes = sorted(range(array.ndim), key=lambda k: shape[k] not in batches)
        candidates = [(*array.shape[1 : k + 1], 1, *array.shape[k + 1 :]) for k in axes]
    for sizes in candidates:
        pairs = zip(shape, sizes)
        if len(sizes) == len(shape) and all(a == b or not isinstance(a, int) for a, b in pairs):
            return array.reshape(len(array), *sizes)
    return None


class Statistics:
    """What calibration saw: of each value, and under (node, name) of the insides of ops."""

    def __init__(
        self,
        model: Model,
        runs: Sequence[Sequence[Feed]],
        pairs: Pairs,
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
        """For each softmax, the lowest of its rows' maxima."""
        execute = Executor(model, self._observe, self._environment)
        state: Feed = {}
        self._blocks: list[dict[Hashable, Range]] = []
        feeds = [(feed, not call) for run in runs for call, feed in enumerate(run)]
        for number, (feed, is_first) in enumerate(progress.track(feeds, "Calibrating")):
            if is_first:
                execute.reset()
                state = {}
            if len(self._blocks) * len(feeds) <= number * min(_BLOCKS, len(feeds)):
                self._blocks.append(defaultdict(Range))
            given = with_zeros_for_rest(model, state | feed)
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
        """Of the rows that it multiplied, wherever it is used, so that it is rounded only once."""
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
