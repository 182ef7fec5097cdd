"""Transposes and reshapes sink towards the outputs until they meet and cancel."""

from typing import Any

from lstmconv import ops
from lstmconv.ir import AxisChange, Node, Op, Replacement, Uses, Value, dims, rule
from lstmconv.ops import Concat, Dense, Elementwise, Reshape, Slice, Softmax, Transpose
from lstmconv.passes.simplify.chains import Layout, applied, chain_behind, layouts, shortest


@rule(Reshape, Transpose)
def shorten_chain(node: Node[Layout], uses: Uses) -> Replacement:
    source, links = chain_behind(node.output)
    if source.type.is_per_channel:
        return None
    shared = max((k + 1 for k, link in enumerate(links[:-1]) if uses[link] > 1), default=0)
    for start in dict.fromkeys([0, shared]):
        base, chain = (source, *links)[start], layouts(links[start:])
        better = shortest(base.shape, chain)
        is_transpose = [*map(type, chain)] == [Reshape] and [*map(type, better)] == [Transpose]
        if is_transpose or len(better) < min(len(chain), len(links) - shared + 1):
            return applied(base, better)
    return None


@rule(Reshape, Transpose)
def lift_into_concat(node: Node[Layout], uses: Uses) -> Replacement:
    """Rearrange the parts instead of the whole, where that cancels more than it adds."""
    joined = node.input.made_by(Concat)
    if not joined or uses[node.input] > 1 or node.input.type.is_per_channel:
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
    """Return the value that `op` turns into `value`, if getting it takes no work at run time."""
    node = value.made_by(Transpose)
    if node and node.op == op:
        return node.input
    if value.type.size == 1 and value.rank < len(op.perm):
        return value if value.rank == 0 or value.data is None else ops.reshape(value, ())
    if ops.is_constant(value):
        return op.inverse(ops.with_rank(value, len(op.perm)))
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
            return moved.op(_op_before(node.op, moved)(*sources))
    return None


def _op_before(op: Op, transpose: Node[Transpose]) -> Any:
    """Return the op that does the same on the input of the transpose, or None."""
    x = transpose.input
    return op.change_axes(AxisChange(transpose.op.inverse.perm, x.shape, x.rank))


@rule(Slice, ops.Pad, ops.Reduce, ops.ArgReduce, ops.CumSum, Softmax, Dense, ops.LayerNorm)
def sink_transpose(node: Node[Any], uses: Uses) -> Replacement:
    moved = node.input.made_by(Transpose)
    op = _op_before(node.op, moved) if moved else None
    if not moved or not op:
        return None
    if uses[node.input] > 1 and isinstance(op, Dense | ops.LayerNorm | Softmax):
        return None
    if isinstance(op, Softmax) and op.axis != moved.input.rank - 1:
        return None  # most kernels take only the last axis
    result = op(moved.input, *node.inputs[1:])
    dropped = op.core_axes(moved.input.shape) if result.rank < moved.input.rank else ()
    kept = [axis for axis in moved.op.perm if axis not in dropped]
    return ops.transpose(result, map(sorted(kept).index, kept))


def _before_reshape(value: Value, moved: Node[Reshape]) -> Value | None:
    source, shape = moved.input, moved.op.shape
    node = value.made_by(Reshape)
    if node and node.op == moved.op and node.input.shape == source.shape:
        return node.input
    if not ops.is_constant(value) or value.type.is_per_channel:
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
