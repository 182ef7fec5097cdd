"""Read Einsum as transposes and matrix products."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.ir import Dim, Value, dims

_DOTS = "01234567"
"""These name the axes that an ellipsis stands for, aligned at the right."""


class _Term(NamedTuple):
    x: Value
    axes: str

    def sizes(self, axes: Iterable[str]) -> list[Dim]:
        return [self.x.shape[self.axes.index(axis)] for axis in axes]

    def arranged(self, axes: Sequence[str]) -> Value:
        """Transpose to these axes in this order, and sum over the others."""
        kept = [axis for axis in self.axes if axis in axes]
        summed = (index for index, axis in enumerate(self.axes) if axis not in axes)
        return ops.transpose(ops.reduce("sum", self.x, summed), map(kept.index, axes))

    def stretched(self, sizes: Mapping[str, Dim]) -> "_Term":
        """Broadcast the named axes to these sizes."""
        shape = (sizes.get(axis, dim) for axis, dim in zip(self.axes, self.x.shape))
        return _Term(ops.broadcast(self.x, tuple(shape)), self.axes)


@reads("Einsum")
def read_einsum(node: SourceNode) -> Value:
    equation = node.string("equation").replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    require(given.count(",") + 1 == len(node.inputs), f"{equation!r} does not fit the inputs")
    terms = [_term(x, axes) for x, axes in zip(node.inputs, given.split(","))]
    used = "".join(term.axes for term in terms)
    dots = "".join(axis for axis in _DOTS if axis in used)
    once = sorted(axis for axis in used if used.count(axis) == 1 and axis not in dots)
    wanted = wanted.replace("...", dots) if arrow else dots + "".join(once)
    require(len(set(wanted) & set(used)) == len(wanted), f"{equation!r} has a wrong result")
    total = terms.pop(0)
    while terms:
        total = _product(total, terms.pop(0), wanted + "".join(term.axes for term in terms))
    return total.arranged(wanted)


def _term(x: Value, axes: str) -> _Term:
    hidden = max(x.rank - len(axes.replace("...", "")), 0)
    named = axes.replace("...", _DOTS[len(_DOTS) - hidden :])
    require(len(named) == x.rank, f"the axes {axes!r} do not fit {x.type}")
    if len(set(named)) < len(named):
        raise UnsupportedError("an Einsum that takes a diagonal is not supported")
    return _Term(x, named)


def _product(a: _Term, b: _Term, needed: str) -> _Term:
    shared = [axis for axis in a.axes if axis in b.axes]
    batch = [axis for axis in shared if axis in needed]
    summed = [axis for axis in shared if axis not in needed]
    rows, columns = ([k for k in term.axes if k in needed and k not in shared] for term in (a, b))
    # A matrix product broadcasts its batch axes, but not those that it sums over. It fails the
    # call where one dynamic axis differs, whereas two that are merged could make up for each other.
    common = dict(zip(summed, dims.broadcast(tuple(a.sizes(summed)), tuple(b.sizes(summed)))))
    unsure = [k for k in summed if a.sizes(k) != b.sizes(k) and 1 not in a.sizes(k) + b.sizes(k)]
    if len(unsure) == 1:
        del common[unsure[0]]
    a, b = a.stretched(common), b.stretched(common)

    def matrices(term: _Term, down: list[str], across: list[str]) -> Value:
        merged = (dims.product(term.sizes(axes)) for axes in (down, across))
        return ops.reshape(term.arranged(batch + down + across), (*term.sizes(batch), *merged))

    result = ops.matmul(matrices(a, rows, summed), matrices(b, summed, columns))
    shape = (*result.shape[:-2], *a.sizes(rows), *b.sizes(columns))
    return _Term(ops.reshape(result, shape), "".join(batch + rows + columns))
