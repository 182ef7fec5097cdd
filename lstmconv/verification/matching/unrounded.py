"""Brings two models to one form for matching: in real numbers, and with the same sizes."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import (
    F16,
    F32,
    Array,
    Dim,
    Environment,
    Graph,
    Inputs,
    Model,
    Node,
    Op,
    Origin,
    Symbol,
    TensorType,
    Value,
    constant,
    dims,
    replay,
    transform,
)
from lstmconv.ops.quantized import IntegerLstm, Lstm16x8
from lstmconv.ops.recurrent import present
from lstmconv.passes.axes.resize import bound
from lstmconv.passes.quantize import dequantized
from lstmconv.passes.quantize.calibration import MASKED
from lstmconv.passes.quantize.needs import HIGHEST_MASK, HIGHEST_SATURATED_MASK
from lstmconv.passes.quantize.scales import MAX_COMPENSATION
from lstmconv.passes.recover import recover
from lstmconv.passes.retype import retype
from lstmconv.passes.simplify import simplify
from lstmconv.passes.state.modes import stateless
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.compare.ports import Match
from lstmconv.verification.inputs.domains import span_of
from lstmconv.verification.inputs.sizing import number

FLOAT32_ERROR, _FLOAT16_ERROR, _INT8_ERROR = 2**-21, 2**-10, 2**-7
_MAX_STEPS = MAX_COMPENSATION + 0.5
_SAMPLES = 64
_LARGEST_TERM = 16
_HIGHEST_FILL = -6
"""In 8 bits, a softmax gives nothing to a score that is this far below the best."""


@dataclass(frozen=True)
class Uninterpreted(Op):
    """Gives fixed random results for an operator that the executor lacks, so that the rest runs."""

    original: ops.Opaque

    folds = False
    defines_sizes = True

    @property
    def label(self) -> str:
        return self.original.label

    def infer(self, *inputs: TensorType | None) -> tuple[TensorType, ...]:
        return self.original.infer(*inputs)

    def run(self, node: Node[Any], arrays: Any, env: Environment) -> list[Array]:
        rng = np.random.default_rng(zlib.crc32(self.original.kind.encode()))
        shapes = ([number(dim, env.sizes) for dim in value.shape] for value in node.outputs)
        return [np.asarray(2 * rng.random(s), v.dtype) for s, v in zip(shapes, node.outputs)]


def _uninterpreted(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
    return Uninterpreted(node.op).apply(*inputs) if isinstance(node.op, ops.Opaque) else None


@dataclass
class Unrounded:
    """Two models that compute in real numbers, and how far their constants had been rounded."""

    pairing: Pairing
    precision: float = 0
    """This is the relative error of the coarsest stored type, or 0 if that is float32."""
    errors: dict[Value, Array] = field(default_factory=dict)
    """This bounds the rounding error of each constant that was stored in a coarser type."""
    spans: dict[Origin, tuple[float, float]] = field(default_factory=dict)
    """The results of these nodes are held in integers, which saturate outside this range."""
    cell_ranges: dict[Origin, float] = field(default_factory=dict)
    """The cell of each integer LSTM saturates at this number."""
    restored: set[Value] = field(default_factory=set)
    """These constants of theirs were rounded, and now hold our numbers."""
    noisy: set[Value] = field(default_factory=set)
    """These constants were rounded, and match none of the other model's."""

    @classmethod
    def of(cls, pairing: Pairing, ours: Model, theirs: Model) -> "Unrounded":
        """`ours` and `theirs` are the recovered forms of the paired models."""
        self = cls(pairing)
        for node in (node for model in (ours, theirs) for node in model.graph.walk()):
            rounded = node.input.producer if isinstance(node.op, ops.Quantize) else None
            if span := span_of(node.output.type):
                self.spans |= {each.origin: span for each in (node, rounded) if each}
        nodes = (node for model in (ours, theirs) for node in model.graph.walk())
        cells = (node for node in nodes if isinstance(node.op, IntegerLstm | Lstm16x8))
        self.cell_ranges = {node.origin: node.op.cell_scale * 2**15 for node in cells}
        ours, theirs = (
            self._in_real_numbers(each if pairing.carries else stateless(each), each, sizes)
            for each, sizes in zip((ours, theirs), _shared_sizes(pairing))
        )
        self.pairing = replace(
            pairing,
            reference=ours,
            other=self._with_our_constants(theirs, ours) if self.errors else theirs,
            inputs=_retyped(pairing.inputs, ours.input_values, theirs.input_values),
            outputs=_retyped(pairing.outputs, ours.output_values, theirs.output_values),
        )
        return self

    @property
    def step(self) -> float:
        """Return the share of a value's usual range below which integers show no difference."""
        return self.precision / 2 if self.spans else 0

    @property
    def have_like_ports(self) -> bool:
        """A port of plain integers has no real numbers to match those of a quantized partner."""
        types = [(a.type, b.type) for a, b in self.pairing.inputs + self.pairing.outputs]
        return all(a.is_float == b.is_float and a.quantization == b.quantization for a, b in types)

    def are_equal(self, a: Value, b: Value) -> bool:
        """Say whether two constants are equal, up to their rounding."""
        assert a.data is not None and b.data is not None
        if a.data.squeeze().shape != b.data.squeeze().shape or a.type.is_float != b.type.is_float:
            return False
        return a is b or np.array_equal(a.data, b.data) or bool(self._equal_elements(a, b).all())

    def _equal_elements(self, a: Value, b: Value) -> Array:
        assert a.data is not None and b.data is not None
        x, y = a.data, b.data.reshape(a.data.shape)
        if not a.type.is_float:
            return np.asarray(x == y)
        are_masks = (
            (np.maximum(x, y) <= MASKED) & (np.minimum(x, y) < 100 * MASKED) & bool(self.precision)
        )
        if self.spans:
            are_masks |= _is_saturated_mask(x, y) | _is_saturated_mask(y, x)
        allowed = FLOAT32_ERROR * _error_scale(x)
        allowed += sum(self.errors[v].reshape(x.shape) for v in (a, b) if v in self.errors)
        return np.asarray((distance(x, y) <= allowed) | are_masks | (np.isnan(x) & np.isnan(y)))

    def _in_real_numbers(self, model: Model, recovered: Model, sizes: dict[Symbol, Dim]) -> Model:
        values = {*_computed(model.graph), *(v for n in model.graph.walk() for v in n.operands)}
        precision = _FLOAT16_ERROR * any(value.dtype == F16 for value in values)
        precision = _INT8_ERROR if any(value.type.quantization for value in values) else precision
        self.precision = max(self.precision, precision)
        if precision:
            model = dequantized(retype(model, F16, F32, Diagnostics(), ""), to_match=True)
        if sizes := {symbol: size for symbol, size in sizes.items() if size != symbol.dim}:
            model = bound(model, sizes)
        if model.graph is not recovered.graph:
            model = recover(simplify(model), Diagnostics())
        if model.graph.find(ops.Opaque):
            model = model.with_graph(transform(model.graph, _uninterpreted))
        if not precision:
            return model

        def expand(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
            if not isinstance(node.op, ops.Dequantize) or node.input.data is None:
                return None
            self.errors[result := ops.expanded(node.output)] = _rounding_error(node.input)
            return [result]

        model = simplify(model.with_graph(transform(model.graph, expand)))
        for value in _constants(model.graph):
            if value.data is not None and value not in values and value not in self.errors:
                # It was computed from constants that were rounded.
                self.errors[value] = precision * _error_scale(value.data, -MASKED)
        return model

    def _with_our_constants(self, theirs: Model, ours: Model) -> Model:
        """Undo the rounding of their constants, so that no noise is left to hide a difference."""
        by_size: defaultdict[Dim, list[Value]] = defaultdict(list)
        for value in (*_constants(ours.graph), *_packed_gates(ours.graph)):
            by_size[value.type.size].append(value)

        self.noisy = self.errors.keys() & {*_constants(ours.graph), *_constants(theirs.graph)}

        def restored(b: Value) -> Value:
            if not b.type.is_float or not b.type.size or b.type.size not in by_size:
                return b
            a = min(by_size[b.type.size], key=lambda a: _sampled_distance(a, b))
            assert a.data is not None and b.data is not None
            equal = self._equal_elements(b, a)
            if self.errors.keys().isdisjoint((a, b)) or equal.mean() <= 0.5:
                return b
            self.noisy -= {a, b}
            if np.array_equal(data := np.where(equal, a.data.reshape(equal.shape), b.data), b.data):
                return b
            self.restored.add(new := constant(data, b.dtype))
            self.errors[new] = self.errors.get(b, np.zeros(equal.shape, F32))
            return new

        inputs = theirs.graph.inputs
        return theirs.with_graph(Graph(inputs, replay(theirs.graph, inputs, constants=restored)))


def _shared_sizes(pairing: Pairing) -> tuple[dict[Symbol, Dim], dict[Symbol, Dim]]:
    """Bind each model's dynamic axes, so that paired inputs have the same shapes."""
    ours, theirs = dict(pairing.pinned), dict[Symbol, Dim]()
    for a, b in pairing.inputs:
        for m, n in zip(a.type.shape, b.type.shape):
            if symbol := dims.as_symbol(n):
                size = theirs.setdefault(symbol, dims.substitute(m, ours))
                ours |= {own: size} if (own := dims.as_symbol(m)) else {}
    return ours, theirs


def _retyped(match: Match, ours: Sequence[Value], theirs: Sequence[Value]) -> Match:
    return [
        (replace(a, type=ours[a.index].type), replace(b, type=theirs[b.index].type))
        for a, b in match
    ]


def _computed(graph: Graph) -> list[Value]:
    return [*graph.inputs, *(value for node in graph.walk() for value in node.outputs)]


def _constants(graph: Graph) -> list[Value]:
    read = (*graph.outputs, *(value for node in graph.walk() for value in node.operands))
    return [v for v in dict.fromkeys(read) if v.data is not None and v.type.is_float]


def _packed_gates(graph: Graph) -> Iterator[Value]:
    """Yield the gates' parameters side by side, as a lowered cell multiplies by them."""
    for node in graph.find(ops.Recurrent):
        o = ops.operands_of(node)
        for gates in map(present, (o.weights, o.recurrent, o.bias)):
            packed = gates[:2] if isinstance(node.op, ops.Gru) else gates
            if len(packed) > 1 and all(v.data is not None and v.type.is_float for v in packed):
                yield ops.concat(packed, 0)


def _is_saturated_mask(whole: Array, rounded: Array) -> Array:
    """Find where integers hold a mask as the lowest number of a range that is far smaller."""
    floor = rounded.min(initial=0)
    is_fill = rounded.max(initial=-np.inf) == floor < _HIGHEST_FILL and whole.max() <= MASKED
    is_mask = is_fill or (floor <= 0.9 * HIGHEST_SATURATED_MASK and rounded.max() >= 0)
    return np.asarray((whole <= min(floor, HIGHEST_MASK)) & (rounded == floor) & is_mask)


def _sampled_distance(a: Value, b: Value) -> float:
    x, y = (each.flat[:: each.size // _SAMPLES | 1] for each in map(np.asarray, (a.data, b.data)))
    return float(distance(x, y).sum(dtype=float, where=~_is_saturated_mask(x, y)))


def _rounding_error(stored: Value) -> Array:
    """Return the largest error that its stored type can have added to each element."""
    assert stored.data is not None
    if q := stored.type.quantization:
        return np.broadcast_to(_MAX_STEPS * q.arrays(stored.rank)[0], stored.data.shape)
    sizes = _error_scale(stored.data, _LARGEST_TERM if stored.rank == 1 else 0)
    return np.asarray(_FLOAT16_ERROR * sizes + 2**-24)


def _error_scale(x: Array, most: float = _LARGEST_TERM) -> Array:
    """Raise each magnitude to the largest below `most`, as it may be a sum of such numbers."""
    sizes = np.abs(np.nan_to_num(x.astype(np.result_type(x, F32)), posinf=0, neginf=0))
    return np.asarray(np.maximum(sizes, sizes.max(initial=0, where=sizes < most)))
