"""Runs two models on some probes, to find the values of theirs that agree with values of ours."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.errors import Error
from lstmconv.executor import bind_sizes, real
from lstmconv.ir import Array, Dim, Environment, Graph, Node, Symbol, Value, dims
from lstmconv.ir.interpret import interpret
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.outputs import Outputs
from lstmconv.verification.runner import execute

_MAX_PERMUTED_AXES = 5
_NEAR = 0.3
_STEPPED = ("floor", "ceil", "round", "sign", "floor_div")
_LARGEST = 1e6
"""Masks hold huge numbers, which are clipped to this so that they do not drown the others."""


class Pair(NamedTuple):
    """Two values that should hold the same elements, in the same order once ours is transposed."""

    ours: Value
    theirs: Value
    perm: tuple[int, ...] | None = None

    def transposed(self, ours: Array) -> Array:
        return ours.transpose(self.perm) if self.perm else ours


def watch(
    pairing: Pairing, side: int, probe: Probe, values: Collection[Value] = ()
) -> tuple[Outputs | str, dict[Value, list[Array]]]:
    """Run the reference (side 0) or the other model (1), and record these values' real numbers."""
    seen: dict[Value, list[Array]] = {value: [] for value in values}
    observed: dict[Value, Array] = {}

    def observe(node: Node[Any], arrays: Sequence[Any], results: Sequence[Array]) -> None:
        for value, array in zip((*node.inputs, *node.outputs), (*arrays, *results)):
            if value and value in seen and observed.get(value) is not array:
                observed[value] = array
                seen[value].append(real(array, value.type))

    model = (pairing.reference, pairing.other)[side]
    sequence = (pairing.reference_calls, pairing.other_calls)[side](probe)
    results = execute(model, sequence, observe, observe_nested=observe)
    return results if isinstance(results, str) else pairing.results(results, side), seen


class Recording:
    """Holds every value of both models on one probe, those in loops and in both branches too."""

    def __init__(self, pairing: Pairing, probe: Probe, trips: int = 2) -> None:
        """A loop is recorded on the last of its first `trips`, whose state is not all zeros."""
        self._trips = trips
        self.arrays: dict[Value, Array] = {}
        self.sizes: dict[Symbol, Dim] = {}
        sequences = pairing.reference_calls(probe), pairing.other_calls(probe)
        for model, sequence in zip((pairing.reference, pairing.other), sequences):
            self.sizes |= bind_sizes(model, sequence["calls"][0])
            self._keep(model.input_values, sequence["calls"][-1])
            execute(model, sequence, self._observe)

    def _observe(self, node: Node[Any], arguments: Sequence[Any], results: Sequence[Array]) -> None:
        self._keep((*node.inputs, *node.outputs), (*arguments, *results))
        if isinstance(op := node.op, ops.Loop):
            state, outer = arguments[: op.carried], arguments[op.carried :]
            for trip in range(min(max(dims.estimate(op.trips or 2, self.sizes), 1), self._trips)):
                self.sizes[op.counter] = trip
                state = self._run(op.body, [*state, *outer])[: op.carried] or state
        for branch in op.graphs if isinstance(op, ops.If) else ():
            self._run(branch, arguments[1:])

    def _run(self, body: Graph, arguments: Sequence[Array]) -> list[Array]:
        self._keep(body.inputs, arguments)
        with suppress(Error):  # a branch need not work where it is not taken
            return interpret(body, arguments, Environment(dict(self.sizes)), self._observe)
        return []

    def _keep(self, values: Sequence[Value | None], arrays: Sequence[Any]) -> None:
        for value, array in ((v, a) for v, a in zip(values, arrays) if v and v.data is None):
            self.arrays[value] = array
            for symbol in value.defines:
                axis = symbol.definition.axis
                self.sizes[symbol] = int(array) if axis is None else array.shape[axis]


