"""Carries out the plan for the layers that are left: each stays one operator, or is a loop."""

from collections.abc import Sequence
from typing import Any

from lstmconv.ir import F32, Dim, Inputs, Model, Node, Value, transform
from lstmconv.ops import Loop, Recurrent, is_constant
from lstmconv.ops.recurrent import present
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.plan import Plan
from lstmconv.passes.recurrent import lower
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.recurrent.pair import paired
from lstmconv.passes.simplify import TIDY_RULES, arithmetic, loops, simplify
from lstmconv.passes.target import Target

_PAIR_FEATURES = frozenset({Feature.REVERSE, Feature.AUX})
RULES = (*TIDY_RULES, arithmetic.fold_negation)


def _size(op: Loop) -> tuple[Dim, int]:
    """Return a loop's steps, with those of the layers in it, and the bytes of its weights."""
    layers = (node.input.shape[node.op.time_axis] for node in op.body.find(Recurrent))
    steps = max((n for n in layers if isinstance(n, int)), default=1)
    weights = {value for node in op.body.walk() for value in node.operands if is_constant(value)}
    return (op.trips or 0) and op.min_steps * steps, sum(w.type.min_bytes for w in weights)


def _block_size(layer: PendingLayer, target: Target) -> int:
    """Only plain float32 layers are read back from blocks."""
    op, o = layer.op, layer.o
    is_stored = all(each.data is not None for each in present((*o.weights, *o.recurrent)))
    if op.rounds or o.lengths or o.aux or o.x.dtype != F32 or not is_stored:
        return 1
    return target.unrolling.block(op.extents(o).steps, lower.step_bytes(o))


def place_layers(model: Model, target: Target, plan: Plan) -> Model:
    """Afterwards every recurrent op is one that the target has."""
    if target.unrolling.steps > 1 and not plan.keeps_single_trips:
        model = lower.unroll_counted(model, lambda op: target.unrolling.takes(*_size(op)))
    uses = model.graph.nested_uses

    def place(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if not isinstance(op := node.op, Recurrent):
            return None
        layer = PendingLayer(op, op.name(inputs), PendingLayer.of(node, uses).cell_is_read)
        if plan[node].form == "fused":
            return adapted(layer, target.kept_features(op) | _PAIR_FEATURES).build()
        if plan[node].form == "unrolled":
            return lower.as_loop(op, layer.o, unrolls=True, most=target.written_steps)
        if not plan.keeps_single_trips and (size := _block_size(layer, target)) > 1:
            return lower.in_blocks(op, layer.o, size)
        return lower.as_loop(op, layer.o, hoists=not target.low_memory)

    def finish(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if not isinstance(op := node.op, Recurrent):
            return None
        layer = adapted(PendingLayer(op, op.name(inputs), True), target.kept_features(op))
        assert layer.features <= target.cells[type(op)], f"{node.place} no longer fits its plan"
        return layer.build()

    inlining = () if plan.keeps_single_trips else (loops.inline_single_trip,)
    model = simplify(
        model.with_graph(transform(model.graph, place)),
        (*RULES, loops.drop_unused_values, *inlining),
    )
    return model.with_graph(transform(paired(model.graph, target), finish))
