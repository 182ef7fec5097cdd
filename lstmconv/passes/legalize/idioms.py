"""Groups of slices and reshapes that formats express with one operator.

These ops exist only on the way to a writer: the simplifier does not see through them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lstmconv import ops
from lstmconv.ir import (
    Dim,
    Graph,
    Inputs,
    Model,
    Node,
    Replacement,
    Shape,
    TensorType,
    Uses,
    Value,
    rule,
    transform,
)
from lstmconv.ops import Concat, Movement, Reshape, Slice
from lstmconv.passes.legalize.decompositions.layout import picked_axes


@dataclass(frozen=True)
class Split(Movement):
    """Into equal parts. With `drops_axis`, each has size 1 there and loses that axis."""

    axis: int
    parts: int
    drops_axis: bool = False

    folds = False

    @property
    def variant(self) -> str:
        return "unstack" if self.drops_axis else "split"

    def infer(self, x: TensorType) -> tuple[TensorType, ...]:
        kept = () if self.drops_axis else (x.shape[self.axis] // self.parts,)
        return (x.with_shape(x.shape[: self.axis] + kept + x.shape[self.axis + 1 :]),) * self.parts


@dataclass(frozen=True)
class Stack(Movement):
    axis: int

    folds = False

    def infer(self, *parts: TensorType) -> TensorType:
        shape = parts[0].shape
        return parts[0].with_shape((*shape[: self.axis], len(parts), *shape[self.axis :]))


@dataclass(frozen=True)
class Pick(Movement):
    """One index on each of `axes`, which are dropped."""

    axes: tuple[int, ...]
    indices: Shape

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(dim for axis, dim in enumerate(x.shape) if axis not in self.axes)


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


def _is_plain(value: Value) -> bool:
    q = value.type.quantization
    return q is None or q.axis is None


@rule(Reshape)
def find_pick(node: Node[Reshape], uses: Uses) -> Replacement:
    sliced = node.input.made_by(Slice)
    if not sliced or uses[node.input] > 1 or not _is_plain(sliced.input):
        return None
    axes = sliced.op.core_axes(sliced.input.shape)
    if any(sliced.op.counts[axis] != 1 for axis in axes):
        return None
    units = [a for a, dim in enumerate(node.input.shape) if dim == 1 and a not in axes]
    extras = [] if picked_axes(sliced.op) else [*([unit] for unit in units), units]
    for extra in ([], *extras):
        dropped = sorted(axes + extra)
        if _without(node.input.shape, dropped) == node.op.shape:
            return Pick(tuple(dropped), tuple(sliced.op.starts[a] for a in dropped))(sliced.input)
    return None


@rule(Concat)
def find_stack(node: Node[Concat], uses: Uses) -> Replacement:
    axis, sources = node.op.axis, []
    for part in node.operands:
        raised = part.made_by(Reshape)
        if (
            not raised
            or part.shape[axis] != 1
            or raised.input.shape != _without(part.shape, [axis])
        ):
            return None
        sources.append(raised.input)
    return Stack(axis)(*sources) if _is_plain(node.output) else None


def find_splits(model: Model, supports: Callable[[Node[Any]], bool]) -> Model:
    """Slices that share out a tensor become one `Split`. Some formats can drop the axis too."""
    places = {
        node: place
        for graph in model.graph.with_nested()
        for node, place in _parts(graph, supports)
    }
    made: dict[tuple[Split, Value], Sequence[Value]] = {}

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        x = inputs[0] if inputs else None
        if x and isinstance(node.op, Reshape) and (raised := x.made_by(Reshape)):
            return [node.op(raised.input)] if raised.input.made_by(Split) else None
        if not x or node not in places:
            return None
        op, index = places[node]
        if (op, x) not in made:
            made[op, x] = op.apply(x)
        return [ops.reshape(made[op, x][index], node.output.shape)]

    return model.with_graph(transform(model.graph, visit)) if places else model


def _parts(
    graph: Graph, supports: Callable[[Node[Any]], bool]
) -> Iterator[tuple[Node[Any], tuple[Split, int]]]:
    for x, users in graph.users.items():
        groups: dict[tuple[int, Dim], list[Node[Slice]]] = {}
        for node in users:
            if type(node.op) is Slice and len(axes := node.op.core_axes(x.shape)) == 1:
                groups.setdefault((axes[0], node.op.counts[axes[0]]), []).append(node)
        for (axis, count), nodes in groups.items():
            starts = {node.op.starts[axis]: node for node in nodes if node.op.steps[axis] == 1}
            ordered = [starts.get(index * count) for index in range(len(nodes))]
            if not all(ordered) or count * len(nodes) != x.shape[axis] or not _is_plain(x):
                continue
            drops = count == 1 and all(_only_dropped(graph, node, axis) for node in nodes)
            op = Split(axis, len(nodes), drops)
            if supports(Node(op, [x], op.infer(x.type))):
                yield from ((node, (op, index)) for index, node in enumerate(ordered) if node)


def _only_dropped(graph: Graph, node: Node[Slice], axis: int) -> bool:
    dropped = Reshape(_without(node.output.shape, [axis]))
    return any(user.op == dropped for user in graph.users.get(node.output, []))


OPS = (Split, Stack, Pick)
RULES = (find_pick, find_stack)
