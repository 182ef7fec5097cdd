"""Recovers the cells in a loop's body.

The loop is split in three: what leads to a cell is done for all steps first, the cell becomes a
recurrent op, and what follows is done afterwards. Only what cannot be vectorized stays a loop.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.ir import Bindings, Dim, Expr, Graph, Inputs, Node, Value, dims, replay
from lstmconv.ir.graph import stamp
from lstmconv.passes.recover.access_patterns import (
    AccessPattern,
    StridedAxis,
    backwards,
    estimate,
    extract,
)
from lstmconv.passes.recover.building import LayerBuilder, as_state_matrix, joined
from lstmconv.passes.recover.loop_state import LoopCell, carried_layer
from lstmconv.passes.recover.masks import Flags, Lengths
from lstmconv.passes.recover.packing import Packing
from lstmconv.passes.recover.steps import StepMatch, find_steps
from lstmconv.passes.recover.substitution import Fusion, recovered
from lstmconv.passes.recover.tracing import Tracer, View, linear_in
from lstmconv.passes.recover.vectorize import vectorize, vectorize_slices


def fuse_loop(node: Node[ops.Loop], graph: Graph) -> Fusion | None:
    trips = node.op.trips
    if trips is None or node.op.varying or node.op.body.defined_symbols:
        return None
    is_dynamic_axis = isinstance(trips, Expr) and any(trips in v.shape for v in node.operands)
    if not is_dynamic_axis and not dims.at_least_if_filled(trips, 1, trips):
        return None  # a recurrent op makes one step at least
    splitter = _Splitter(node, trips, graph, packs=True)
    if (fusion := splitter.fuse()) or not splitter.packed:
        return fusion
    # A masked cell whose raw state is read must not keep the body's other cells from fusing.
    return _Splitter(node, trips, graph, packs=False).fuse()


class _Splitter:
    def __init__(self, node: Node[ops.Loop], trips: Dim, graph: Graph, packs: bool) -> None:
        self.node, self.trips = node, trips
        self.packs, self.packed = packs, False
        self.body, self.counter = node.op.body, node.op.counter
        self.parameters = self.body.inputs[: node.op.carried]
        self.tracer = Tracer(graph.inputs, self.counter, trips)
        self.varying = {*self.parameters, *(v for n in self.body.nodes for v in n.outputs)}
        self.sequences: dict[Value, Value] = {}
        """Maps each body value that a new op computes to its values on all trips."""
        self.finals: dict[Value, Value] = {}
        """Maps such a body value to its value on the last trip."""

    def fuse(self) -> Fusion | None:
        steps = find_steps(self.body, self.tracer)
        labels = [step.op.label for step in steps if self._fuse_step(step)]
        layers = (node for node in self.body.nodes if isinstance(node.op, ops.Recurrent))
        labels += [node.op.label for node in layers if self._fuse_block(node)]
        results = self._results() if labels else None
        if results is None:
            return None
        origin = self.node.origin
        stamp(results, origin)
        notes = [recovered(origin.place, f"{label} recovered from a loop") for label in labels]
        return Fusion(dict(zip(self.node.outputs, results)), notes)

    def _fuse_step(self, step: StepMatch) -> bool:
        layer = carried_layer(step, self.node, self.tracer)
        inputs = layer and self._inputs(layer)
        if not layer or not inputs:
            return False
        x, reverse = inputs
        initial = [as_state_matrix([state.initial]) for state in layer.states]
        if None in initial:
            return False
        if isinstance(layer.mask, Flags):
            by_trip = ops.reverse(x, 0) if reverse else x
            return self._fuse_packed(layer, layer.mask, by_trip, initial)
        lengths = layer.mask and layer.mask.vector()
        if layer.mask and not lengths:
            return False
        y, *finals = LayerBuilder().layer(layer.cell, layer.output, x, initial, reverse, lengths)
        y = ops.reverse(y, 0) if reverse else y
        self.sequences.update((view.value, view.filled(y)) for view in layer.output_views)
        self._set_finals(layer, initial, finals, lengths)
        return True

    def _fuse_block(self, node: Node[ops.Recurrent]) -> bool:
        """Fuse a layer that takes a block of steps on each trip, and passes its state on."""
        op, o = node.op, ops.operands_of(node)
        states = [each for each in (o.h, o.c) if each and _unshaped(each) in self.parameters]
        is_fixed = self.varying.isdisjoint(v for v in node.operands if v not in (o.x, *states))
        if len(states) < len(op.states) or not is_fixed or o.lengths or o.aux or op.rounds:
            return False
        places = [self.parameters.index(_unshaped(each)) for each in states]
        ends = [self.body.outputs[k] for k in places]
        is_carried = all(_is_final(node, k, end) for k, end in enumerate(ends))
        if not is_carried or not (blocks := self._vectorized(o.x)):
            return False
        n = op.extents(o)
        x = ops.move_axis(ops.reverse(blocks, 0) if op.reverse else blocks, 1 + op.time_axis, 1)
        first = (ops.reshape(self.node.operands[k], each.shape) for k, each in zip(places, states))
        steps = ops.reshape(x, (self.trips * n.steps, n.batch, n.inputs))
        whole = replace(o, x=steps, h=next(first), c=next(first, None))
        y, *finals = replace(op, time_major=True, single_step=False).on(whole)
        y = ops.move_axis(ops.reshape(y, (*x.shape[:3], n.outputs)), 1, 1 + op.time_axis)
        self.sequences[node.output] = ops.reverse(y, 0) if op.reverse else y
        self.finals.update((end, ops.reshape(final, end.shape)) for end, final in zip(ends, finals))
        return True

    def _fuse_packed(self, layer: LoopCell, mask: Flags, x: Value, initial: Inputs) -> bool:
        """Fuse a cell that is masked by flags. x is in the order of the trips."""
        view = self._vectorized_view(mask.flags)
        flags = view and _by_trip(view)
        starts = [start for state in layer.repeated if (start := as_state_matrix([state.initial]))]
        if not self.packs or not flags or len(starts) < len(layer.repeated):
            return False
        self.packed = True
        flags = ops.broadcast(ops.squeeze(flags, 2), x.shape[:2])
        packing = Packing(flags if mask.wanted else ops.logical_not(flags))
        y, *finals = LayerBuilder().layer(
            layer.cell, layer.output, packing.packed(x), initial, False, packing.lengths
        )
        for each in layer.output_views:
            self.sequences[each.value] = each.filled(packing.unpacked(y))
        self._set_finals(layer, initial, finals, packing.lengths)
        for state, start in zip(layer.repeated, starts):
            held = packing.forward_filled(y, start)
            self.sequences[state.after.value] = state.after.filled(held)
            self.finals[state.after.value] = state.after.filled(ops.pick(held, 0, self.trips - 1))
        return True

    def _set_finals(
        self, layer: LoopCell, initial: Inputs, finals: Sequence[Value], lengths: Value | None
    ) -> None:
        for state, first, final in zip(layer.states, initial, finals):
            if lengths and state.keeps_empty_rows:
                final = ops.where(ops.less(0, ops.unsqueeze(lengths, 1)), final, first)
            self.finals[state.after.value] = state.after.filled(final)

    def _inputs(self, layer: LoopCell) -> tuple[Value, bool] | None:
        """Return x in its stored order, and whether the loop reads it backwards."""
        views = [view for each in layer.cell.inputs if (view := self._vectorized_view(each))]
        if len(views) < len(layer.cell.inputs):
            return None
        strides = (estimate(view.pattern.steps.stride) for view in views)
        reverse = next(filter(None, strides), 0) < 0
        reverse = layer.mask.reverse if isinstance(layer.mask, Lengths) else reverse
        x = joined(extract(value, backwards(w) if reverse else w) for value, w in views)
        return (x, reverse) if x else None

    def _vectorized_view(self, view: View) -> View | None:
        """Return a view of the same elements in a value that exists outside the loop."""
        if view.value not in self.varying:
            return view
        whole = self._vectorized(view.value)
        offset, steps, rows, columns = view.pattern
        steps = StridedAxis(self.trips, steps.stride + view.value.type.size)
        pattern = AccessPattern.of(offset, steps, rows, columns)
        return self.tracer.origin(View(whole, pattern)) if whole else None

    def _vectorized(self, value: Value) -> Value | None:
        """Return a body value for all trips at once, or None if it needs carried values."""
        part = self._part([value], self.sequences)
        if _reads(part, self.parameters) or self.counter in dims.symbols_in(value.shape):
            return None
        known = dict(self.sequences)
        for node in part.nodes:
            result = self._vectorize_node(node, known)
            if result is None:
                return self._loop([], [value])[0]
            known[node.output] = result
        return known.get(value) or ops.broadcast(value, (self.trips, *value.shape))

    def _vectorize_node(self, node: Node[Any], known: Mapping[Value, Value]) -> Value | None:
        op = node.op
        if self.counter not in op.symbols:
            return vectorize(node, [v and known.get(v) for v in node.inputs], self.trips)
        if not isinstance(op, ops.Slice) or node.input in known:
            return None
        linear_starts = [linear_in(start, self.counter, self.trips) for start in op.starts]
        if None in linear_starts or self.counter in dims.symbols_in(op.counts):
            return None
        starts, advance = zip(*filter(None, linear_starts))
        return vectorize_slices(node.input, replace(op, starts=starts), advance, self.trips)

    def _results(self) -> list[Value] | None:
        """Return the loop's new outputs, or None if what stays a loop needs a cell's state."""
        carried = len(self.parameters)
        results = [
            self._final(value) if index < carried else self._vectorized(value)
            for index, value in enumerate(self.body.outputs)
        ]
        left = [index for index, result in enumerate(results) if result is None]
        outputs = [self.body.outputs[index] for index in left]
        kept = [index for index in left if index < carried]
        gone = [value for index, value in enumerate(self.parameters) if index not in kept]
        part = self._part(outputs, self.sequences)
        if _reads(part, [*gone, *self.finals.keys() - self.sequences.keys()]):
            return None
        rest = iter(self._loop(kept, outputs) if left else ())
        return [result or next(rest) for result in results]

    def _final(self, value: Value) -> Value | None:
        if _reads(self._part([value], self.finals), self.parameters):
            return None
        return self._replay([value], self.finals, {self.counter: self.trips - 1})[0]

    def _loop(self, kept: Sequence[int], outputs: Sequence[Value]) -> tuple[Value, ...]:
        """Build a loop with only these carried values and outputs. It reads the cells' results."""

        def step(state: Sequence[Value]) -> Sequence[Value]:
            given = {h: ops.pick(y, 0, self.counter.dim) for h, y in self.sequences.items()}
            given.update(zip((self.parameters[index] for index in kept), state))
            return self._replay(outputs, given, {})

        return ops.loop(self.counter, self.trips, [self.node.operands[k] for k in kept], step)

    def _part(self, outputs: Sequence[Value], given: Iterable[Value]) -> Graph:
        """Return the part of the body that computes `outputs` from the inputs and `given`."""
        return Graph((*self.body.inputs, *given), tuple(outputs))

    def _replay(
        self, outputs: Sequence[Value], given: Mapping[Value, Value], sizes: Bindings
    ) -> tuple[Value, ...]:
        part = self._part(outputs, given)
        return replay(part, [given.get(value, value) for value in part.inputs], sizes)


def _unshaped(value: Value) -> Value:
    return _unshaped(node.input) if (node := value.made_by(ops.Reshape)) else value


def _is_final(node: Node[ops.Recurrent], state: int, value: Value) -> bool:
    """Say whether a value is a layer's final state. The last step of its output is its h too."""
    op, y, value = node.op, node.output, _unshaped(value)
    last = ops.narrow(y, op.time_axis, 0 if op.reverse else y.shape[op.time_axis] - 1, 1).producer
    part = value.made_by(ops.Slice)
    is_last_step = part and last and (part.op, part.input) == (last.op, y)
    return value is node.outputs[1 + state] or bool(is_last_step and state == 0)


def _by_trip(view: View) -> Value | None:
    if estimate(view.pattern.steps.stride) >= 0:
        return extract(*view)
    stored = extract(view.value, backwards(view.pattern))
    return stored and ops.reverse(stored, 0)


def _reads(graph: Graph, values: Iterable[Value]) -> bool:
    return any(graph.uses[value] for value in values)
