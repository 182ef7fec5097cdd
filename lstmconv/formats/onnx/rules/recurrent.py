"""LSTM, GRU and RNN."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.rules import hybrid
from lstmconv.formats.onnx.rules.elementwise import ACTIVATIONS
from lstmconv.formats.onnx.writer import Writer, int64s, writes
from lstmconv.ir import I32, Node, Op, Replacement, TensorType, Uses, Value, constant, dims, rule
from lstmconv.ir.dims import ImpliedSizeError
from lstmconv.ir.graph import next_serial
from lstmconv.ops import Activation, Bidirectional, Gru, Lstm, Operands, Recurrent, Rnn, operands_of
from lstmconv.ops.layout import is_filled_with
from lstmconv.ops.quantized import HybridLstm
from lstmconv.ops.recurrent import FORGET, INPUT, PER_GATE, Gates, present
from lstmconv.ops.recurrent.features import Feature, features
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted


@dataclass(frozen=True)
class _Kind:
    op: type[Recurrent]
    order: tuple[int, ...]
    """This lists the IR's number for each gate, in ONNX's order."""
    activations: dict[str, str]
    """These are the op's fields, with their defaults."""


_KINDS = {
    "LSTM": _Kind(Lstm, (0, 3, 1, 2), {"gate": "Sigmoid", "candidate": "Tanh", "output": "Tanh"}),
    "GRU": _Kind(Gru, (0, 1, 2), {"gate": "Sigmoid", "candidate": "Tanh"}),
    "RNN": _Kind(Rnn, (0,), {"candidate": "Tanh"}),
}
_NAMES = {kind.op: name for name, kind in _KINDS.items()} | {HybridLstm: "LSTM"}
_WITHOUT_DEFAULTS = ("thresholded_relu", "affine", "scaled_tanh")
_PEEPHOLE_ORDER = (0, 3, 1)
LENGTHS_INPUT, _STATE_INPUTS, _SCALE_INPUTS = 4, (5, 6), 8
_MAX_STORED_ZEROS = 1024
"""This is in bytes. A larger zero state is computed at run time."""
_EXPAND_OPSET, STRIDES_OPSET = 8, 10
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATION_NAMES = {kind: name for name, (kind, _) in ACTIVATIONS.items()}


@reads(*_KINDS)
def read_recurrent(node: SourceNode) -> Sequence[Value]:
    return read_layer(node, node.kind, node.input(1), node.input(2))


def read_layer(
    node: SourceNode, name: str, weights: Value, recurrent: Value, cell: Any = None
) -> Sequence[Value]:
    """Read `node` as the operator `name`, with these matrices in place of its own.

    `cell` makes the op, if that is not the plain one.
    """
    kind, directions = _KINDS[name], _DIRECTIONS[node.choice("direction", *_DIRECTIONS)]
    time_major = not node.integer("layout", 0)
    axis = 0 if time_major else 1
    common: dict[str, Any] = {"time_major": time_major, "partner": next_serial()}
    if "clip" in node.attributes and node.real("clip") < np.finfo(np.float32).max:
        require(node.real("clip") > 0, "the clip must be positive")
        common["gate_clip"] = node.real("clip")
    if kind.op is Gru:
        common["reset_after"] = node.flag("linear_before_reset")
    stacked = {"W": weights, "R": recurrent, "B": node.optional(3), "P": node.optional(7)}
    stacked |= {"initial_h": node.optional(5), "initial_c": node.optional(6)}
    common["resets_if_empty"] = any(map(node.optional, _STATE_INPUTS))
    activations = _read_activations(node, list(kind.activations.values()) * len(directions))
    halves = []
    for index, reverse in enumerate(directions):
        own = {k: _direction(k, v, axis, index, len(directions)) for k, v in stacked.items() if v}
        functions: dict[str, Any] = dict(zip(kind.activations, activations))
        op = (cell or kind.op)(reverse=reverse, **common, **functions)
        halves.append(op.on(_read_operands(node, op, kind, own)))
    y, *states = zip(*halves)
    hidden = node.integer("hidden_size", 0)
    require(hidden in (0, y[0].shape[2]), f"the weights do not fit a hidden_size of {hidden}")
    return ops.stack(y, 1 + axis), *(ops.stack(each, axis) for each in states)


