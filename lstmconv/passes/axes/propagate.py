"""Rebuilds a graph of fixed sizes on inputs that have symbols for some of their axes.

A singleton is the symbol of a resized axis whose old size is 1. The file's shapes do not show where
such an axis is, so its place is chosen at each op.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.ir import AxisMap, Dim, Model, Symbol, dims, replay
from lstmconv.ir.graph import Graph, Inputs, Node, Op, Sizes, Value
from lstmconv.ops.layout import is_filled_with
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.constants import pattern_of
from lstmconv.passes.axes.factors import Factors, Layouts
from lstmconv.passes.axes.mapping import input_maps, operands_with_steps, rewrapped
from lstmconv.passes.axes.ranges import MIN_LENGTH, Range
from lstmconv.passes.axes.readings import Chooser, Reading
from lstmconv.passes.axes.resize_rules import RESIZE_RULES, ResizedAxis
from lstmconv.passes.state.slots import sources

_REPEATS: dict[type[Op], str] = {ops.Broadcast: "shape", ops.Tile: "repeats"}


class AxisPropagator:
    """Each new tensor has the shape of the old one, once the symbols have their old sizes."""

    def __init__(self, chooser: Chooser, file: Model, steps: Collection[Dim], trusts: bool) -> None:
        """`file` is the model before it was simplified, and `steps` lists the time singletons."""
        self.layouts = Layouts(chooser, trusts)
        self._chooser, self._file, self._steps = chooser, file, steps
        self._lengths: list[Dim] = [symbol.dim for symbol in chooser.old]
        self._trips: dict[Symbol, Dim] = {}
        self._constants: dict[Value, Value] = {}
        self._slices = {
            bounds: node for node in file.graph.find(ops.Slice) if (bounds := Range.written(node))
        }
        self._ranges = dict.fromkeys(self._slices, False)

    def outputs(
        self, graph: Graph, inputs: Sequence[Value], states: Collection[int]
    ) -> list[Value]:
        """`states` lists the outputs that are fed back."""
        input_positions: dict[Dim, int] = {}
        for value in reversed(inputs):
            input_positions |= self.layouts.singleton_axes(value)
        # What the sequences reach comes first, so that a mask finds their lengths known.
        changed = [old for old, new in zip(graph.inputs, inputs) if old.shape != new.shape]
        rank = max((value.rank for value in changed), default=0)
        reached = {value: None for value in changed if value.rank == rank}
        for node in graph.nodes:
            if any(value in reached for value in node.operands):
                reached |= dict.fromkeys(node.outputs)
        ordered = Graph(graph.inputs, (*reached, *graph.outputs))
        results = replay(ordered, inputs, visit=self._visit)[len(reached) :]
        if graph is not self._file.graph:
            self._check_slices()
        directions = [
            _has_directions(old) if k in states else _is_layer_output(self._file.graph.outputs[k])
            for k, old in enumerate(graph.outputs)
        ]
        return [self._place_in_output(*v, input_positions) for v in zip(results, directions)]

    def _check_slices(self) -> None:
        """Simplifying may have hidden a slice that counts from the end, or that is cut short."""
        for bounds, node in self._slices.items():
            is_lost = bounds.is_clamped or (bounds.start < 0 and len(bounds.taken) > 1)
            for length in self._lengths_of(bounds.size)[:1] if is_lost else ():
                if not self._ranges[bounds]:
                    subject = f"a slice from {bounds.start} may be on the resized axis"
                    self._chooser.confirm(node.place, subject, "it is on another axis", length)

    def _lengths_of(self, size: Dim) -> list[Dim]:
        return [
            length for length in self._lengths if size != 1 and self.layouts.old(length) == size
        ]

    def _place_in_output(
        self, x: Value, has_directions: bool, input_positions: dict[Dim, int]
    ) -> Value:
        """Give each singleton its own axis, where the inputs or ONNX's layers have it."""
        for singleton, axis in self.layouts.singleton_axes(x).items():
            free = [k for k, dim in enumerate(x.shape[:-1]) if dim in (1, singleton)]
            if free and singleton not in self._steps and has_directions:
                place = free[-1]
            elif input_positions[singleton] in free or x.shape[axis] == singleton or not free:
                place = input_positions[singleton] if input_positions[singleton] in free else axis
            else:
                place = free[-1]
            x = x if place == axis else self.layouts.with_singleton_at(x, singleton, place)
        return x

    def _visit(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        steps = operands_with_steps(node)
        given = [self._constant(v, node.place) if v and v in steps else v for v in inputs]
        outputs = self._resized(node, given)
        for value in outputs or ():
            sizes = (*value.shape, *(n for axis in self.layouts.of(value) for n in axis))
            met = [size for size in sizes if self.layouts.is_resized(size)]
            self._lengths = [*dict.fromkeys([*met, *self._lengths])]
        return outputs

    def _constant(self, x: Value, place: str) -> Value:
        """A count of the steps, or a causal mask, may be made anew for a resized axis."""
        if x not in self._constants and any(map(self._lengths_of, x.shape)):
            self._constants[x] = x
            if (pattern := pattern_of(x)) and (lengths := self._lengths_of(pattern.length)):
                readings = [Reading("scales", (n,), "it goes with the steps") for n in lengths]
                readings += [Reading("fixed", (pattern.length,), "it keeps its size")]
                (size,) = self._chooser.choose(place, pattern.subject, readings).sizes
                self._constants[x] = x if size == pattern.length else pattern.build(size)
        return self._constants.get(x, x)

    def _resized(self, node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        op, operands = unwrapped(node.op), [value for value in inputs if value]
        if not any(self.layouts.is_resized(*value.shape) for value in operands):
            changed = self._repeated(op, node, operands)
            return None if changed == op else changed.apply(*inputs)
        if isinstance(op, ops.Reshape):
            self._check_single_steps(node, operands[0])
            return [self.layouts.reshaped(operands[0], op.shape, node.place)]
        if isinstance(node.op, ops.Pool) and (pooled := self._global_pool(node, operands[0])):
            return [pooled]
        if isinstance(op, ops.Loop):
            return self._loop(node, operands)
        if isinstance(op, ops.If):
            return None
        if isinstance(op, ops.Recurrent):
            node = self._in_layout_of_input(node, operands[0])
            lengths = op.name(inputs).lengths
            if lengths and is_filled_with(lengths, node.input.shape[node.op.time_axis]):
                inputs = [None if value is lengths else value for value in inputs]
        maps = input_maps(node)
        if isinstance(op, ops.Slice) and op.written and node.output.shape == node.input.shape:
            maps = [{k: k for k in maps[0] if k != op.written[0] or node.input.shape[k] == 1}]
        given = self._with_singletons_placed(node, list(inputs), maps)
        passed = self._align(node, given, maps)
        op = self._repeated(self._adapted(node, given, maps), node, operands)
        op = op.with_extents({k: dims.product(f) for k, f in passed.items()})
        outputs = rewrapped(node.op, op).apply(*given)
        for value, kept in zip(outputs, node.op.output_axes_mapping(node)):
            axes = enumerate(value.shape)
            self.layouts.given(value, (passed.get(kept.get(k, -1), (dim,)) for k, dim in axes))
        return outputs

    def _check_single_steps(self, node: Node[Any], x: Value) -> None:
        """Where a length was brought down to 1, the file no longer shows what is done along it."""
        for length in (n for axis in self.layouts.of(x) for n in axis if not dims.as_symbol(n)):
            if self.layouts.old(length) == 1 and self._chooser.samples((length,)) != {(1,)}:
                why = "an axis that was brought down to 1 cannot be followed through a reshape"
                if node.output.rank < 3:
                    raise UnsupportedError(why)
                if not (self._file.states or self._file.state_pairs):
                    self._chooser.refusals.append(Problem(why, node.place))

    def _global_pool(self, node: Node[ops.Pool], x: Value) -> Value | None:
        op, space = node.op, node.input.shape[1:-1]
        axes = [k for k, size in enumerate(op.kernel, 1) if size > 1]
        is_whole = not op.is_padded and all(op.kernel[k - 1] == space[k - 1] for k in axes)
        resized = [k for k in axes if self.layouts.is_resized(x.shape[k])]
        if not is_whole or max((op.kernel[k - 1] for k in resized), default=0) < MIN_LENGTH:
            return None
        if any(node.output.shape[k] != x.shape[k] for k in range(1, x.rank - 1) if k not in axes):
            return None
        old, new = (tuple(value.shape[k] for k in resized) for value in (node.input, x))
        readings = [Reading("scales", new, "it takes the whole axis")]
        readings += [Reading("fixed", old, "it keeps its size, and slides")]
        subject = f"a pool takes all {dims.product(old)} positions"
        if self._chooser.choose(node.place, subject, readings).assumption == "fixed":
            return None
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
                known = self._chooser, self._lengths, self._trips, self._ranges
                op = rule.resize(op, ResizedAxis(node, index, size, dim, *known))
        return op

    def _repeated(self, op: Op, node: Node[Any], operands: Sequence[Value]) -> Op:
        """A number of repeats may stand for the old size of a resized axis."""
        field = _REPEATS.get(type(op))
        if not field or ops.uniform_value(operands[0]) is not None:
            return op
        counts, own = list(getattr(op, field)), set(dims.symbols_in(operands[0].shape))
        kept = input_maps(node)[0].values()
        for k, count in enumerate(counts):
            lengths = self._lengths_of(count) if k not in kept else []
            readings = [Reading("scales", (n,), "it goes with the resized axis") for n in lengths]
            readings += [Reading("fixed", (count,), "it stays")]
            # A tensor that has an axis already is repeated along it only to meet another.
            readings.sort(key=lambda each: not own.isdisjoint(dims.symbols_in(each.sizes)))
            is_plain = readings[0].assumption == "fixed"
            subject = "" if is_plain else f"it repeats a tensor {count} times"
            (counts[k],) = self._chooser.choose(node.place, subject, readings).sizes
        return replace(op, **{field: tuple(counts)})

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


def _is_layer_output(output: Value) -> bool:
    """Return whether a file gives out what ONNX's layers made, at most joined."""
    node = output.producer
    if node and isinstance(node.op, ops.Concat):
        return all(map(_is_layer_output, node.operands))
    layers = (each.producer for each in sources(output))
    is_direct = node and all(each and each.origin.place == node.origin.place for each in layers)
    return bool(is_direct) and _has_directions(output)


def _has_directions(output: Value) -> bool:
    """Return whether the output has ONNX's layout: [time (optional), direction, batch, units]."""
    return all(
        (layer := each.made_by(ops.Recurrent))
        and output.rank == each.rank + 1
        and output.shape[-1] == each.shape[-1]
        and (each is not layer.output or output.shape[0] == each.shape[layer.op.time_axis])
        for each in sources(output)
    )
