"""Rebuilding a graph of fixed sizes on inputs that have symbols for some of their axes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.ir import AxisMap, Bindings, Dim, Symbol, dims, replay
from lstmconv.ir.graph import Graph, Inputs, Node, Op, Sizes, Value, sizes
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.attributes import RESIZE_RULES, ResizedAxis
from lstmconv.passes.axes.factors import Factors, Layouts
from lstmconv.passes.axes.mapping import input_maps, rewrapped
from lstmconv.passes.state.slots import sources

_LEAST_GLOBAL = 4
"""A smaller pool may cover its axis by chance."""
_REPEATS: dict[type[Op], str] = {ops.Broadcast: "shape", ops.Tile: "repeats"}


class AxisPropagator:
    """Each new tensor has the shape of the old one, once the symbols have their old sizes."""

    def __init__(self, exported: Bindings, steps: Collection[Dim], repeats: bool) -> None:
        """`steps` are the units that are time. With `repeats`, a repeat to an old size follows."""
        self.diagnostics = Diagnostics()
        self.layouts = Layouts(exported, self.diagnostics)
        self._steps, self._repeats = steps, repeats
        self._lengths: dict[Dim, Dim] = {n: s.dim for s, n in exported.items() if n != 1}
        self._trips: dict[Symbol, Dim] = {}

    def outputs(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        homes = {u: k for value in inputs[::-1] for u, k in self.layouts.units(value).items()}
        results = replay(graph, inputs, visit=self._visit)
        return [self._at_home(new, old, homes) for new, old in zip(results, graph.outputs)]

    def _at_home(self, x: Value, old: Value, homes: dict[Dim, int]) -> Value:
        """A unit gets an axis of its own: where the inputs have it, or where ONNX's layers do."""
        for unit, axis in self.layouts.units(x).items():
            free = [k for k, dim in enumerate(x.shape[:-1]) if dim in (1, unit)]
            if free and unit not in self._steps and _has_directions(old):
                place = free[-1]
            elif homes[unit] in free or x.shape[axis] == unit or not free:
                place = homes[unit] if homes[unit] in free else axis
            else:
                place = free[-1]
            x = x if place == axis else self.layouts.moved(x, unit, place)
        return x

    def _visit(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        op, operands = unwrapped(node.op), [value for value in inputs if value]
        if not any(self.layouts.follows(*value.shape) for value in operands):
            changed, given = self._repeated(op), self._with_bound(node, inputs)
            return None if changed == op and given is inputs else changed.apply(*given)
        if isinstance(op, ops.Reshape):
            return [self.layouts.reshaped(operands[0], op.shape)]
        if isinstance(node.op, ops.Pool) and (pooled := self._global_pool(node, operands[0])):
            return [pooled]
        if isinstance(op, ops.Loop):
            return self._loop(node, operands)
        if isinstance(op, ops.If):
            return None
        if isinstance(op, ops.Recurrent):
            node = self._in_layout_of_input(node, operands[0])
        maps = input_maps(node)
        given = self._with_units_placed(node, list(inputs), maps)
        handed_on = self._align(node, given, maps)
        op = self._repeated(self._adapted(node, given, maps))
        op = op.with_extents({k: dims.product(f) for k, f in handed_on.items()})
        outputs = rewrapped(node.op, op).apply(*self._with_bound(node, given))
        for value, kept in zip(outputs, node.op.output_axes_mapping(node)):
            axes = enumerate(value.shape)
            self.layouts.given(value, (handed_on.get(kept.get(k, -1), (dim,)) for k, dim in axes))
        if isinstance(op, ops.Window):
            self._lengths |= {
                self.layouts.old(dim): dim
                for dim, stride in zip(outputs[0].shape[1:], op.strides)
                if stride > 1 and self.layouts.follows(dim) and self.layouts.old(dim) != 1
            }
        return outputs

    def _global_pool(self, node: Node[ops.Pool], x: Value) -> Value | None:
        op, space = node.op, node.input.shape[1:-1]
        axes = [k for k, size in enumerate(op.kernel, 1) if size > 1]
        is_whole = not op.is_padded and all(op.kernel[k - 1] == space[k - 1] for k in axes)
        resized = [op.kernel[k - 1] for k in axes if self.layouts.follows(x.shape[k])]
        if not is_whole or max(resized, default=0) < _LEAST_GLOBAL:
            return None
        if any(node.output.shape[k] != x.shape[k] for k in range(1, x.rank - 1) if k not in axes):
            return None
        text = f"{node.place}: a pool over all {max(resized)} positions still takes them all"
        self.diagnostics.note("size-assumed", text, node.place)
        return ops.reduce("max" if op.kind == "max" else "mean", x, axes, keep=True)

    def _with_units_placed(
        self, node: Node[Any], inputs: list[Value | None], maps: Sequence[AxisMap]
    ) -> list[Value | None]:
        """A unit goes to an axis that the op treats position by position, or to a layer's steps."""
        layouts = self.layouts
        for unit in dict.fromkeys(u for value in inputs if value for u in layouts.units(value)):
            holders = {k: v for k, v in enumerate(inputs) if v and unit in layouts.units(v)}
            if unit in self._steps and _takes_one_step(node):
                axes = dict.fromkeys(holders, node.op.time_axis)
                if any(value.rank != 3 for value in holders.values()):
                    raise UnsupportedError("its state is computed from the step's own input")
            else:
                axes = self._common_axes(node, unit, holders, maps)
            places = {
                (layouts.units(v)[unit] == axes[k], layouts.of(v)[axes[k]])
                for k, v in holders.items()
            }
            if len(places) > 1 or not places.pop()[0]:
                for k, value in holders.items():
                    inputs[k] = layouts.moved(value, unit, axes[k])
        return inputs

    def _common_axes(
        self, node: Node[Any], unit: Dim, holders: dict[int, Value], maps: Sequence[AxisMap]
    ) -> dict[int, int]:
        """For each input that holds the unit, an axis; all of them are one axis of the output."""
        sources = {k: {to: axis for axis, to in maps[k].items()} for k in holders}
        common = set.intersection(*map(set, sources.values()))
        if not common:
            raise UnsupportedError("it would mix the rows or the steps of an axis that was 1")
        now = [maps[k].get(self.layouts.units(value)[unit]) for k, value in holders.items()]
        best = min(common, key=lambda to: (node.output.shape[to] != 1, to not in now, to))
        return {k: each[best] for k, each in sources.items()}

    def _align(
        self, node: Node[Any], inputs: list[Value | None], maps: Sequence[AxisMap]
    ) -> dict[int, Factors]:
        """Give all inputs the resized axes that the op hands on, and say which those are."""
        axes = [(k, a, to) for k, kept in enumerate(maps) if inputs[k] for a, to in kept.items()]
        found = [(to, self.layouts.of(x)[a]) for k, a, to in axes if (x := inputs[k])]
        found.sort(key=lambda each: sum(map(self.layouts.follows, each[1])))
        handed_on = {to: factors for to, factors in found if self.layouts.follows(*factors)}
        broadcasts = isinstance(unwrapped(node.op), ops.Elementwise | ops.MatMul)
        for k, axis, to in axes:
            if to in handed_on and (x := inputs[k]):
                inputs[k] = self.layouts.stretched(x, axis, handed_on[to], broadcasts)
        return handed_on

    def _adapted(self, node: Node[Any], inputs: Inputs, maps: Sequence[AxisMap]) -> Op:
        """Return the node's op, with its attributes adapted to each resized core axis."""
        op = unwrapped(node.op)
        for old, new, kept in zip(node.inputs, inputs, maps):
            for index, dim in enumerate(new.shape if old and new else ()):
                if index in kept or not self.layouts.follows(dim):
                    continue
                size, rule = self.layouts.old(dim), RESIZE_RULES.find(op)
                is_data = old is node.input or not isinstance(op, ops.Weighted)
                if not rule or not isinstance(size, int) or not is_data:
                    raise UnsupportedError(f"{op.label} is tied to an axis of {size}")
                axis = ResizedAxis(
                    node, index, size, dim, self._lengths, self.diagnostics, self._trips
                )
                op = rule.resize(op, axis)
        return op

    def _repeated(self, op: Op) -> Op:
        """An op that repeats something as often as a resized axis was long goes with that axis."""
        field = _REPEATS.get(type(op))
        if not field or not self._repeats:
            return op
        counts = getattr(op, field)
        for count in self._lengths.keys() & counts:
            text = f"what was repeated {count} times now goes with the resized axis of that size"
            self.diagnostics.note("size-assumed", text)
        return replace(op, **{field: tuple(self._lengths.get(count, count) for count in counts)})

    def _with_bound(self, node: Node[Any], inputs: Inputs) -> Inputs:
        """Lengths are often limited to the number of steps."""
        bound = node.operands[1].contents if node.op == ops.minimum else None
        if bound is None or bound.size != 1 or node.output.dtype.kind != "i":
            return inputs
        new = self._lengths.get(old := bound.item())
        if not new:
            return inputs
        text = f"{node.place}: the limit of {old} now stands for the size of the resized axis"
        self.diagnostics.note("size-assumed", text, node.place)
        return [inputs[0], sizes(new, node.output.dtype)]

    def _in_layout_of_input(self, node: Node[Any], x: Value) -> Node[Any]:
        """With one row and one step, a layer's layout says nothing, and its input's counts."""
        op, units = node.op, self.layouts.units(x)
        if node.input.shape[:2] != (1, 1) or all(
            (axis == op.time_axis) == (unit in self._steps) for unit, axis in units.items()
        ):
            return node
        flipped = replace(op, time_major=not op.time_major)
        return Node(flipped, node.inputs, [value.type for value in node.outputs])

    def _loop(self, node: Node[ops.Loop], inputs: Sequence[Value]) -> Sequence[Value]:
        op, layouts = node.op, self.layouts
        initial, outer = list(inputs[: op.carried]), inputs[op.carried :]

        def body(state: Sequence[Value]) -> tuple[Value, ...]:
            return replay(op.body, [*state, *outer], visit=self._visit)

        def step(state: Sequence[Value]) -> list[Value]:
            results = body([layouts.given(a, layouts.of(b)) for a, b in zip(state, initial)])
            return [*map(layouts.conformed, results, initial), *results[op.carried :]]

        for _ in range(op.carried + 1):  # one carried value may hand an axis to the next
            for k, (start, after) in enumerate(zip(initial, body(initial))):
                initial[k] = (
                    start if layouts.follows(*start.shape) else layouts.conformed(start, after)
                )
        trips = self._trips.get(op.counter, op.trips)
        if trips is not None and trips != op.trips:
            self._check_walk(op, trips, dict(zip(op.body.inputs, inputs)))
        outputs = ops.loop(op.counter, trips, initial, step, op.room, op.varying)
        rows = body(initial)[op.carried :]
        finals = [layouts.of(value) for value in initial]
        stacks = [((v.shape[0],), *layouts.of(row)) for v, row in zip(outputs[op.carried :], rows)]
        return [*map(layouts.given, outputs, finals + stacks)]

    def _check_walk(self, op: ops.Loop, trips: Dim, inputs: dict[Value, Value]) -> None:
        """A loop may take more steps only if all that it reads by its counter has them."""
        counting = [node for node in op.body.walk() if op.counter in node.op.symbols]
        fits = self.layouts.old(trips) == op.trips and all(
            set(node.op.dims) == {op.counter.dim}
            if isinstance(node.op, Sizes)
            else isinstance(node.op, ops.Slice)
            and trips in inputs.get(node.input, node.input).shape
            for node in counting
        )
        if not fits:
            raise UnsupportedError(f"this loop is built for {op.trips} steps")


def _takes_one_step(node: Node[Any]) -> bool:
    return isinstance(node.op, ops.Recurrent) and node.input.shape[node.op.time_axis] == 1


def _has_directions(output: Value) -> bool:
    """ONNX's layers give [direction, batch, units], and [time, direction, batch, units]."""
    return all(
        (layer := each.made_by(ops.Recurrent))
        and output.rank == each.rank + 1
        and output.shape[-1] == each.shape[-1]
        and (each is not layer.output or output.shape[0] == each.shape[layer.op.time_axis])
        for each in sources(output)
    )