def _direction(name: str, value: Value, state_axis: int, index: int, count: int) -> Value:
    rank = 2 if name in ("B", "P") else 3
    axis = state_axis if name in ("initial_h", "initial_c") else 0
    fits = value.rank == rank and (value.shape[axis] == count or not value.type.is_static)
    require(fits, f"{name} must have rank {rank} and {count} on axis {axis}, but is {value.type}")
    return ops.pick(value, axis, index)


def _read_activations(node: SourceNode, defaults: list[str]) -> Iterator[Activation]:
    """Yield the activations. ONNX lists alphas and betas only for those that take them."""
    names = node.strings("activations") or defaults
    require(len(names) >= len(defaults), f"{len(defaults)} activations are needed")
    given = [iter(node.reals(f"activation_{name}")) for name in ("alpha", "beta")]
    known = {name.lower(): entry for name, entry in ACTIVATIONS.items()}
    for name in names:
        require(name.lower() in known, f"there is no activation {name!r}")
        kind, parameters = known[name.lower()]
        listed = [next(values, None) for values, _ in zip(given, parameters)]
        if None in listed and kind in _WITHOUT_DEFAULTS:
            parameters = (0, 0)
            text = f"as on onnxruntime, the parameters that a layer's {name} lacks are 0"
            node.context.diagnostics.note("kernel-quirk", text)
        yield Activation(kind, *(d if own is None else own for own, d in zip(listed, parameters)))


def unpacked(packed: Value | None, order: Sequence[int], count: int) -> Gates[Value]:
    parts = dict(zip(order, ops.split(packed, 0, len(order)))) if packed else {}
    return tuple(map(parts.get, range(count)))


def _read_operands(
    node: SourceNode, op: Recurrent, kind: _Kind, own: dict[str, Value]
) -> Operands[Value]:
    count = len(kind.order)
    o = Operands(
        node.input(0),
        unpacked(own["W"], kind.order, count),
        unpacked(own["R"], kind.order, count),
        peephole=unpacked(own.get("P"), _PEEPHOLE_ORDER, count),
        h=own.get("initial_h"),
        c=own.get("initial_c"),
        lengths=read_lengths(node, op),
    )
    if "B" in own:
        o = with_biases(op, o, ops.expanded(own["B"]), kind.order)
    if isinstance(op, Lstm) and node.integer("input_forget", 0):
        return _without_gate(o, FORGET)
    return _without_gate(o, INPUT) if isinstance(op, Lstm) and _is_cifg(op, o) else o


def read_lengths(node: SourceNode, op: Recurrent) -> Value | None:
    """Lengths that all equal the file's own number of steps fix that number in the graph."""
    x, lengths = node.input(), node.optional(LENGTHS_INPUT)
    if not lengths or x.rank != 3:
        return lengths
    sizes = node.context.exported_sizes.items()
    old = {symbol: size for dim, size in sizes if (symbol := dims.as_symbol(dim))}
    steps = dims.substitute(x.shape[op.time_axis], old)
    if steps != x.shape[op.time_axis] and is_filled_with(lengths, steps):
        raise ImpliedSizeError(f"the graph has its {steps} steps built in")
    return lengths


def with_biases(
    op: Recurrent, o: Operands[Value], packed: Value, order: Sequence[int]
) -> Operands[Value]:
    """Add the biases. `packed` has those of the input, and then those of the state."""
    pairs = list(zip(*(unpacked(half, order, len(order)) for half in ops.split(packed, 0, 2))))
    bias = [ops.add(*pair) for pair in pairs]
    if isinstance(op, Gru) and op.reset_after:
        bias[2], o = pairs[2][0], replace(o, reset_bias=pairs[2][1])
    return replace(o, bias=tuple(bias))


def _without_gate(o: Operands[Value], gate: int) -> Operands[Value]:
    gates = {name: getattr(o, name) for name in PER_GATE}
    return replace(o, **{k: (*v[:gate], None, *v[gate + 1 :]) for k, v in gates.items()})  # type: ignore[arg-type]


