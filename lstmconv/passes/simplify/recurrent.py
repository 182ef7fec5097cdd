"""Folds the ops around a recurrent op into it."""

from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.ir import Node, Replacement, Uses, Value, rule
from lstmconv.ops import Recurrent, Reshape, Slice, Transpose, operands_of
from lstmconv.ops.layout import is_filled_with

SWAP = Transpose((1, 0, 2))


@rule(Recurrent)
def drop_default_operands(node: Node[Recurrent], uses: Uses) -> Replacement:
    o = operands_of(node)
    defaults = [
        name
        for name, state in (("h", o.h), ("c", o.c))
        if state and not state.type.quantization and ops.is_zero(state)
    ]
    if o.lengths and is_filled_with(o.lengths, node.op.extents(o).steps):
        defaults.append("lengths")
    absent: dict[str, Any] = dict.fromkeys(defaults)
    return node.op.on(replace(o, **absent)) if defaults else None


def _in_other_layout(x: Value, time_major: bool) -> Value | None:
    """Return `x` with time and batch swapped, if that undoes a transpose or a reshape."""
    if (node := x.made_by(Transpose)) and node.op == SWAP:
        return node.input
    reshaped = x.made_by(Reshape)  # with a batch of 1, exporters reshape in place of a transpose
    has_one_row = time_major and x.shape[1] == 1 != x.shape[0]
    if reshaped and has_one_row and reshaped.input.shape[:1] == (1,):
        return ops.reshape(reshaped.input, SWAP.infer(x.type).shape)
    return None


@rule(Recurrent)
def absorb_transpose(node: Node[Recurrent], uses: Uses) -> Replacement:
    op, o = node.op, operands_of(node)
    x, aux = (value and _in_other_layout(value, op.time_major) for value in (o.x, o.aux))
    if not x or (o.aux and not aux):
        return None
    y, *states = replace(op, time_major=not op.time_major).on(replace(o, x=x, aux=aux))
    return SWAP(y), *states


@rule(Recurrent)
def absorb_reversal(node: Node[Recurrent], uses: Uses) -> Replacement:
    op, o = node.op, operands_of(node)
    axis, sliced = op.time_axis, o.x.made_by(Slice)
    if not sliced or sliced.op.steps[axis] != -1 or o.aux or o.lengths:
        return None
    y, *states = replace(op, reverse=not op.reverse).on(replace(o, x=ops.reverse(o.x, axis)))
    return ops.reverse(y, axis), *states


@rule(Slice)
def final_state_for_last_step(node: Node[Slice], uses: Uses) -> Replacement:
    y, op = node.input, node.op
    layer = y.made_by(Recurrent)
    if not layer or y is not layer.output or operands_of(layer).lengths:
        return None
    if layer.outputs[1].type.with_shape(y.shape) != y.type:  # an integer h may have more bits
        return None
    axis = layer.op.time_axis
    last = 0 if layer.op.reverse else y.shape[axis] - 1
    if op.core_axes(y.shape) == [axis] and (op.starts[axis], op.counts[axis]) == (last, 1):
        return ops.unsqueeze(layer.outputs[1], axis)
    return None


RULES = (drop_default_operands, absorb_transpose, absorb_reversal, final_state_for_last_step)
