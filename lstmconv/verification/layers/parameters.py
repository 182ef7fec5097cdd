"""Pair the layers of two models, and compare every element of their parameters."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.executor import stored
from lstmconv.ir import F16, Array, Inputs, Model, Node, Value, transform
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.result import Agreement

_KINDS = {
    ops.Dense: "dense",
    ops.Weighted: "conv",
    ops.MatMul: "matmul",
    ops.Gather: "embedding",
    ops.LayerNorm: "norm",
}
_CLIPS = ("cell_clip", "projection_clip", "gate_clip")
_FLOAT32_ERROR, _FLOAT16_ERROR = 2**-21, 2**-10
_MAX_STEPS = 2.5
"""A quantizer may round a weight the wrong way, to make up for its neighbours."""
_SAMPLES = 64
_SIMILAR_SHARE = 0.1
_PERCENTILES = (0, 25, 50, 75, 100)
_SIGNIFICANT_SHARE = 1e-3


@dataclass(frozen=True, eq=False)
class Layer:
    """A node with learned parameters."""

    name: str
    node: Node[Any]
    parameters: Mapping[int, Value]
    """The keys are positions among the node's inputs."""

    @property
    def key(self) -> object:
        """Return a key that layers must share to be paired. Axes of size 1 are ignored."""
        position, first = next(iter(self.parameters.items()))
        return position, len(self.node.outputs), tuple(n for n in first.shape if n != 1)

    def real(self, position: int) -> Array:
        data = ops.real_data(self.parameters[position])
        assert data is not None
        return data

    @cached_property
    def sample(self) -> Array:
        first = self.real(next(iter(self.parameters)))
        return np.asarray(np.nan_to_num(first.flat[:: first.size // _SAMPLES | 1]), float)


def layers_of(model: Model) -> list[Layer]:
    """Return the layers in execution order. Nodes that share all parameters count as one."""
    names = {node: node.origin.layer for node in model.graph.find(ops.Recurrent)}
    counts: Counter[str] = Counter()
    layers: dict[object, Layer] = {}
    for node in model.graph.walk():
        op = unwrapped(node.op)
        kind = next((name for base, name in _KINDS.items() if isinstance(op, base)), None)
        parameters = {k: v for k, v in enumerate(node.inputs) if v and _is_learned(v)}
        if (kind or node in names) and parameters and (*parameters.values(),) not in layers:
            name = names.get(node) or f"{kind}{counts[str(kind)]}"
            counts[str(kind)] += 1
            layers[*parameters.values(),] = Layer(name, node, parameters)
    return list(layers.values())


def _is_learned(value: Value) -> bool:
    is_real = value.type.is_float or value.type.quantization
    return bool(is_real and value.type.size and ops.is_constant(value))


@dataclass(frozen=True, eq=False)
class LayerPair:
    ours: Layer
    theirs: Layer | None

    @cached_property
    def _agreements(self) -> dict[int, Agreement]:
        assert self.theirs
        positions = {*self.ours.parameters, *self.theirs.parameters}
        return {k: self._compare(k)[0] for k in positions}

    @property
    def agreement(self) -> Agreement:
        if not self.theirs:
            return "unpaired"
        found = set(self._agreements.values())
        return "different" if "different" in found else "rounded" if "rounded" in found else "equal"

    def changes(self, rng: np.random.Generator | None = None) -> dict[Value, Array]:
        """Return our parameters that differ significantly, with the other model's values put in.

        With `rng`, each of those values is moved as if it had been rounded in another direction.
        """
        assert self.theirs
        found = {}
        for position, value in self.ours.parameters.items():
            a = self.ours.real(position)
            b = self._their_data(position) if self._agreements[position] == "different" else None
            if b is not None and distance(a, b).max() > _SIGNIFICANT_SHARE * np.nanmax(np.abs(a)):
                if rng and (stored_value := self.theirs.parameters.get(position)):
                    b = b + rng.choice([-0.2, 0.2], b.shape) * _rounding_error(stored_value, b)
                found[value] = np.where(self._compare(position)[1] > 0, b, a)
        return found

    def differing_rows(self) -> Array:
        """Return the rows of the first parameter that differ, worst first."""
        excess = self._compare(next(iter(self.ours.parameters)))[1]
        rows = excess.reshape(len(excess), -1).max(1)
        return np.argsort(-rows, kind="stable")[: np.count_nonzero(rows > 0)]

    @property
    def lost_clips(self) -> list[str]:
        """Name our clips that the other layer lacks, unless the cell state cannot reach them."""
        op = self.ours.node.op
        if not self.theirs or not isinstance(op, ops.Recurrent):
            return []
        o, other = ops.operands_of(self.ours.node), self.theirs.node.op
        steps = op.extents(o).steps
        largest = {"cell_clip": steps if isinstance(steps, int) and not o.c else np.inf}
        clips = {name: getattr(op, name, None) for name in _CLIPS if not getattr(other, name, None)}
        return [name for name, clip in clips.items() if clip and clip < largest.get(name, np.inf)]

    def _their_data(self, position: int) -> Array | None:
        """Return their parameter in our shape: zeros if it is absent, None if it does not fit."""
        assert self.theirs
        shape = self.ours.parameters[position].type.static_shape
        if position not in self.theirs.parameters:
            return np.zeros(shape, np.float32)
        data = self.theirs.real(position)
        return data.reshape(shape) if data.size == np.prod(shape) else None

    def _compare(self, position: int) -> tuple[Agreement, Array]:
        """Compare one parameter. Also return how far each element's error exceeds rounding."""
        assert self.theirs
        no_excess = np.zeros(1)
        if position not in self.ours.parameters:
            return "different" if self.theirs.real(position).any() else "equal", no_excess
        a, b = self.ours.real(position), self._their_data(position)
        if b is None or np.array_equal(a, b, equal_nan=True):
            return "different" if b is None else "equal", no_excess
        error = np.where(np.isnan(a) & np.isnan(b), 0, distance(a.astype(np.float32), b))
        a = np.nan_to_num(a, posinf=0, neginf=0)
        if (error <= _FLOAT32_ERROR * np.abs(a)).all():
            return "equal", no_excess
        sides = self.ours.parameters[position], self.theirs.parameters.get(position)
        excess = error - sum(_rounding_error(value, a) for value in sides if value)
        return "different" if (excess > 0).any() else "rounded", excess


def _rounding_error(value: Value, data: Array) -> Array:
    """Return the largest error that the parameter's storage type can add to `data`."""
    stored_value = value.producer.input if value.producer else value
    if q := stored_value.type.quantization:
        steps = np.broadcast_to(q.arrays(stored_value.rank)[0], stored_value.type.static_shape)
        return np.asarray(_MAX_STEPS * steps.reshape(data.shape))
    share, least = (_FLOAT16_ERROR, 2**-24) if stored_value.dtype == F16 else (_FLOAT32_ERROR, 0)
    sizes = np.abs(data)
    return np.asarray(share * (sizes + np.median(sizes)) + least)


def paired(ours: Sequence[Layer], theirs: Sequence[Layer]) -> list[LayerPair]:
    """Pair the layers with similar parameters first, and then the rest of each shape in order."""
    unpaired: defaultdict[object, list[Layer]] = defaultdict(list)
    for layer in theirs:
        unpaired[layer.key].append(layer)
    partners: dict[Layer, Layer] = {}
    for layer in ours:
        gaps = {each: np.linalg.norm(each.sample - layer.sample) for each in unpaired[layer.key]}
        nearest = min(gaps, key=gaps.__getitem__, default=None)
        if nearest and gaps[nearest] <= _SIMILAR_SHARE * np.linalg.norm(layer.sample):
            partners[layer] = nearest
            unpaired[layer.key].remove(nearest)
    for layer in ours:
        if layer not in partners and unpaired[layer.key]:
            partners[layer] = unpaired[layer.key].pop(0)
    return [LayerPair(layer, partners.get(layer)) for layer in ours]


def have_same_constants(ours: Model, theirs: Model, is_coarse: bool) -> bool:
    """Return whether each of our arithmetic constants is in theirs, maybe negated or inverted."""

    def magnitudes(model: Model) -> Iterator[Array]:
        nodes = (n for n in model.graph.walk() if isinstance(unwrapped(n.op), ops.Binary))
        for value in {value for node in nodes for value in node.operands if _is_learned(value)}:
            yield np.unique(np.abs(np.nan_to_num(np.asarray(ops.real_data(value), float))))

    def is_near(a: Array, b: Array) -> bool:
        if is_coarse:  # rounding merges numbers
            first, second = np.percentile(a, _PERCENTILES), np.percentile(b, _PERCENTILES)
            return bool(np.allclose(first, second, 0.02, a[-1] / 100))
        return a.shape == b.shape and np.allclose(a, b, 2 * _FLOAT32_ERROR, 0)

    offered = {each.tobytes(): each for each in magnitudes(theirs)}
    with np.errstate(all="ignore"):
        return all(
            a.tobytes() in offered
            or any(is_near(a, b) or is_near(a, 1 / b[::-1]) for b in offered.values())
            for a in magnitudes(ours)
        )


def with_changes(
    model: Model, numbers: Mapping[Value, Array], unclipped: Mapping[Node[Any], list[str]] = {}
) -> Model:
    """Return the model with new real values in some parameters, and without some clips."""
    new = {old: Value(old.type, stored(data, old.type)) for old, data in numbers.items()}

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if (node not in unclipped and new.keys().isdisjoint(node.operands)) or node.op.graphs:
            return None
        op = replace(node.op, **dict.fromkeys(unclipped.get(node, ())))
        given = (new.get(old, value) if old else None for old, value in zip(node.inputs, inputs))
        return op.apply(*given)  # type: ignore[no-any-return]

    return model.with_graph(transform(model.graph, visit))