def _is_cifg(op: Lstm, o: Operands[Value]) -> bool:
    """Detect CIFG written as four gates: the input gate's parameters negate the forget gate's."""
    pairs = [gates[:2] for name in PER_GATE if (gates := getattr(o, name))[0]]
    if not op.gate.is_symmetric or any(value.data is None for pair in pairs for value in pair):
        return False
    opposite = (
        np.array_equal(i.data[:rows], -f.data[:rows]) for rows in (1, None) for i, f in pairs
    )
    return all(opposite) and bool(pairs[0][0].data.any())


@dataclass(frozen=True)
class Packed(Op):
    """One or two directions, with ONNX's own operands and outputs."""

    halves: tuple[Recurrent, ...]
    input_forget: bool

    folds = False

    @property
    def label(self) -> str:
        return self.halves[0].label

    @property
    def is_hybrid(self) -> bool:
        """Say whether it is onnxruntime's hybrid LSTM, whose matrices are stored transposed."""
        return isinstance(self.halves[0], HybridLstm)

    def infer(
        self, x: TensorType, w: TensorType, r: TensorType, *rest: Any
    ) -> tuple[TensorType, ...]:
        state = (len(self.halves), x.shape[1], r.shape[1 if self.is_hybrid else 2])
        states = [x.with_shape(state)] * len(self.halves[0].states)
        return x.with_shape((x.shape[0], *state)), *states


def can_pair(forward: Node[Recurrent], backward: Node[Recurrent]) -> bool:
    def shared(node: Node[Recurrent]) -> tuple[object, ...]:
        op = node.op
        coupled = Feature.COUPLED_FORGET in features(node) and not op.activations[0].is_symmetric
        options = (op.gate_clip, getattr(op, "reset_after", None), coupled)
        return node.input, op.extents(operands_of(node)), options

    return shared(forward) == shared(backward)


@rule(Recurrent, Bidirectional)
def pack_operands(node: Node[Recurrent | Bidirectional], uses: Uses) -> Replacement:
    op = node.op
    if isinstance(op, Recurrent):
        y, *states = _packed([PendingLayer(op, op.name(node.inputs), True)])
        return ops.squeeze(y, 1), *(ops.squeeze(state, 0) for state in states)
    halves = zip((op.forward, op.backward), op.halves(node.inputs))
    y, *states = _packed([PendingLayer(half, o, True) for half, o in halves])
    finals = [ops.pick(state, 0, index) for index in (0, 1) for state in states]
    if op.merged:
        return ops.reshape(ops.transpose(y, (0, 2, 1, 3)), node.output.shape), *finals
    return ops.pick(y, 1, 0), ops.pick(y, 1, 1), *finals


def _packed(layers: list[PendingLayer]) -> Sequence[Value]:
    # Other runtimes may ignore `input_forget`, so four gates are written where possible.
    expanded = {Feature.COUPLED_FORGET, Feature.CIFG, Feature.AUX}
    layers = [adapted(layer, set(Feature) - expanded) for layer in layers]
    op, first, halves = layers[0].op, layers[0].o, [layer.o for layer in layers]
    n, order = op.extents(first), _KINDS[_NAMES[type(op)]].order
    zeros = ops.zeros([n.units], first.x.dtype)

    def joined(parts: Sequence[Value | None], filler: Value) -> Value | None:
        if not any(parts):
            return None
        whole = ops.concat([part or filler for part in parts], 0)
        return ops.reshape(whole, (len(halves), -1, *filler.shape[1:]))

    def state(parts: list[Value | None]) -> Value | None:
        blank = ops.zeros((n.batch, n.units), first.x.dtype)
        return ops.stack([part or blank for part in parts]) if any(parts) else None

    def biases(o: Operands[Value]) -> list[Value | None]:
        return [*(o.bias[k] for k in order), *[None] * (len(order) - 1), o.reset_bias]

    weights = tuple(o.weights[k] for o in halves for k in order)
    recurrent = tuple(o.recurrent[k] for o in halves for k in order)
    if isinstance(op, HybridLstm):
        stored = hybrid.packed(present(weights), present(recurrent), count=len(halves))
        matrices: list[Value | None] = [constant(each[0]) for each in stored]
        scales = [constant(array) for each in stored for array in each[1:]]
    else:  # with `input_forget` the forget gate's rows are ignored, so any of that shape will do
        matrices, scales = [joined(each, present(each)[0]) for each in (weights, recurrent)], []
    return Packed(tuple(layer.op for layer in layers), None in first.weights).apply(
        first.x,
        *matrices,
        joined([part for o in halves for part in biases(o)], zeros),
        first.lengths and ops.cast(first.lengths, I32),
        state([o.h for o in halves]),
        state([o.c for o in halves]),
        joined([o.peephole[k] for o in halves for k in _PEEPHOLE_ORDER if k in order], zeros),
        *scales,
    )


