"""Expands composite ops, and brings `Resize` into the forms that kernels accept."""

from dataclasses import replace

from lstmconv import ops
from lstmconv.ir import Node, Value, dims
from lstmconv.ops import Composite, Resize
from lstmconv.passes.kernels import Condition
from lstmconv.passes.legalize.decompositions.registry import always_decomposes


@always_decomposes(Composite)
def by_definition(node: Node[Composite]) -> Value:
    return node.op.expand(*node.operands)


def space_from(first: int) -> Condition:
    """Require the resized axes to follow the batch (1), or the batch and the channels (2)."""

    def space(node: Node[Resize], start: int) -> tuple[int, ...]:
        return tuple(range(start, start + node.input.rank - 2))

    def move_channels(node: Node[Resize]) -> Value:
        if node.op.axes != space(node, 3 - first):
            return by_definition(node)
        old, new = (1, -1) if first == 1 else (-1, 1)
        resize = replace(node.op, axes=space(node, first))
        return ops.move_axis(resize(ops.move_axis(node.input, old, new)), new, old)

    text = f"its channels come {'last' if first == 1 else 'first'}"
    return Condition(text, lambda node: node.op.axes == space(node, first), move_channels)


def _is_bilinear(node: Node[Resize]) -> bool:
    op = node.op
    plain = not (op.scales or op.antialias or op.exclude_outside)
    centered = op.mapping == "pytorch_half_pixel" and all(dims.at_least(n, 2) for n in op.sizes)
    mapped = centered or op.mapping in ("half_pixel", "align_corners", "asymmetric")
    return op.mode == "linear" and len(op.axes) == 2 and plain and mapped


BILINEAR = Condition("it is TensorFlow's bilinear resizing", _is_bilinear, by_definition)
