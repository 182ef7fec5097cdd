"""Which axis of each input is time, and which is the batch. The answer is kept on the model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from lstmconv import ops
from lstmconv.ir import Axes, Dim, Graph, Model, Node, Shape, Symbol, Value, dims
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.mapping import TIME, input_maps
from lstmconv.passes.state.slots import state_inputs

InputAxis: TypeAlias = tuple[int, int]
"""This is the position of an input, and one of its axes."""
Traces: TypeAlias = list[set[InputAxis]]
"""For each axis of a tensor, these are the axes of the inputs that it comes from."""


def with_axis_roles(model: Model) -> Model:
    """Roles that the file records are trusted, unless the user has named another axis `time`."""
    named = {
        index: axis
        for index, value in enumerate(model.input_values)
        for axis, dim in enumerate(value.shape)
        if dims.as_declared(dim) == TIME.name
    }
    if model.interface.axes and all(model.axes(k).time == axis for k, axis in named.items()):
        return model
    uses = _AxisUses(model)
    states = {*model.state_pairs, *state_inputs(model)}
    data = {k: value.shape for k, value in enumerate(model.input_values) if k not in states}
    times = named or _time_axes(data, uses, has_state=bool(states or model.states))

    def batch(index: int, shape: Shape) -> int | None:
        free = [axis for axis in range(len(shape)) if axis != times.get(index)]
        free = [axis for axis in free if (index, axis) not in uses.mixed]
        rows = [axis for axis in free if (index, axis) in uses.rows or not (axis or uses.layers)]
        singletons = [axis for axis in free if shape[axis] == 1 and index in data]
        return next(iter(rows + singletons), None)

    roles = {
        port.name: Axes(times.get(index), batch(index, value.shape))
        for index, (port, value) in enumerate(zip(model.inputs, model.input_values))
    }
    return model.with_interface(axes={k: v for k, v in roles.items() if v != Axes()})


def nodes_along_time(model: Model) -> set[Node[Any]]:
    """Return the layers and loops that walk time, which all that take one step are said to do."""
    times = {(k, model.axes(k).time) for k in range(len(model.inputs))}
    uses = _AxisUses(model)
    return {
        node
        for node in model.graph.nodes
        if times & uses.walks.get(node.op.counter if isinstance(node.op, ops.Loop) else node, set())
        or (isinstance(node.op, ops.Recurrent) and node.input.shape[node.op.time_axis] == 1)
    }


def _time_axes(shapes: dict[int, Shape], uses: "_AxisUses", has_state: bool) -> dict[int, int]:
    """Choose the axis that layers walk forwards only, and the same axis of the other inputs."""
    candidates = [
        (index, axis)
        for index, shape in shapes.items()
        for axis, dim in enumerate(shape)
        if (index, axis) in uses.walked
        or (dim == 1 and _is_single_step(shape, axis, uses))
        or (dim != 1 and (index, axis) not in uses.features | (uses.rows - uses.mixed))
    ]

    def size(each: InputAxis) -> Dim:
        return shapes[each[0]][each[1]]

    def likelihood(each: InputAxis) -> tuple[bool, ...]:
        is_step = size(each) == 1 and each not in uses.walked
        return (
            is_step and has_state,
            each in uses.walked - uses.backward,
            is_step or each in uses.walked,
            size(each) in uses.steps,
            each in uses.mixed,
            not isinstance(size(each), int),
            each[1] == 1,
        )

    if not candidates:
        return {}
    best = max(candidates, key=likelihood)
    alike = [c for c in candidates if dims.as_declared(size(c)) == dims.as_declared(size(best))]
    alike.sort(key=lambda each: (likelihood(each), each[1] == best[1], each == best))
    return dict(alike)


def _is_single_step(shape: Shape, axis: int, uses: "_AxisUses") -> bool:
    """Say whether an axis of size 1 can be time. Of two such axes, the batch comes first."""
    ones = [k for k, dim in enumerate(shape) if dim == 1]
    return len(shape) > 1 and any(
        each.steps == 1 and (ones[0] < axis or (each.batch != 1 and len(ones) == 1))
        for each in uses.layers
    )


class _AxisUses:
    """Follows every axis of a model's inputs through the graph, and sees what the ops do there."""

    def __init__(self, model: Model) -> None:
        nodes = model.graph.find(ops.Recurrent)
        self.layers = [node.op.extents(ops.operands_of(node)) for node in nodes]
        self.steps = {n.steps for n in self.layers} | {
            node.op.trips for node in model.graph.find(ops.Loop)
        }
        self.walked: set[InputAxis] = set()
        """A layer or a loop takes these step by step."""
        self.walks: dict[Node[Any] | Symbol, set[InputAxis]] = defaultdict(set)
        """These are the axes that each layer walks, and each loop by its counter."""
        self.backward: set[InputAxis] = set()
        self.rows: set[InputAxis] = set()
        """These are the batch of a layer."""
        self.features: set[InputAxis] = set()
        """These are multiplied by weights."""
        self.mixed: set[InputAxis] = set()
        """Some op does not treat these position by position."""
        self._traces: dict[Value, Traces] = {
            value: [set() if dim == 1 else {(index, axis)} for axis, dim in enumerate(value.shape)]
            for index, value in enumerate(model.input_values)
        }
        self._inputs = model.input_values
        self._fixed = {
            (index, axis)
            for index, value in enumerate(self._inputs)
            for axis, dim in enumerate(value.shape)
            if isinstance(dim, int)
        }
        self._follow(model.graph)

    def _of(self, value: Value) -> Traces:
        """A dynamic axis shows in a size's formula, which is surer than following it."""
        traces = self._traces.get(value) or [set() for _ in value.shape]
        return [
            self._in_formula(dim) | (set() if dims.as_symbol(dim) else each & self._fixed)
            for dim, each in zip(value.shape, traces)
        ]

    def _in_formula(self, size: Dim) -> set[InputAxis]:
        symbols = dims.symbols_in([size])
        return {
            (index, axis)
            for index, value in enumerate(self._inputs if symbols else ())
            for axis, dim in enumerate(value.shape)
            if dims.as_symbol(dim) in symbols
        }

    def _follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.op.graphs:
                self._enter(node)
            elif isinstance(unwrapped(node.op), ops.Reshape):
                traces = _reshaped(self._of(node.input), node.input.shape, node.output.shape)
                self._traces[node.output] = traces
            else:
                self._traces[node.output] = self._handed_on(node)
            if isinstance(node.op, ops.Recurrent):
                time = self._of(node.input)[node.op.time_axis]
                self.walked |= time
                self.walks[node] = time
                self.backward |= time if node.op.reverse else set()
                self.rows |= self._of(node.output)[1 - node.op.time_axis]
            elif isinstance(node.op, ops.Slice):
                for axes, start in zip(self._of(node.input), node.op.starts):
                    for counter in dims.symbols_in([start]) if dims.is_counted(start) else ():
                        self.walks[counter] |= axes
                        self.walked |= axes

    def _enter(self, node: Node[Any]) -> None:
        for body in node.op.graphs:
            self._traces |= zip(body.inputs[::-1], map(self._of, node.operands[::-1]))
            self._follow(body)
            for outer, inner in zip(node.outputs, body.outputs):
                stack: Traces = [set()] * (outer.rank - inner.rank)
                self._traces[outer] = stack + self._of(inner)

    def _handed_on(self, node: Node[Any]) -> Traces:
        op, rank = unwrapped(node.op), node.output.rank
        result: Traces = [set() for _ in range(rank)]
        has_weights = isinstance(op, ops.Weighted | ops.Recurrent | ops.LayerNorm)
        for value, kept in zip(node.inputs, input_maps(node)):
            for axis, traces in enumerate(self._of(value)) if value else ():
                assert value
                if axis in kept:
                    result[kept[axis]] |= traces
                    continue
                self.mixed |= traces
                if has_weights and axis == value.rank - 1:
                    self.features |= traces
                elif value.rank <= rank and not isinstance(op, ops.Reduce | ops.ArgReduce):
                    result[axis] |= traces
        return result


def _reshaped(traces: Traces, old: Shape, new: Shape) -> Traces:
    """An axis comes from those whose strides overlap with its own."""

    def spans(shape: Sequence[Dim]) -> Iterable[tuple[Dim, Dim]]:
        return ((dims.product(shape[k + 1 :]), dims.product(shape[k:])) for k in range(len(shape)))

    def overlaps(a: tuple[Dim, Dim], b: tuple[Dim, Dim]) -> bool:
        return not dims.at_least(a[0], b[1]) and not dims.at_least(b[0], a[1])

    sources = list(zip(traces, spans(old)))
    return [
        {axis for each, source in sources if overlaps(span, source) for axis in each}
        for span in spans(new)
    ]