class Simulation:
    def __init__(self, pairing: Pairing, recordings: Sequence[Recording], max_error: float) -> None:
        """Two values agree if their error is at most the share `max_error` of their variation."""
        self._pairing, self._recordings, self._max_error = pairing, recordings, max_error

    def disagree(self, pair: Pair) -> bool:
        return self._error(pair) > self._max_error

    def _error(self, pair: Pair) -> float:
        errors = [0.0]
        for recording in self._recordings:
            a, b = recording.arrays.get(pair.ours), recording.arrays.get(pair.theirs)
            if a is not None and b is not None:
                errors.append(_relative_error(pair.transposed(a), b))
        return max(errors)

    @cached_property
    def cut_points(self) -> dict[Value, Pair]:
        """Map values of either model to the pair in which they agree with one of the other.

        Of several values that agree, the earliest is taken, so that a region holds whatever only
        happens to change nothing on the probes.
        """
        by_size: defaultdict[int, list[tuple[Value, float]]] = defaultdict(list)
        for a, size, norm in self._candidates(self._pairing.reference.graph):
            by_size[size].append((a, norm))
        errors = {
            pair: error
            for b, size, norm in self._candidates(self._pairing.other.graph)
            for a, own_norm in by_size[size]
            if abs(own_norm - norm) <= 2 * self._max_error * norm
            for pair, error in itertools.islice(self._layouts(a, b, self._max_error), 1)
        }
        least: dict[Value, float] = {}
        for pair, error in sorted(errors.items(), key=lambda item: -item[1]):
            least[pair.ours] = least[pair.theirs] = error
        found: dict[Value, Pair] = {}
        taken: set[Value] = set()
        for pair in sorted(errors, key=lambda pair: (pair.ours.serial, pair.theirs.serial)):
            if errors[pair] <= 2 * min(least[pair.ours], least[pair.theirs]) + 2**-20:
                found |= dict.fromkeys(pair[:2], pair) if taken.isdisjoint(pair[:2]) else {}
                taken.update(pair[:2])
        for pair in self._near_pairs(taken):
            found |= dict.fromkeys(pair[:2], pair) if found.keys().isdisjoint(pair[:2]) else {}
        return found

    def _near_pairs(self, taken: set[Value]) -> list[Pair]:
        """Pair values that only nearly agree, if they are state or go into an op that hides it."""
        arrays = self._recordings[0].arrays

        def candidates(graph: Graph) -> Iterator[tuple[Value, object]]:
            kinds: list[tuple[Value, object]] = [(v, "state") for v in _parameters(graph)]
            for node in (each for each in graph.walk() if is_stepped(each) or saturates(each)):
                kinds += ((v, type(node.op)) for v in node.operands if v.producer and _is_free(v))
            return ((v, kind) for v, kind in kinds if v in arrays and v not in taken)

        ours, theirs = map(candidates, (self._pairing.reference.graph, self._pairing.other.graph))
        near = {
            pair: error
            for (a, kind), (b, their_kind) in itertools.product(ours, theirs)
            if kind == their_kind and arrays[a].size == arrays[b].size
            for pair, error in self._layouts(a, b, _NEAR)
        }
        return sorted(near, key=near.__getitem__)

    def _candidates(self, graph: Graph) -> Iterator[tuple[Value, int, float]]:
        """Yield the values that could hold any numbers, with their sizes and norms."""
        free = set(_parameters(graph))
        for node in graph.walk():
            free.update(() if free.isdisjoint(node.operands) else node.outputs)
        arrays = self._recordings[0].arrays
        for value in sorted(free & arrays.keys(), key=lambda value: value.serial):
            x = _numbers(arrays[value])
            if not value.producer or (x.any() and (x.size == 1 or np.ptp(x)) and _is_free(value)):
                yield value, x.size, float(np.linalg.norm(x))

    def _layouts(self, a: Value, b: Value, max_error: float) -> Iterator[tuple[Pair, float]]:
        axes = [axis for axis, dim in enumerate(a.shape) if dim != 1]
        single = [axis for axis in range(a.rank) if axis not in axes]
        for order in itertools.permutations(axes) if len(axes) <= _MAX_PERMUTED_AXES else [axes]:
            pair = Pair(a, b, None if list(order) == axes else (*single, *order))
            if (error := self._error(pair)) <= max_error:
                yield pair, error


def _parameters(graph: Graph) -> list[Value]:
    loops = (node.op for node in graph.find(ops.Loop))
    return [*graph.inputs, *(value for op in loops for value in op.body.inputs[: op.carried])]


def is_stepped(node: Node[Any]) -> bool:
    """Say whether a node turns floats into few values, so that a small change seldom shows."""
    takes_floats = (
        bool(node.operands) and node.data_operands[0].type.is_float and not node.op.graphs
    )
    return takes_floats and (node.op.variant in _STEPPED or not node.outputs[-1].type.is_float)


def saturates(node: Node[Any]) -> bool:
    return isinstance(node.op, ops.Softmax | ops.Clip) or node.op in (ops.sigmoid, ops.tanh)


def _is_free(value: Value) -> bool:
    """Computed indices, masks, repeats and padding obey rules that free inputs would break."""
    assert value.producer
    has_pattern = isinstance(value.producer.op, ops.Pad | ops.Broadcast | ops.Tile | ops.Cast)
    has_own_size = dims.depends_on_data(*value.shape) or any(map(dims.is_counted, value.shape))
    return value.type.is_float and not has_pattern and not has_own_size


def _numbers(array: Array) -> Array:
    x = array.ravel().astype(float)
    return np.fmax(np.fmin(x, _LARGEST), -_LARGEST) if array.dtype.kind == "f" else x


def _relative_error(a: Array, b: Array) -> float:
    """Compare two arrays in row-major order. The error is a share of the first's variation."""
    if a.size != b.size:
        return math.inf
    x, y = _numbers(a), _numbers(b)
    if not (error := float(np.linalg.norm(x - y))):
        return 0
    signal = max(np.linalg.norm(x - x.mean()) or np.linalg.norm(x), 2**-11 * np.linalg.norm(x))
    return error / float(signal) if signal and "f" in a.dtype.kind + b.dtype.kind else math.inf
