"""Exact ways to take a feature out of a recurrent op, so that a plainer operator can run it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import I32, Node, Uses, Value, constant
from lstmconv.ops import SIGMOID, TANH, Lstm, Operands, Recurrent, operands_of
from lstmconv.ops.recurrent import FORGET, INPUT, OUTPUT, PER_GATE, present
from lstmconv.ops.recurrent.features import Feature, features_of

Finish = Callable[[Sequence[Value]], Sequence[Value]]
_TANH_SATURATES = 9.1  # from here on, tanh rounds to 1 in float32


@dataclass(frozen=True)
class PendingLayer:
    """A recurrent op that is yet to be applied, and what turns its outputs into the original's."""

    op: Any
    o: Operands[Value]
    cell_is_read: bool
    finish: Finish = list

    @classmethod
    def of(cls, node: Node[Recurrent], uses: Uses) -> "PendingLayer":
        return cls(node.op, operands_of(node), any(uses[value] for value in node.outputs[2:]))

    @property
    def features(self) -> set[Feature]:
        return features_of(self.op, self.o)

    @property
    def is_float(self) -> bool:
        return all(weights.type.is_float for weights in present(self.o.weights))

    def changed(
        self, op: Recurrent | None = None, finish: Finish = list, **operands: Any
    ) -> "PendingLayer":
        def both(outputs: Sequence[Value]) -> Sequence[Value]:
            return self.finish(finish(outputs))

        return PendingLayer(op or self.op, replace(self.o, **operands), self.cell_is_read, both)

    def build(self) -> Sequence[Value]:
        return self.finish(self.op.on(self.o))


def _complement(layer: PendingLayer, source: int, copy: int, keep: bool) -> PendingLayer | None:
    """1 - sigmoid(z) is sigmoid(-z), so negated parameters give one gate from the other."""
    if not layer.op.gate.is_symmetric or not layer.is_float:
        return None
    changes = {}
    for name in PER_GATE:
        gates = list(getattr(layer.o, name))
        gates[copy] = gates[source] and (
            gates[source] if name == "norm" else ops.neg(gates[source])
        )
        gates[source] = gates[source] if keep else None
        changes[name] = tuple(gates)
    return layer.changed(None, list, **changes)


def _join_aux(layer: PendingLayer) -> PendingLayer | None:
    o = layer.o
    if not o.aux or not layer.is_float:
        return None
    weights = tuple(w and a and ops.concat([w, a], 1) for w, a in zip(o.weights, o.aux_weights))
    return layer.changed(x=ops.concat([o.x, o.aux], 2), weights=weights, aux=None, aux_weights=())


def _fill_diagonal(layer: PendingLayer) -> PendingLayer | None:
    first = present(layer.o.recurrent)[0]
    identity = constant(np.eye(first.type.static_shape[0]), first.dtype)
    matrices = tuple(r and ops.mul(identity, ops.expanded(r)) for r in layer.o.recurrent)
    return layer.changed(recurrent=matrices) if layer.is_float else None


def _add_zero_bias(layer: PendingLayer) -> PendingLayer | None:
    o = layer.o
    zeros = ops.zeros([layer.op.extents(o).units], o.x.dtype)
    return layer.changed(bias=tuple(w and zeros for w in o.weights)) if o.x.type.is_float else None


def _around(layer: PendingLayer, op: Recurrent, arrange: Callable[[Value], Value]) -> PendingLayer:
    """Rearrange the sequences going in, and undo that in the same way coming out."""
    o = layer.o
    return layer.changed(
        op, lambda out: [arrange(out[0]), *out[1:]], x=arrange(o.x), aux=o.aux and arrange(o.aux)
    )


def _reverse_outside(layer: PendingLayer) -> PendingLayer | None:
    if layer.o.lengths:
        return None
    axis = layer.op.time_axis
    return _around(layer, replace(layer.op, reverse=False), lambda x: ops.reverse(x, axis))


def _transpose_outside(layer: PendingLayer) -> PendingLayer:
    return _around(layer, replace(layer.op, time_major=True), ops.Transpose((1, 0, 2)))


