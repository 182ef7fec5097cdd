"""Ops that move elements to places that their attributes fix, or that a loop counts."""

from lstmconv import ops
from lstmconv.formats.c.lowering.primitives import Windows
from lstmconv.formats.c.rules.sizes import size_formula
from lstmconv.formats.c.tensors import Axis, Tensor, literal
from lstmconv.formats.c.writer import Writer, writes
from lstmconv.ir import Dim, LoopCounter, Node, dims


@writes(ops.Reshape)
def write_reshape(node: Node[ops.Reshape], w: Writer, x: Tensor) -> Tensor:
    return w.reshaped(x, node.output.type.static_shape)


@writes(ops.Transpose)
def write_transpose(node: Node[ops.Transpose], w: Writer, x: Tensor) -> Tensor:
    return x.with_last(*node.op.perm)


@writes(ops.Broadcast)
def write_broadcast(node: Node[ops.Broadcast], w: Writer, x: Tensor) -> Tensor:
    return w.reusable(x).broadcast(node.output.type.static_shape)


@writes(ops.Slice)
def write_slice(node: Node[ops.Slice], w: Writer, x: Tensor) -> Tensor:
    """A start that is not sure to be inside its axis is checked when the code runs."""
    op, starts = node.op, {}
    axes = [Axis(n, k, op.steps[k]) for k, n in enumerate(node.output.type.static_shape)]
    for k, (start, (count, _, step)) in enumerate(zip(op.starts, axes)):
        span = (count - 1) * step
        low, high = max(-span, 0), x.shape[k] - 1 - max(span, 0)
        is_safe = _is_counted(start) and dims.at_least(start, low) and dims.at_least(high, start)
        starts[k] = start if is_safe else w.checked(size_formula(start, w), low, high)
    y = x.reindexed(axes, starts)
    return y if tuple(starts.values()) == op.starts else w.copy(y, "slice")


def _is_counted(size: Dim) -> bool:
    """Say whether a size is a polynomial in the counters of loops."""
    terms = () if isinstance(size, int) else size.terms
    return all(isinstance(atom, LoopCounter) for atoms, _ in terms for atom in atoms)


@writes(Windows)
def write_windows(node: Node[Windows], w: Writer, x: Tensor) -> Tensor:
    op, shape = node.op, node.output.type.static_shape
    space = range(1, len(x.shape) - 1)
    sources, steps = (0, *space, *space, space.stop), (1, *op.strides, *op.dilations, 1)
    return w.reusable(x).reindexed([*map(Axis, shape, sources, steps)])


@writes(ops.Concat)
def write_concat(node: Node[ops.Concat], w: Writer, *parts: Tensor) -> Tensor:
    y, axis, start = w.result(node), node.op.axis, 0
    for part in parts:
        w.assign(y.narrowed(axis, start, part.shape[axis]), part)
        start += part.shape[axis]
    return y


@writes(ops.Pad)
def write_pad(node: Node[ops.Pad], w: Writer, x: Tensor) -> Tensor:
    y = inside = w.result(node)
    fill = literal(node.op.value, y.dtype)
    for axis, (before, size) in enumerate(zip(dims.static(node.op.before), x.shape)):
        w.assign(inside.narrowed(axis, 0, before), fill)
        w.assign(inside.narrowed(axis, before + size, y.shape[axis] - before - size), fill)
        inside = inside.narrowed(axis, before, size)
    w.assign(inside, x)
    return y
