"""Broadcast the start of a loop's value that gains axes on the first trip, where that is exact."""

from collections.abc import Mapping, Sequence
from itertools import dropwhile

from lstmconv import ops
from lstmconv.ir import AxisChange, Shape, Value, dims


def widened(initial: Sequence[Value], later: Sequence[Value]) -> list[Value] | None:
    """Return the starts in their later shapes, if some gain axes and can be broadcast to them."""
    gains = {k: after.shape for k, after in enumerate(later) if after.rank > initial[k].rank}
    sizes = (
        pair for k, shape in gains.items() for pair in zip(initial[k].shape[::-1], shape[::-1])
    )
    if not gains or any(before not in (1, after) for before, after in sizes):
        return None
    if any(
        dims.depends_on_data(*shape) or any(map(dims.is_counted, shape)) for shape in gains.values()
    ):
        return None
    return [ops.broadcast(v, gains[k]) if k in gains else v for k, v in enumerate(initial)]


def computes_alike(
    narrow: Sequence[Value], wide: Sequence[Value], parameters: Mapping[Value, Value]
) -> bool:
    """Prove that two readings of a body give the same results.

    The second has broadcast parameters. Each of its values must be a broadcast of the first's.
    """
    if [value.type for value in narrow] != [value.type for value in wide]:
        return False
    pairs = list(zip(narrow, wide))
    seen = set(parameters.items())
    for pair in pairs:
        a, b = map(_without_leading_ones, pair)
        if a is not b and (a, b) not in seen:
            seen.add((a, b))
            if not _is_same_step(a, b):
                return False
            pairs += (
                zip(a.producer.operands, b.producer.operands) if a.producer and b.producer else ()
            )
    return True


def _is_same_step(a: Value, b: Value) -> bool:
    """Return whether b is a broadcast of a, if its operands are broadcasts of those of a."""
    first, second = a.producer, b.producer
    if a.data is not None and b.data is not None:
        return a.type == b.type and a.data.tobytes() == b.data.tobytes()
    if not first or not second or len(first.operands) != len(second.operands):
        return False
    if first.outputs.index(a) != second.outputs.index(b):
        return False
    changed = [x.shape != y.shape for x, y in zip(first.operands, second.operands)]
    if not any(changed) or isinstance(first.op, ops.Elementwise):
        return bool(first.op == second.op)
    x, y = first.input, second.input
    if any(changed[1:]) or x.shape[-1:] != y.shape[-1:]:
        return False
    if isinstance(first.op, ops.MatMul | ops.Dense):
        return bool(first.op == second.op)
    sources = (*[None] * (y.rank - x.rank), *range(x.rank))
    change = AxisChange(sources, y.shape, x.rank)
    return y.shape[y.rank - x.rank :] == x.shape and first.op.change_axes(change) == second.op


def _without_leading_ones(value: Value) -> Value:
    while (node := value.made_by(ops.Reshape)) and _core(node.input.shape) == _core(value.shape):
        value = node.input
    return value


def _core(shape: Shape) -> Shape:
    return tuple(dropwhile(lambda dim: dim == 1, shape))