def _mask_outside(layer: PendingLayer) -> PendingLayer | None:
    """Run over the padding too, then blank it. Only the final cell state is out of reach."""
    op, o = layer.op, layer.o
    if layer.cell_is_read or not o.lengths:
        return None
    axis, shape = op.time_axis, o.x.shape[:2]
    lengths = ops.cast(o.lengths, I32)
    time, row = ops.positions(shape, axis), ops.positions(shape, 1 - axis)
    last = ops.sub(ops.unsqueeze(lengths, axis), 1)
    inside = ops.less_equal(time, last)

    def at(x: Value, times: Value) -> Value:
        return ops.gather_at(x, [times, row] if op.time_major else [row, times])

    def arrange(x: Value) -> Value:
        return at(x, ops.maximum(ops.sub(last, time), 0)) if op.reverse else x

    def finish(outputs: Sequence[Value]) -> Sequence[Value]:
        zero = ops.zeros((), outputs[0].dtype, outputs[0].type.quantization)
        y = ops.where(ops.unsqueeze(inside, 2), arrange(outputs[0]), zero)
        h = ops.narrow(y, axis, 0, 1) if op.reverse else at(y, ops.maximum(last, 0))
        return [y, ops.squeeze(h, axis), *outputs[2:]]

    aux = o.aux and arrange(o.aux)
    return layer.changed(replace(op, reverse=False), finish, x=arrange(o.x), aux=aux, lengths=None)


def _clip_outside(layer: PendingLayer) -> PendingLayer | None:
    op, o = layer.op, layer.o
    if type(op) is not Lstm or not op.cell_clip:
        return None
    steps, unclipped = op.extents(o).steps, replace(op, cell_clip=None)
    grows_slowly = (op.gate, op.candidate) == (SIGMOID, TANH)  # by at most 1 a step
    if grows_slowly and not o.c and isinstance(steps, int) and steps <= op.cell_clip:
        return layer.changed(unclipped)
    unseen = op.output == TANH and op.cell_clip >= _TANH_SATURATES and not o.peephole[OUTPUT]
    if steps == 1 and unseen:
        clip = ops.Clip(-op.cell_clip, op.cell_clip)
        return layer.changed(unclipped, lambda out: [out[0], out[1], clip(out[2])])
    return None


def _project_outside(layer: PendingLayer) -> PendingLayer | None:
    """h R' is m (R P)', if the first h is zero and nothing is added to the later ones."""
    op, o = layer.op, layer.o
    blocked = o.h or o.projection_bias or op.projection_clip or Feature.DIAGONAL in layer.features
    if blocked or not o.projection or not layer.is_float:
        return None
    projection = ops.expanded(o.projection)
    recurrent = tuple(r and ops.matmul(ops.expanded(r), projection) for r in o.recurrent)

    def finish(outputs: Sequence[Value]) -> Sequence[Value]:
        return [*(ops.dense(m, projection) for m in outputs[:2]), outputs[2]]

    return layer.changed(None, finish, recurrent=recurrent, projection=None)


# In the order in which they are tried: one may bring in a feature that a later one takes out.
ADAPTATIONS: dict[Feature, Callable[[PendingLayer], PendingLayer | None]] = {
    Feature.LENGTHS: _mask_outside,
    Feature.COUPLED_FORGET: lambda layer: _complement(layer, INPUT, FORGET, keep=False),
    Feature.CIFG: lambda layer: _complement(layer, FORGET, INPUT, keep=True),
    Feature.DIAGONAL: _fill_diagonal,
    Feature.PROJECTION: _project_outside,
    Feature.NO_BIAS: _add_zero_bias,
    Feature.CELL_CLIP: _clip_outside,
    Feature.BATCH_MAJOR: _transpose_outside,
    Feature.AUX: _join_aux,
    Feature.REVERSE: _reverse_outside,
}


def adapted(layer: PendingLayer, kept: Collection[Feature]) -> PendingLayer:
    """Take as many as possible of the features that are not `kept` out of the layer."""
    for feature, adapt in ADAPTATIONS.items():
        if feature not in kept and feature in layer.features:
            layer = adapt(layer) or layer
    return layer
