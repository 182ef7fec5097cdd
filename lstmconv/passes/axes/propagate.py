"""Rebuilds a graph of fixed sizes on inputs that have symbols for some of their axes.

A singleton is the symbol of a resized axis whose old size is 1. The file's shapes do not show where
such an axis is, so its place is chosen at each op.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.ir import AxisMap, Bindings, Dim, Symbol, dims, replay
from lstmconv.ir.graph import Graph, Inputs, Node, Op, Sizes, Value, sizes
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.factors import Factors, Layouts
from lstmconv.passes.axes.mapping import input_maps, rewrapped
from lstmconv.passes.axes.resize_rules import RESIZE_RULES, ResizedAxis
from lstmconv.passes.state.slots import sources

_MIN_GLOBAL_POOL = 4
"""A smaller pool may cover its whole axis by chance."""
_REPEATS: dict[type[Op], str] = {ops.Broadcast: "shape", ops.Tile: "repeats"}


class AxisPropagator:
    """Each new tensor has the shape of the old one, once the symbols have their old sizes."""

    def __init__(self, old_sizes: Bindings, steps: Collection[Dim], repeats: bool) -> None:
        """`steps` lists the time singletons. With `repeats`, repeats to an old size also grow."""
        self.diagnostics = Diagnostics()
        self.layouts = Layouts(old_sizes, self.diagnostics)
        self._steps, self._repeats = steps, repeats
        self._lengths: dict[Dim, Dim] = {n: s.dim for s, n in old_sizes.items() if n != 1}
        self._trips: dict[Symbol, Dim] = {}

    def outputs(self, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
        input_positions: dict[Dim, int] = {}
        for value in reversed(inputs):
            input_positions |= self.layouts.singleton_axes(value)
        results = replay(graph, inputs, visit=self._visit)
        return [self._place_in_output(*v, input_positions) for v in zip(results, graph.outputs)]

    def _place_in_output(self, x: Value, old: Value, input_positions: dict[Dim, int]) -> Value:
        """Give each singleton its own axis, where the inputs or ONNX's layers have it."""
        for singleton, axis in self.layouts.singleton_axes(x).items():
            free = [k for k, dim in enumerate(x.shape[:-1]) if dim in (1, singleton)]
            if free and singleton not in self._steps and _has_directions(old):
                place = free[-1]
            elif input_positions[singleton] in free or x.shape[axis] == singleton or not free:
                place = input_positions[singleton] if input_positions[singleton] in free else axis
            else:
                place = free[-1]
            x = x if place == axis else self.layouts.with_singleton_at(x, singleton, place)
        return x

    def _visit(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        op, operands = unwrapped(node.op), [value for value in inputs if value]
        if not any(self.layouts.is_resized(*value.shape) for value in operands):
            changed, given = self._repeated(op), self._with_resized_limit(node, inputs)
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
        given = self._with_singletons_placed(node, list(inputs), maps)
        passed = self._align(node, given, maps)
        op = self._repeated(self._adapted(node, given, maps))
        op = op.with_extents({k: dims.product(f) for k, f in passed.items()})
        outputs = rewrapped(node.op, op).apply(*self._with_resized_limit(node, given))
        for value, kept in zip(outputs, node.op.output_axes_mapping(node)):
            axes = enumerate(value.shape)
            self.layouts.given(value, (passed.get(kept.get(k, -1), (dim,)) for k, dim in axes))
        if isinstance(op, ops.Window):
            self._lengths |= {
                self.layouts.old(dim): dim
                for dim, stride in zip(outputs[0].shape[1:], op.strides)
                if stride > 1 and self.layouts.is_resized(dim) and self.layouts.old(dim) != 1
            }
        return outputs

    def _global_pool(self, node: Node[ops.Pool], x: Value) -> Value | None:
        op, space = node.op, node.input.shape[1:-1]
        axes = [k for k, size in enumerate(op.kernel, 1) if size > 1]
        is_whole = not op.is_padded and all(op.kernel[k - 1] == space[k - 1] for k in axes)
        resized = [op.kernel[k - 1] for k in axes if self.layouts.is_resized(x.shape[k])]
        if not is_whole or max(resized, default=0) < _MIN_GLOBAL_POOL:
            return None
        if any(node.output.shape[k] != x.shape[k] for k in range(1, x.rank - 1) if k not in axes):
            return None
        text = f"{node.place}: a pool over all {max(resized)} positions still takes them all"
        self.diagnostics.note("size-assumed", text, node.place)
        return ops.reduce("max" if op.kind == "max" else "mean", x, axes, keep=True)

    def _with_singletons_placed(
        self, node: Node[Any], inputs: list[Value | None], maps: Sequence[AxisMap]
    ) -> list[Value | None]:
        """Move each singleton off the op's core axes, or to a recurrent layer's time axis."""
        layouts = self.layouts
        axes_of = layouts.singleton_axes
        for singleton in dict.fromkeys(s for value in inputs if value for s in axes_of(value)):
            holders = {k: v for k, v in enumerate(inputs) if v and singleton in axes_of(v)}
            if singleton in self._steps and _takes_one_step(node):
                axes = dict.fromkeys(holders, node.op.time_axis)
                if any(value.rank != 3 for value in holders.values()):
                    raise UnsupportedError("its state is computed from the step's own input")
            else:
                axes = self._common_axes(node, singleton, holders, maps)
            places = {
                (axes_of(v)[singleton] == axes[k], layouts.of(v)[axes[k]])
                for k, v in holders.items()
            }
            if len(places) > 1 or not places.pop()[0]:
                for k, value in holders.items():
                    inputs[k] = layouts.with_singleton_at(value, singleton, axes[k])
        return inputs

    def _common_axes(
        self, node: Node[Any], singleton: Dim, holders: dict[int, Value], maps: Sequence[AxisMap]
    ) -> dict[int, int]:
        """Choose an axis in each input that holds the singleton. All map to one output axis."""
        sources = {k: {to: axis for axis, to in maps[k].items()} for k in holders}
        common = set.intersection(*map(set, sources.values()))
        if not common:
            raise UnsupportedError("it would mix the rows or the steps of an axis that was 1")
        now = [maps[k].get(self.layouts.singleton_axes(v)[singleton]) for k, v in holders.items()]
        best = min(common, key=lambda to: (node.output.shape[to] != 1, to not in now, to))
        return {k: each[best] for k, each in sources.items()}

    def _align(
        self, node: Node[Any], inputs: list[Value | None], maps: Sequence[AxisMap]
    ) -> dict[int, Factors]:
        """Grow all inputs on the resized axes that the op passes on, and return those axes."""
        axes = [(k, a, to) for k, kept in enumerate(maps) if inputs[k] for a, to in kept.items()]
        found = [(to, self.layouts.of(x)[a]) for k, a, to in axes if (x := inputs[k])]
        found.sort(key=lambda each: sum(map(self.layouts.is_resized, each[1])))
        passed = {to: factors for to, factors in found if self.layouts.is_resized(*factors)}
        broadcasts = isinstance(unwrapped(node.op), ops.Elementwise | ops.MatMul)
        for k, axis, to in axes:
            if to in passed and (x := inputs[k]):
                inputs[k] = self.layouts.grown(x, axis, passed[to], broadcasts)
        return passed

    def _adapted(self, node: Node[Any], inputs: Inputs, maps: Sequence[AxisMap]) -> Op:
        """Return the node's op, with its attributes adapted to each resized core axis."""
        op = unwrapped(node.op)
        for old, new, kept in zip(node.inputs, inputs, maps):
            for index, dim in enumerate(new.shape if old and new else ()):
                if index in kept or not self.layouts.is_resized(dim):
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
        """Where a number of repeats equals the old size of a resized axis, use the new size."""
        field = _REPEATS.get(type(op))
        if not field or not self._repeats:
            return op
        counts = getattr(op, field)
        for count in self._lengths.keys() & counts:
            text = f"what was repeated {count} times now goes with the resized axis of that size"
            self.diagnostics.note("size-assumed", text)
        return replace(op, **{field: tuple(self._lengths.get(count, count) for count in counts)})

    def _with_resized_limit(self, node: Node[Any], inputs: Inputs) -> Inputs:
        """Resize the n of `minimum(lengths, n)`, as models often clamp lengths to their steps."""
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
        """With one row and one step, either layout fits a layer, so use that of its input."""
        op, singleton_axes = node.op, self.layouts.singleton_axes(x)
        fits = ((axis == op.time_axis) == (s in self._steps) for s, axis in singleton_axes.items())
        if node.input.shape[:2] != (1, 1) or all(fits):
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

        for _ in range(op.carried + 1):  # one carried value may pass an axis to the next
            for k, (start, after) in enumerate(zip(initial, body(initial))):
                if not layouts.is_resized(*start.shape):
                    initial[k] = layouts.conformed(start, after)
        trips = self._trips.get(op.counter, op.trips)
        if trips is not None and trips != op.trips:
            self._check_trips(op, trips, dict(zip(op.body.inputs, inputs)))
        outputs = ops.loop(op.counter, trips, initial, step, op.room, op.varying)
        rows = body(initial)[op.carried :]
        finals = [layouts.of(value) for value in initial]
        stacks = [((v.shape[0],), *layouts.of(row)) for v, row in zip(outputs[op.carried :], rows)]
        return [*map(layouts.given, outputs, finals + stacks)]

    def _check_trips(self, op: ops.Loop, trips: Dim, inputs: dict[Value, Value]) -> None:
        """Refuse more trips unless every tensor that the counter indexes has grown as well."""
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
    """Return whether the output has ONNX's layout: [time (optional), direction, batch, units]."""
    return all(
        (layer := each.made_by(ops.Recurrent))
        and output.rank == each.rank + 1
        and output.shape[-1] == each.shape[-1]
        and (each is not layer.output or output.shape[0] == each.shape[layer.op.time_axis])
        for each in sources(output)
    )
