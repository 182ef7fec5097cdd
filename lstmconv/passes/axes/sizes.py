"""Finds sizes for a model's dynamic axes at which its graph works."""

from collections.abc import Iterator
from typing import Any

from lstmconv.errors import InvalidModelError
from lstmconv.ir import Bindings, Dim, Graph, Model, Node, Symbol, TensorType, dims
from lstmconv.ops import Pad

# Every small size comes first, and then round ones, which suit strides, windows and reshapes.
_SIZES = sorted(
    {*range(1, 33), *(m << k for m in (1, 3, 5, 7, 15, 25, 125, 315) for k in range(15))}
)
_LARGEST = 1 << 17


def candidate_sizes(least: int) -> list[int]:
    return [least, *(size for size in _SIZES if least < size <= _LARGEST)]


class SizeSearch:
    """Tries sizes for the dynamic axes, apart from those that are `pinned`."""

    def __init__(self, model: Model, pinned: Bindings | None = None) -> None:
        self._pinned = dict(pinned or {})
        self.free = [symbol for symbol in model.symbols if symbol not in self._pinned]
        self._nodes = list(_dynamic_nodes(model.graph, set(model.symbols))) if self.free else []
        self._known: dict[tuple[Dim, ...], bool] = {}

    def uniform(self, least: int) -> dict[Symbol, Dim]:
        """Return the smallest size from `least` on that works for all the axes at once."""
        options = [self._pinned | dict.fromkeys(self.free, n) for n in candidate_sizes(least)]
        return next(filter(self.fits, options), options[0])

    def smallest(self) -> dict[Symbol, Dim]:
        """Return small sizes that work, with 1 for each axis that can have it."""
        sizes = self.uniform(1)
        for symbol in self.free:
            sizes = shorter if self.fits(shorter := sizes | {symbol: 1}) else sizes
        return sizes

    def fits(self, sizes: Bindings) -> bool:
        key = tuple(sizes[symbol] for symbol in self.free)
        if key not in self._known:
            try:
                self._known[key] = all(_takes(node, sizes) for node in self._nodes)
            except InvalidModelError:
                self._known[key] = False
        return self._known[key]


def _dynamic_nodes(graph: Graph, axes: set[Symbol]) -> Iterator[Node[Any]]:
    """Yield a node for each distinct demand on the axes that involves no other symbol."""
    seen = set()
    for node in graph.walk():
        types = tuple(value.type for value in (*node.operands, *node.outputs))
        symbols = {*node.op.symbols, *dims.symbols_in(d for each in types for d in each.shape)}
        if symbols and symbols <= axes and not node.op.graphs and (node.op, types) not in seen:
            seen.add((node.op, types))
            yield node


def _takes(node: Node[Any], sizes: Bindings) -> bool:
    def bound(type_: TensorType) -> TensorType:
        return type_.with_shape(dims.substitute(dim, sizes) for dim in type_.shape)

    op = node.op.bound(sizes)
    op.infer(*(value and bound(value.type) for value in node.inputs))
    if isinstance(op, Pad) and op.mode != "constant":
        widths = zip(op.before, op.after, bound(node.input.type).shape)
        if any(dims.at_least(pad, size) for *pads, size in widths for pad in pads):
            return False
    shapes = (zip(value.shape, bound(value.type).shape) for value in node.outputs)
    return all(dim == 0 or dims.at_least(size, 1) for shape in shapes for dim, size in shape)
