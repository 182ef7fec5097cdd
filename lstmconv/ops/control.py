"""Loops and branches.

A body reads outer values directly. They follow its parameters in `Graph.inputs`, and are
inputs of the node as well, so that the outer graph sees what the body needs.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lstmconv import limits
from lstmconv.errors import LimitError, UnsupportedError, require
from lstmconv.ir import BOOL, Array, Environment, Graph, Inputs, Node, Op, TensorType, dims
from lstmconv.ir.dims import DataSymbol, Dim, LoopCounter, Symbol
from lstmconv.ir.graph import Trace, Value, ancestors, fresh_size, needed_by, next_serial
from lstmconv.ir.interpret import interpret
from lstmconv.ops.layout import uniform_value

Body = Callable[[Sequence[Value]], Sequence[Value]]
Branch = Callable[[], Sequence[Value]]
Axes = frozenset[tuple[int, int]]
"""Names some axes of a loop's carried values, each as (index of the value, axis)."""


@dataclass(frozen=True)
class Loop(Op):
    """Runs `body` for `counter` = 0, 1, ... `trips` - 1.

    The first `carried` inputs are the body's parameters, and its first `carried` outputs replace
    them on each trip. Any further outputs are stacked on a new first axis. With `trips` None,
    the first carried value is a bool, and the loop runs while it is true. Where a carried
    value changes its size, its parameter defines that size, and so does the loop's output.
    """

    body: Graph
    counter: Symbol
    trips: Dim | None
    carried: int
    room: int | None = None
    """If set, each stacked output is padded with zeros to this length. Only writers see this."""

    folds = False
    defines_sizes = True

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        used = [*dims.symbols_in([self.trips or 0]), *self.body.free_symbols]
        return tuple(symbol for symbol in dict.fromkeys(used) if symbol not in self._own_symbols)

    @cached_property
    def _own_symbols(self) -> set[Symbol]:
        parameters = self.body.inputs[: self.carried]
        varying = (symbol for value in parameters for symbol in value.defines)
        return {self.counter, *varying, *self.body.defined_symbols}

    @property
    def varying(self) -> Axes:
        parameters = enumerate(self.body.inputs[: self.carried])
        return frozenset((k, s.definition.axis or 0) for k, v in parameters for s in v.defines)

    @cached_property
    def min_steps(self) -> int:
        """Return the least number of steps, including those of nested loops."""
        inner = max((node.op.min_steps for node in self.body.find(Loop)), default=1)
        return inner * (self.trips if isinstance(self.trips, int) else 1)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        for before, after in zip(inputs[: self.carried], self.body.outputs):
            why = f"a loop turns {before} into {after.type}"
            require(before.with_shape(after.shape) == after.type, why)
            if before.rank != after.rank:
                raise UnsupportedError(why, hint="export a loop whose values keep their ranks")
        if self.trips is None:
            require(inputs[0] == TensorType(BOOL, ()), "a loop's condition must be one bool")
            if uniform_value(self.body.outputs[0]):
                raise LimitError("this loop never ends", hint="check that the file is intact")
        _check_steps(self.min_steps, (each.min_bytes // each.dtype.itemsize for each in inputs))
        finals = enumerate(inputs[: self.carried])
        return (
            *(_with_fresh_axes(type_, k, self.varying) for k, type_ in finals),
            *(self._stacked(row.type) for row in self.body.outputs[self.carried :]),
        )

    def _stacked(self, row: TensorType) -> TensorType:
        count = fresh_size() if self.trips is None else self.room or self.trips
        shape = (_seen_from_outside(dim, self._own_symbols) for dim in row.shape)
        return row.with_shape((count, *shape))

    def retrace(self, inputs: Inputs, trace: Trace) -> tuple[Value, ...]:
        values = [value for value in inputs if value]
        initial, outer = values[: self.carried], values[self.carried :]

        def step(state: Sequence[Value]) -> Sequence[Value]:
            return trace(self.body, [*state, *outer])

        return loop(self.counter, self.trips, initial, step, self.room, self.varying)

    def run(self, node: Node[Any], arrays: Any, env: Environment) -> list[Array]:
        state, outer = list(arrays[: self.carried]), arrays[self.carried :]
        trips = None if self.trips is None else dims.substitute(self.trips, env.sizes)
        rows: list[list[Array]] = []
        while state[0] if trips is None else not dims.at_least(len(rows), trips):
            _check_steps(len(rows) + 1, (each.size for each in outer))
            now = env.with_sizes({self.counter: len(rows)})
            results = interpret(self.body, [*state, *outer], now, env.observe_nested)
            state = results[: self.carried]
            rows.append(results[self.carried :])
        if rows:
            return state + [np.stack(column) for column in zip(*rows)]
        stacks = node.outputs[self.carried :]
        sizes = env.with_sizes({symbol: 0 for value in stacks for symbol in value.defines}).sizes
        shapes = (dims.static(dims.substitute(d, sizes) for d in v.shape[1:]) for v in stacks)
        return state + [np.zeros((0, *shape), v.dtype) for shape, v in zip(shapes, stacks)]


@dataclass(frozen=True)
class If(Op):
    """Runs one graph or the other, as the first input chooses.

    It defines each size in which the two differ.
    """

    then: Graph
    otherwise: Graph

    folds = False
    defines_sizes = True

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(dict.fromkeys(self.then.free_symbols + self.otherwise.free_symbols))

    def infer(self, condition: TensorType, *outer: TensorType) -> tuple[TensorType, ...]:
        require(condition == TensorType(BOOL, ()), "a branch's condition must be one bool")
        require(len(self.then.outputs) == len(self.otherwise.outputs), "the branches differ")
        inner, types = self.then.defined_symbols, []
        for a, b in zip(self.then.outputs, self.otherwise.outputs):
            if a.rank != b.rank or a.dtype != b.dtype:
                raise UnsupportedError(f"one branch gives {a.type}, and the other {b.type}")
            pairs = zip(a.shape, b.shape)
            shape = (_seen_from_outside(m, inner) if m == n else fresh_size() for m, n in pairs)
            types.append(a.type.with_shape(shape))
        return tuple(types)

    def retrace(self, inputs: Inputs, trace: Trace) -> tuple[Value, ...]:
        condition, *outer = [value for value in inputs if value]
        if condition.data is not None:
            return tuple(trace(self.then if condition.data else self.otherwise, outer))
        first, second = (tuple(trace(graph, outer)) for graph in self.graphs)
        sizes = dims.symbols_in(dim for value in outer for dim in value.shape)
        given = {*outer, *(s.definition.value for s in sizes if isinstance(s, DataSymbol))}
        return join_branches(
            condition, first, second, lambda value: value in given or not value.producer
        )

    def run(self, node: Node[Any], arrays: Any, env: Environment) -> list[Array]:
        taken = self.then if arrays[0] else self.otherwise
        return interpret(taken, arrays[1:], env, env.observe_nested)


def new_counter() -> Symbol:
    return LoopCounter(f"step{next_serial()}")


def loop(
    counter: Symbol,
    trips: Dim | None,
    initial: Sequence[Value],
    step: Body,
    room: int | None = None,
    varying: Axes = frozenset(),
) -> tuple[Value, ...]:
    """Build a `Loop` whose body is what `step` computes. Loop-invariant work moves outside."""
    with dims.counting(counter, trips):
        parameters, outputs = trace_body(initial, step, varying)
    if not outputs:
        return ()
    inside = set(parameters)
    for node in ancestors(outputs, lambda value: False):
        if counter in node.op.symbols or not inside.isdisjoint(node.dependencies):
            inside.update(node.outputs)
    outer = outer_values(outputs, lambda value: value not in inside)
    body = Graph(parameters + outer, outputs)
    if trips is not None and not any(trips in value.shape for value in outer):
        trips = dims.maximum(trips, 0)
    return Loop(body, counter, trips, len(initial), room).apply(*initial, *outer)


def trace_body(
    initial: Sequence[Value], step: Body, varying: Axes = frozenset()
) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """Return a body's parameters and outputs. If `step` changes a size, it is traced again."""
    parameters = tuple(
        Value(_with_fresh_axes(value.type, k, varying)).define_sizes()
        for k, value in enumerate(initial)
    )
    outputs = tuple(step(parameters))
    require(len(outputs) >= len(initial), "a loop's body has too few outputs")
    changed = {
        (k, axis)
        for k, (before, after) in enumerate(zip(parameters, outputs))
        for axis in range(before.rank if before.rank == after.rank else 0)
        if before.shape[axis] != after.shape[axis]
    }
    for k, axis in changed - varying:
        dims.assume_equal(outputs[k].shape[axis])  # a state that grows would hide its cell
    if changed <= varying:
        return parameters, outputs
    return trace_body(initial, step, varying | changed)


def _check_steps(steps: int, sizes: Iterable[int]) -> None:
    limits.check(steps, limits.LOOP_STEPS + max(sizes, default=0), "the number of a loop's steps")


def _with_fresh_axes(type_: TensorType, index: int, axes: Axes) -> TensorType:
    shape = enumerate(type_.shape)
    return type_.with_shape(fresh_size() if (index, axis) in axes else dim for axis, dim in shape)


def _seen_from_outside(dim: Dim, inner: set[Symbol]) -> Dim:
    return dim if inner.isdisjoint(dims.symbols_in([dim])) else fresh_size()


def branch(condition: Value, then: Branch, otherwise: Branch) -> tuple[Value, ...]:
    """Build an `If`, or only the branch that is taken if the condition is known."""
    if condition.data is not None:
        return tuple(then() if condition.data else otherwise())
    mark = next_serial()
    return join_branches(
        condition, tuple(then()), tuple(otherwise()), lambda value: value.serial < mark
    )


def join_branches(
    condition: Value,
    first: tuple[Value, ...],
    second: tuple[Value, ...],
    outside: Callable[[Value], bool],
) -> tuple[Value, ...]:
    """Build an `If` from the results of two branches that have been traced."""
    outer = outer_values(first + second, outside)
    return If(Graph(outer, first), Graph(outer, second)).apply(condition, *outer)


def outer_values(outputs: Sequence[Value], outside: Callable[[Value], bool]) -> tuple[Value, ...]:
    return tuple(v for v in needed_by(outputs, outside) if outside(v) and v.data is None)
