"""Finds sizes for a model's dynamic axes at which its graph works."""

from collections import ChainMap
from collections.abc import Iterator
from itertools import chain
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
        self._nodes = dict(_dynamic_nodes(model.graph, set(model.symbols))) if self.free else {}
        self._users: dict[Symbol, list[Node[Any]]] = {symbol: [] for symbol in model.symbols}
        for node, symbols in self._nodes.items():
            for symbol in symbols:
                self._users[symbol].append(node)
        self._known: dict[tuple[Node[Any], tuple[Dim, ...]], bool] = {}

    def groups(self) -> list[list[Symbol]]:
        """Return the sets of axes that are usually equal: those of one name, or that broadcast."""
        named: dict[str, list[Symbol]] = {}
        for symbol in self.free:
            named.setdefault(symbol.declared_as or symbol.name, []).append(symbol)
        group_of = {symbol: group for group in named.values() for symbol in group}
        for first, *others in self.broadcasts():
            for other in (each for each in others if group_of[each] is not group_of[first]):
                group_of[first].extend(moved := group_of[other])
                group_of.update(dict.fromkeys(moved, group_of[first]))
        return list({id(group): group for group in group_of.values()}.values())

    def broadcasts(self) -> Iterator[list[Symbol]]:
        """Yield the free axes that meet in each size that is a broadcast."""
        free = set(self.free)
        for dim in dict.fromkeys(dim for node in self._nodes for dim in node.output.shape):
            if len(parts := dims.broadcast_parts(dim)) > 1:
                own = [symbols[0] for part in parts if len(symbols := dims.symbols_in([part])) == 1]
                if own := [symbol for symbol in own if symbol in free]:
                    yield own

    def uniform(self, least: int) -> dict[Symbol, Dim]:
        """Return the smallest size from `least` on that works for all the axes at once."""
        sizes = [*candidate_sizes(least), 1]
        options = [self._pinned | dict.fromkeys(self.free, size) for size in sizes]
        with_empty = (each for each in options if self.fits(each, empty=True))
        return next(chain(filter(self.fits, options), with_empty), options[0])

    def smallest(self) -> dict[Symbol, Dim]:
        """Return small sizes that work, with 1 for each axis that can have it."""
        sizes = self.uniform(1)
        for symbol in self.free:
            self.change(sizes, {symbol: 1})
        return sizes

    def fits(self, sizes: Bindings, empty: bool = False) -> bool:
        return all(self._takes(node, sizes, empty) for node in self._nodes)

    def change(self, sizes: dict[Symbol, Dim], new: Bindings, empty: bool = False) -> bool:
        """Update `sizes` if the nodes that use the new ones take them, with `empty` tensors too."""
        wanted = ChainMap(dict(new), sizes)
        changed = (symbol for symbol, size in new.items() if size != sizes[symbol])
        nodes = dict.fromkeys(node for symbol in changed for node in self._users[symbol])
        if fits := all(self._takes(node, wanted, empty) for node in nodes):
            sizes.update(new)
        return fits

    def _takes(self, node: Node[Any], sizes: Bindings, empty: bool = False) -> bool:
        key = node, (empty, *(sizes[symbol] for symbol in self._nodes[node]))
        if key not in self._known:
            try:
                self._known[key] = _takes(node, sizes, empty)
            except InvalidModelError:
                self._known[key] = False
        return self._known[key]


def _dynamic_nodes(graph: Graph, axes: set[Symbol]) -> Iterator[tuple[Node[Any], set[Symbol]]]:
    """Yield a node for each distinct demand on the axes that involves no other symbol."""
    seen = set()
    for node in graph.walk():
        types = tuple(value.type for value in (*node.operands, *node.outputs))
        symbols = {*node.op.symbols, *dims.symbols_in(d for each in types for d in each.shape)}
        if symbols and symbols <= axes and not node.op.graphs and (node.op, types) not in seen:
            seen.add((node.op, types))
            yield node, symbols


def _takes(node: Node[Any], sizes: Bindings, empty: bool) -> bool:
    def bound(type_: TensorType) -> TensorType:
        return type_.with_shape(dims.substitute(dim, sizes) for dim in type_.shape)

    op = node.op.bound(sizes)
    op.infer(*(value and bound(value.type) for value in node.inputs))
    if isinstance(op, Pad) and op.mode != "constant":
        widths = zip(op.before, op.after, bound(node.input.type).shape)
        if any(dims.at_least(pad, size) for *pads, size in widths for pad in pads):
            return False
    shapes = (zip(value.shape, bound(value.type).shape) for value in node.outputs)
    least = 0 if empty and (op.moves_only or op.core_rank == 0) else 1
    if empty and least and any(0 in bound(value.type).shape for value in node.operands):
        return False  # runtimes fail on, or disagree about, the sum or the mean of nothing
    return all(dim == 0 or dims.at_least(size, least) for shape in shapes for dim, size in shape)
