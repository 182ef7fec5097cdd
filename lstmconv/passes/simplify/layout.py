"""Transposes and reshapes sink towards the outputs until they meet and cancel."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.ir import Node, Op, Replacement, Uses, Value, dims, rule
from lstmconv.ops import (
    ArgReduce,
    Concat,
    CumSum,
    Dense,
    Elementwise,
    LayerNorm,
    Pad,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    Transpose,
)
from lstmconv.passes.simplify.chains import Layout, applied, chain_behind, layouts, shortest


def _has_channel_scales(value: Value) -> bool:
    return bool(value.type.quantization and value.type.quantization.axis is not None)


@rule(Reshape, Transpose)
def shorten_chain(node: Node[Layout], uses: Uses) -> Replacement:
    source, links = chain_behind(node.output)
    if _has_channel_scales(source):
        return None
    shared = max((k + 1 for k, link in enumerate(links[:-1]) if uses[link] > 1), default=0)
    for start in dict.fromkeys([0, shared]):
        base, chain = (source, *links)[start], layouts(links[start:])
        better = shortest(base.shape, chain)
        turned = [*map(type, chain)] == [Reshape] and [*map(type, better)] == [Transpose]
        if turned or len(better) < min(len(chain), len(links) - shared + 1):
            return applied(base, better)
    return None


@rule(Reshape, Transpose)
def lift_into_concat(node: Node[Layout], uses: Uses) -> Replacement:
    """Rearrange the parts instead of the whole, where that cancels more than it adds."""
    joined = node.input.made_by(Concat)
    if not joined or uses[node.input] > 1 or _has_channel_scales(node.input):
        return None
    moved = _for_parts(node.op, joined)
    if moved is None:
        return None
    axis, part_ops = moved
    saved, parts = 1, []
    for part, op in zip(joined.operands, part_ops):
        source, links = chain_behind(part)
        chain = shortest(source.shape, [*layouts(links), op])
        saved += len(links) - len(chain) if source.data is None else 0
        parts.append(applied(source, chain))
    return ops.concat(parts, axis) if saved > 0 else None


def _for_parts(op: Layout, joined: Node[Concat]) -> tuple[int, list[Layout]] | None:
    axis, shape = joined.op.axis, joined.output.shape
    if isinstance(op, Transpose):
        return op.perm.index(axis), [op] * len(joined.inputs)
    for index, dim in enumerate(op.shape):
        inner = dims.divide(dim, shape[axis])
        if inner and dims.product(op.shape[:index]) == dims.product(shape[:axis]):
            before, after = op.shape[:index], op.shape[index + 1 :]
            return index, [
                Reshape((*before, p.shape[axis] * inner, *after)) for p in joined.operands
            ]
    return None


def _before_transpose(value: Value, op: Transpose) -> Value | None:
    """What `op` turns into `value`, if that takes no work."""
    node = value.made_by(Transpose)
    if node and node.op == op:
        return node.input
    if value.type.size == 1 and value.rank < len(op.perm):
        return value if value.rank == 0 or value.data is None else ops.reshape(value, ())
    if ops.is_constant(value):
        return op.inverse(ops.reshape(value, (1,) * (len(op.perm) - value.rank) + value.shape))
    if node and shortest(node.input.shape, [node.op, op.inverse]) == []:
        return node.input
    return None


@rule(Elementwise, Concat)
def sink_shared_transpose(node: Node[Any], uses: Uses) -> Replacement:
    for value in node.operands:
        moved = value.made_by(Transpose)
        if not moved or value.rank != node.output.rank:
            continue
        sources = [_before_transpose(each, moved.op) for each in node.operands]
        if all(sources):
            op = Concat(moved.op.perm[node.op.axis]) if isinstance(node.op, Concat) else node.op
            return moved.op(op(*sources))
    return None


def _permuted(op: Op, perm: tuple[int, ...], *names: str) -> Op:
    order = Transpose(perm).inverse.perm
    return replace(op, **{name: tuple(getattr(op, name)[a] for a in order) for name in names})


def _on_axis(op: Any, perm: tuple[int, ...]) -> Any:
    return replace(op, axis=perm[op.axis])


def _on_last_axis(op: Op, perm: tuple[int, ...]) -> Op | None:
    return op if perm[-1] == len(perm) - 1 else None


# The same op, on the tensor before a transpose.
_BEFORE_TRANSPOSE: dict[type[Op], Callable[[Any, tuple[int, ...]], Op | None]] = {
    Slice: lambda op, perm: _permuted(op, perm, "starts", "counts", "steps"),
    Pad: lambda op, perm: _permuted(op, perm, "before", "after"),
    Reduce: lambda op, perm: replace(op, axes=tuple(sorted(perm[a] for a in op.axes))),
    ArgReduce: _on_axis,
    CumSum: _on_axis,
    Softmax: lambda op, perm: _on_axis(op, perm) if perm[op.axis] == len(perm) - 1 else None,
    Dense: _on_last_axis,
    LayerNorm: _on_last_axis,
}


@rule(*_BEFORE_TRANSPOSE)
def sink_transpose(node: Node[Any], uses: Uses) -> Replacement:
    moved = node.input.made_by(Transpose)
    if not moved or (uses[node.input] > 1 and isinstance(node.op, Dense | LayerNorm | Softmax)):
        return None
    op: Any = _BEFORE_TRANSPOSE[type(node.op)](node.op, moved.op.perm)
    if op is None:
        return None
    result = op(moved.input, *node.inputs[1:])
    dropped = () if result.rank == moved.input.rank else getattr(op, "axes", None) or (op.axis,)
    kept = [axis for axis in moved.op.perm if axis not in dropped]
    return ops.transpose(result, map(sorted(kept).index, kept))


def _before_reshape(value: Value, moved: Node[Reshape]) -> Value | None:
    source, shape = moved.input, moved.op.shape
    node = value.made_by(Reshape)
    if node and node.op == moved.op and node.input.shape == source.shape:
        return node.input
    if not ops.is_constant(value) or _has_channel_scales(value):
        return None
    sizes = [1] * source.rank
    for axis, dim in enumerate(value.type.static_shape, len(shape) - value.rank):
        if dim != 1:
            place = Reshape(source.shape).axis_after(shape, axis)
            if place is None:
                return None
            sizes[place] = dim
    while sizes and sizes[0] == 1:
        sizes.pop(0)
    return ops.reshape(value, sizes)


@rule(Elementwise)
def sink_reshape(node: Node[Elementwise], uses: Uses) -> Replacement:
    for value in node.operands:
        moved = value.made_by(Reshape)
        # A slice that drops its axis is one operator in most formats, so those two stay together.
        if not moved or moved.input.made_by(Slice) or value.shape != node.output.shape:
            continue
        sources = [_before_reshape(each, moved) for each in node.operands]
        if all(sources) and uses[value] <= node.inputs.count(value) and moved.input.rank <= 4:
            return moved.op(node.op(*sources))
    return None


@rule(Reshape)
def keep_leading_axes_in_dense(node: Node[Reshape], uses: Uses) -> Replacement:
    product = node.input.made_by(Dense)
    flattened = product.input.made_by(Reshape) if product else None
    if not product or not flattened or uses[node.input] > 1:
        return None
    x = flattened.input
    if x.shape == (*node.op.shape[:-1], product.input.shape[-1]) and node.op.shape:
        return product.op(x, *product.inputs[1:])
    return None


RULES = (
    shorten_chain,
    lift_into_concat,
    sink_shared_transpose,
    sink_transpose,
    sink_reshape,
    keep_leading_axes_in_dense,
)
