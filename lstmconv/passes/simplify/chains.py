"""Finds the shortest equivalent of a chain of reshapes and transposes.

Each axis is a product of factors. Reshapes regroup and split them, and transposes reorder them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lstmconv.ir import Dim, Shape, Value, dims
from lstmconv.ops import Reshape, Transpose

Layout = Reshape | Transpose


class _Factor(NamedTuple):
    place: tuple[int, ...]
    """Holds the source axis, then the part of each split. Sorting by it gives the source order."""
    size: Dim


_Axes = list[list[_Factor]]


def chain_behind(value: Value) -> tuple[Value, list[Value]]:
    """Return the input of the reshapes and transposes that end in `value`, and their results."""
    links: list[Value] = []
    while value.producer and isinstance(value.producer.op, Layout):
        links.insert(0, value)
        value = value.producer.input
    return value, links


def layouts(links: Sequence[Value]) -> list[Layout]:
    return [link.producer.op for link in links if link.producer]


def applied(source: Value, chain: Sequence[Layout]) -> Value:
    for op in chain:
        source = op(source)
    return source


def shortest(shape: Shape, chain: Sequence[Layout]) -> list[Layout]:
    """Return the shortest equivalent chain. Transposes win ties, as rules see through them."""
    axes: _Axes | None = [[_Factor((a,), dim)] * (dim != 1) for a, dim in enumerate(shape)]
    for op in chain:
        if axes is not None:
            axes = [axes[a] for a in op.perm] if isinstance(op, Transpose) else _regroup(axes, op)
    if axes is None or 0 in shape:
        only_reshapes = all(isinstance(op, Reshape) for op in chain)
        return list(chain[-1:] if only_reshapes else chain)
    return min([*_candidates(shape, axes), list(chain)], key=len)


def _regroup(axes: _Axes, op: Reshape) -> _Axes | None:
    pending = [factor for axis in axes for factor in axis]
    result: _Axes = []
    for dim in op.shape:
        result.append([])
        while dim != 1:
            if not pending:
                return None
            place, size = factor = pending.pop(0)
            if rest := dims.divide(dim, size):
                result[-1].append(factor)
                dim = rest
            elif rest := dims.divide(size, dim):
                result[-1].append(_Factor((*place, 0), dim))
                pending.insert(0, _Factor((*place, 1), rest))
                dim = 1
            else:
                return None
    return None if pending else result


def _candidates(shape: Shape, axes: _Axes) -> list[list[Layout]]:
    result = tuple(dims.product(factor.size for factor in axis) for axis in axes)
    flat = [factor for axis in axes for factor in axis]
    original = sorted(flat)
    found: list[list[Layout]] = [[]] if flat == original and result == shape else []
    order = list(dict.fromkeys(factor.place[0] for factor in flat))
    if flat == [factor for axis in order for factor in original if factor.place[0] == axis]:
        if [dim for dim in result if dim != 1] == [shape[axis] for axis in order]:
            found += [[_transpose_to(order, shape, result)]] if len(shape) == len(result) else []
        found.append([_transpose_to(order, shape, shape), Reshape(result)])
    if flat == original:
        found.append([Reshape(result)])
    filled = [index for index, axis in enumerate(axes) if axis]
    ranked = sorted(filled, key=lambda index: axes[index][0].place)
    if original == [factor for index in ranked for factor in axes[index]]:
        undo = _transpose_to(ranked, result, result)
        found.append([Reshape(tuple(result[axis] for axis in undo.perm)), undo.inverse])
    apart = Reshape(tuple(factor.size for factor in original))
    return [*found, [apart, Transpose(tuple(map(original.index, flat))), Reshape(result)]]


def _transpose_to(order: Sequence[int], shape: Shape, result: Shape) -> Transpose:
    """Put the axes of `order` where `result` is not 1, and the axes of size 1 between them."""
    filled, singletons = iter(order), (axis for axis, dim in enumerate(shape) if dim == 1)
    return Transpose(tuple(next(singletons if dim == 1 else filled) for dim in result))
