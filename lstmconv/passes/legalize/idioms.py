"""Groups of slices and reshapes that formats express with one operator.

These ops exist only on the way to a writer: the simplifier does not see through them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lstmconv import ops
from lstmconv.ir import Dim, Graph, Inputs, Model, Node, Shape, TensorType, Value
from lstmconv.ir.rewrite import Replacement, Uses, rule, transform
from lstmconv.ops import Concat, Movement, Reshape, Slice
from lstmconv.passes.legalize.decompositions.layout import picked_axes
from lstmconv.passes.simplify.chains import chain_behind
from lstmconv.passes.target import Target


@dataclass(frozen=True)
class Split(Movement):
    """Splits an axis into equal parts. With `drops_axis`, each part has size 1 and loses it."""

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
    """Takes one index on each of `axes`, and drops those axes."""

    axes: tuple[int, ...]
    indices: Shape

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return x.with_shape(dim for axis, dim in enumerate(x.shape) if axis not in self.axes)


def _without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


@rule(Reshape)
def find_pick(node: Node[Reshape], uses: Uses) -> Replacement:
    sliced = node.input.made_by(Slice)
    if not sliced or uses[node.input] > 1 or sliced.input.type.is_per_channel:
        return None
    axes = sliced.op.core_axes(sliced.input.shape)
    if any(sliced.op.counts[axis] != 1 for axis in axes):
        return None
    singletons = [a for a, dim in enumerate(node.input.shape) if dim == 1 and a not in axes]
    extras = [] if picked_axes(sliced.op) else [*([axis] for axis in singletons), singletons]
    for extra in ([], *extras):
        dropped = sorted(axes + extra)
        if _without(node.input.shape, dropped) == node.op.shape:
            return Pick(tuple(dropped), tuple(sliced.op.starts[a] for a in dropped))(sliced.input)
    return None


@rule(Concat)
def find_stack(node: Node[Concat], uses: Uses) -> Replacement:
    axis, sources = node.op.axis, []
    for part in node.operands:
        reshape, squeezed = part.made_by(Reshape), _without(part.shape, [axis])
        if not reshape or part.shape[axis] != 1 or reshape.input.shape != squeezed:
            return None
        sources.append(reshape.input)
    return None if node.output.type.is_per_channel else Stack(axis)(*sources)


def find_splits(model: Model, target: Target) -> Model:
    """Replace the slices that partition a tensor by one `Split`, which may also drop the axis."""
    places = dict(part for graph in model.graph.with_nested() for part in _parts(graph, target))
    made: dict[tuple[Split, Value], Sequence[Value]] = {}

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        x = inputs[0] if inputs else None
        if x and isinstance(node.op, Reshape) and (reshape := x.made_by(Reshape)):
            return [node.op(reshape.input)] if reshape.input.made_by(Split) else None
        if not x or node not in places:
            return None
        op, index = places[node]
        if (op, x) not in made:
            made[op, x] = op.apply(x)
        return [ops.reshape(made[op, x][index], node.output.shape)]

    return model.with_graph(transform(model.graph, visit)) if places else model


def _parts(graph: Graph, target: Target) -> Iterator[tuple[Node[Any], tuple[Split, int]]]:
    for x, users in graph.users.items():
        groups: dict[tuple[int, Dim], list[Node[Slice]]] = {}
        for node in users:
            if type(node.op) is Slice and len(axes := node.op.core_axes(x.shape)) == 1:
                groups.setdefault((axes[0], node.op.counts[axes[0]]), []).append(node)
        for (axis, count), nodes in groups.items():
            starts = {node.op.starts[axis]: node for node in nodes if node.op.steps[axis] == 1}
            ordered = [starts.get(index * count) for index in range(len(nodes))]
            if not all(ordered) or count * len(nodes) != x.shape[axis] or x.type.is_per_channel:
                continue
            drops = count == 1 and all(_is_squeezed(graph, node, axis) for node in nodes)
            op = Split(axis, len(nodes), drops)
            if target.accelerator and _first_meets_another(graph, [n.output for n in ordered if n]):
                continue
            if target.supports(Node(op, [x], op.infer(x.type))):
                yield from ((node, (op, index)) for index, node in enumerate(ordered) if node)


def _first_meets_another(graph: Graph, parts: Sequence[Value]) -> bool:
    """A GPU folds the ops after a split's first part into it, where the others are not written yet.

    It folds an op only if that is the sole reader of the result before it.
    """
    value, others = parts[0], set(parts[1:])
    while len(readers := set(graph.users.get(value, ()))) == 1:
        (node,) = readers
        if any(chain_behind(each)[0] in others for each in node.operands):
            return True
        if not isinstance(node.op, ops.Elementwise | Reshape | ops.Transpose):
            break
        value = node.output
    return False


def _is_squeezed(graph: Graph, node: Node[Slice], axis: int) -> bool:
    dropped = Reshape(_without(node.output.shape, [axis]))
    return any(user.op == dropped for user in graph.users.get(node.output, []))


OPS = (Split, Stack, Pick)
RULES = (find_pick, find_stack)
