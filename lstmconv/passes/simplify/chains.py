"""The shortest way to do what a chain of reshapes and transposes does.

Axes are followed as strands: a reshape regroups and splits strands, and a transpose reorders them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lstmconv.ir import Dim, Shape, Value, dims
from lstmconv.ops import Reshape, Transpose

Layout = Reshape | Transpose


class _Strand(NamedTuple):
    place: tuple[int, ...]
    """The source axis, then which part of each split: sorting by it gives the source's order."""
    size: Dim


_Axes = list[list[_Strand]]


def chain_behind(value: Value) -> tuple[Value, list[Value]]:
    """Where the reshapes and transposes that end in `value` start, and the result of each."""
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
    """A transpose is preferred to a reshape that does the same, as other rules see through it."""
    axes: _Axes | None = [[_Strand((a,), dim)] * (dim != 1) for a, dim in enumerate(shape)]
    for op in chain:
        if axes is not None:
            axes = [axes[a] for a in op.perm] if isinstance(op, Transpose) else _regroup(axes, op)
    if axes is None or 0 in shape:
        only_reshapes = all(isinstance(op, Reshape) for op in chain)
        return list(chain[-1:] if only_reshapes else chain)
    return min([*_candidates(shape, axes), list(chain)], key=len)


def _regroup(axes: _Axes, op: Reshape) -> _Axes | None:
    pending = [strand for axis in axes for strand in axis]
    result: _Axes = []
    for dim in op.shape:
        result.append([])
        while dim != 1:
            if not pending:
                return None
            place, size = strand = pending.pop(0)
            if rest := dims.divide(dim, size):
                result[-1].append(strand)
                dim = rest
            elif rest := dims.divide(size, dim):
                result[-1].append(_Strand((*place, 0), dim))
                pending.insert(0, _Strand((*place, 1), rest))
                dim = 1
            else:
                return None
    return None if pending else result


def _candidates(shape: Shape, axes: _Axes) -> list[list[Layout]]:
    result = tuple(dims.product(strand.size for strand in axis) for axis in axes)
    flat = [strand for axis in axes for strand in axis]
    original = sorted(flat)
    found: list[list[Layout]] = [[]] if flat == original and result == shape else []
    order = list(dict.fromkeys(strand.place[0] for strand in flat))
    if flat == [strand for axis in order for strand in original if strand.place[0] == axis]:
        if [dim for dim in result if dim != 1] == [shape[axis] for axis in order]:
            found += [[_spread(order, shape, result)]] if len(shape) == len(result) else []
        found.append([_spread(order, shape, shape), Reshape(result)])
    if flat == original:
        found.append([Reshape(result)])
    filled = [index for index, axis in enumerate(axes) if axis]
    ranked = sorted(filled, key=lambda index: axes[index][0].place)
    if original == [strand for index in ranked for strand in axes[index]]:
        undo = _spread(ranked, result, result)
        found.append([Reshape(tuple(result[axis] for axis in undo.perm)), undo.inverse])
    apart = Reshape(tuple(strand.size for strand in original))
    return [*found, [apart, Transpose(tuple(map(original.index, flat))), Reshape(result)]]


def _spread(order: Sequence[int], shape: Shape, result: Shape) -> Transpose:
    """Put the axes of `order` where `result` is not 1, and the axes of size 1 between them."""
    filled, units = iter(order), (axis for axis, dim in enumerate(shape) if dim == 1)
    return Transpose(tuple(next(units if dim == 1 else filled) for dim in result))
