"""Ops that take their positions from a tensor. A position outside its axis fails the call."""

import numpy as np

from lstmconv import ops
from lstmconv.formats.c.lowering.primitives import Checked
from lstmconv.formats.c.rules.elementwise import template_of
from lstmconv.formats.c.tensors import Formula, Tensor
from lstmconv.formats.c.writer import Writer, writes
from lstmconv.ir import Dim, Node
from lstmconv.passes.legalize.decompositions.reduction import COMBINE


def _position(w: Writer, index: Tensor, extent: int, wraps: bool) -> Dim:
    position = w.checked(index, -extent * wraps, extent - 1)
    if wraps:
        w.line(f"if ({{0}} < 0) {{0}} += {extent};", position)
    return position


@writes(ops.Gather)
def write_gather(node: Node[ops.Gather], w: Writer, x: Tensor, indices: Tensor) -> Tensor:
    axis, known = node.op.axis, node.operands[1].data
    y, extent = w.result(node), x.shape[axis]
    x = w.reusable(x) if y.size > x.size else x
    is_inside = known is not None and bool(np.all((known >= 0) & (known < extent)))
    with w.positions(indices.shape) as at:
        index = indices.at(*at)
        if is_inside and x.varies_along(axis):
            position = w.variable("index", index)
        else:
            position = _position(w, index, extent, node.op.wraps)
        w.assign(y.at(*at, axis=axis), x.at(position, axis=axis))
    return y


@writes(ops.Scatter, ops.ScatterReduce)
def write_scatter(
    node: Node[ops.Scatter | ops.ScatterReduce], w: Writer, x: Tensor, indices: Tensor, new: Tensor
) -> Tensor:
    y, op = w.copy(x, "scatter"), node.op
    with w.repeat(indices.size) as k:
        place, value = y.at(_position(w, indices.at(k), y.size, wraps=True)), new.at(k)
        if isinstance(op, ops.ScatterReduce):
            template = template_of(COMBINE[op.kind].kind, y.dtype)
            value = Formula((), y.dtype, template, (place, value))
        w.assign(place, value)
    return y


@writes(Checked)
def write_check(node: Node[Checked], w: Writer, x: Tensor) -> Tensor:
    x = w.reusable(x)
    with w.positions(x.shape) as at:
        w.checked(x.at(*at), 0, node.op.largest)
    return x