def _with_zero_states(node: Node[Packed], w: Writer) -> list[Value | None]:
    """Fill in zero states, as tract and OpenCV do not always take an absent one for zeros."""
    inputs, state = list(node.inputs), node.outputs[1].type
    if state.is_static and state.min_bytes <= _MAX_STORED_ZEROS:
        zeros = ops.zeros(state.shape, state.dtype)
    elif w.opset >= _EXPAND_OPSET:
        zeros = ops.Broadcast(state.shape).unfolded(ops.zeros((), state.dtype))
    else:
        return inputs
    for place in _STATE_INPUTS[: len(node.outputs) - 1]:
        inputs[place] = inputs[place] or zeros
    return inputs


def _would_lose_state(node: Node[Packed], w: Writer) -> bool:
    """After no steps onnxruntime gives zeros, where the source hands on its initial state."""
    is_kept = not node.op.halves[0].resets_if_empty and not node.inputs[LENGTHS_INPUT]
    is_read = any(node.inputs[k] and w.uses[v] for k, v in zip(_STATE_INPUTS, node.outputs[1:]))
    return is_kept and is_read and not dims.at_least(node.input.shape[0], 1)


@writes(Packed)
def write_recurrent(node: Node[Packed], w: Writer) -> None:
    halves, first = node.op.halves, node.op.halves[0]
    name = _NAMES[type(first)]
    direction = next(k for k, v in _DIRECTIONS.items() if v == [half.reverse for half in halves])
    activations = [activation for half in halves for activation in half.activations]
    names = [_ACTIVATION_NAMES[activation.kind] for activation in activations]
    counts = [len(ACTIVATIONS[each][1]) for each in names]
    usual = names == list(_KINDS[name].activations.values()) * len(halves)
    attributes = {
        "hidden_size": node.output.shape[3],
        "direction": direction != "forward" and direction,
        "clip": first.gate_clip and float(first.gate_clip),
        "input_forget": int(node.op.input_forget),
        "linear_before_reset": int(isinstance(first, Gru) and first.reset_after),
        "activations": not usual and names,
        "activation_alpha": [float(a.alpha) for a, count in zip(activations, counts) if count > 0],
        "activation_beta": [float(a.beta) for a, count in zip(activations, counts) if count > 1],
    }
    portable = w.document.portable and not node.op.is_hybrid
    if node.op.is_hybrid:
        name, w.document.domains[hybrid.DOMAIN] = hybrid.LSTM, 1
        attributes |= {"domain": hybrid.DOMAIN, "direction": direction}
    inputs = _with_zero_states(node, w) if w.document.portable else list(node.inputs)
    outputs = [value if w.uses[value] else None for value in node.outputs]
    if portable:  # OpenCV mixes up its tensors if an output is skipped
        last = max((place for place, value in enumerate(outputs) if value), default=0)
        outputs = [*node.outputs[: last + 1]]
    can_reverse = portable and not inputs[LENGTHS_INPUT] and w.opset >= STRIDES_OPSET
    if is_reversed := can_reverse and direction == "reverse":  # tract would run it forwards
        inputs[0], outputs[0] = ops.reverse(node.input, 0), (y := Value(node.output.type))
        del attributes["direction"]
    if _would_lose_state(node, w):  # this reshape fails on an empty tensor
        x = Value(node.input.type)
        w.emit("Reshape", [inputs[0], int64s(0, 0, -1)], [x])
        inputs[0] = x
    operands = [*inputs[:_SCALE_INPUTS], *hybrid.unshared(present(node.inputs[_SCALE_INPUTS:]), w)]
    w.emit(name, operands, outputs, **{k: v for k, v in attributes.items() if v})
    if is_reversed and w.uses[node.output]:
        w.refs[node.output] = w.ref(ops.reverse(y, 0))
