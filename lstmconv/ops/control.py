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
from lstmconv.ir import (
    BOOL,
    Array,
    Bindings,
    Dim,
    Graph,
    Inputs,
    Node,
    Op,
    Symbol,
    TensorType,
    dims,
)
from lstmconv.ir.graph import Trace, Value, ancestors, next_serial
from lstmconv.ir.interpret import interpret
from lstmconv.ops.layout import uniform_value

Body = Callable[[Sequence[Value]], Sequence[Value]]
Branch = Callable[[], Sequence[Value]]


def _symbols(graphs: Iterable[Graph]) -> list[Symbol]:
    return [symbol for graph in graphs for node in graph.nodes for symbol in node.op.symbols]


@dataclass(frozen=True)
class Loop(Op):
    """Runs `body` for `counter` = 0, 1, ... `trips` - 1.

    The first `carried` inputs are the body's parameters, and its first `carried` outputs replace
    them on each trip. Any further outputs are stacked on a new first axis. With `trips` None,
    the first carried value is a bool, the loop runs while it is true, and nothing is stacked.
    """

    body: Graph
    counter: Symbol
    trips: Dim | None
    carried: int
    room: int | None = None
    """The length of each stack, if not `trips`: zeros fill it up. Only writers see this."""

    folds = False

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return (self.body,)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        used = [*dims.symbols_in([self.trips or 0]), *_symbols(self.graphs)]
        return tuple(symbol for symbol in dict.fromkeys(used) if symbol != self.counter)

    @cached_property
    def min_steps(self) -> int:
        """Counting those of nested loops."""
        inner = max((node.op.min_steps for node in self.body.find(Loop)), default=1)
        return inner * (self.trips if isinstance(self.trips, int) else 1)

    def infer(self, *inputs: TensorType) -> tuple[TensorType, ...]:
        for before, after in zip(inputs[: self.carried], self.body.outputs):
            why = f"a loop turns {before} into {after.type}"
            require(before.with_shape(after.shape) == after.type, why)
            if before.rank != after.rank or self.counter in dims.symbols_in(after.shape):
                raise UnsupportedError(why, hint="export a loop whose values keep their shapes")
            for old, new in zip(before.shape, after.shape):
                dims.unify(old, new, why)
        stacked = [value.type for value in self.body.outputs[self.carried :]]
        if self.trips is None:
            require(inputs[0] == TensorType(BOOL, ()), "a loop's condition must be one bool")
            if uniform_value(self.body.outputs[0]):
                raise LimitError("this loop never ends", hint="check that the file is intact")
            if stacked:
                raise UnsupportedError(
                    "the length of this loop's output depends on the data",
                    hint="export the loop with a fixed number of steps",
                )
            return inputs[: self.carried]
        limits.check(self.min_steps, limits.LOOP_STEPS, "the number of a loop's steps")
        trips = self.room or self.trips
        return (*inputs[: self.carried], *(t.with_shape((trips, *t.shape)) for t in stacked))

    def retrace(self, inputs: Inputs, trace: Trace) -> tuple[Value, ...]:
        values = [value for value in inputs if value]
        initial, outer = values[: self.carried], values[self.carried :]
        return loop(
            self.counter,
            self.trips,
            initial,
            lambda state: trace(self.body, [*state, *outer]),
            self.room,
        )

    def run(self, node: Node[Any], arrays: Any, sizes: Bindings) -> list[Array]:
        state, outer = list(arrays[: self.carried]), arrays[self.carried :]
        trips = None if self.trips is None else dims.substitute(self.trips, sizes)
        rows: list[list[Array]] = []
        while state[0] if trips is None else not dims.at_least(len(rows), trips):
            limits.check(len(rows) + 1, limits.LOOP_STEPS, "the number of a loop's steps")
            results = interpret(self.body, [*state, *outer], {**sizes, self.counter: len(rows)})
            state = results[: self.carried]
            rows.append(results[self.carried :])
        stacked = [
            np.array([row[index] for row in rows], value.dtype).reshape(
                dims.static(dims.substitute(dim, sizes) for dim in value.shape)
            )
            for index, value in enumerate(node.outputs[self.carried :])
        ]
        return state + stacked


@dataclass(frozen=True)
class If(Op):
    """The outputs of one graph or the other, chosen by the first input."""

    then: Graph
    otherwise: Graph

    folds = False

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return self.then, self.otherwise

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(dict.fromkeys(_symbols(self.graphs)))

    def infer(self, condition: TensorType, *outer: TensorType) -> tuple[TensorType, ...]:
        require(condition == TensorType(BOOL, ()), "a branch's condition must be one bool")
        require(len(self.then.outputs) == len(self.otherwise.outputs), "the branches differ")
        for a, b in zip(self.then.outputs, self.otherwise.outputs):
            clash = any(m != n and dims.is_static((m, n)) for m, n in zip(a.shape, b.shape))
            if clash or a.rank != b.rank or a.dtype != b.dtype:
                raise UnsupportedError(f"one branch gives {a.type}, and the other {b.type}")
        return tuple(value.type for value in self.then.outputs)

    def retrace(self, inputs: Inputs, trace: Trace) -> tuple[Value, ...]:
        condition, *outer = [value for value in inputs if value]
        if condition.data is not None:
            return tuple(trace(self.then if condition.data else self.otherwise, outer))
        first, second = (tuple(trace(graph, outer)) for graph in self.graphs)
        given = set(outer)
        return _if(condition, first, second, lambda value: value in given or not value.producer)

    def run(self, node: Node[Any], arrays: Any, sizes: Bindings) -> list[Array]:
        return interpret(self.then if arrays[0] else self.otherwise, arrays[1:], sizes)


def new_counter() -> Symbol:
    return Symbol(f"step{next_serial()}", minimum=0)


def loop(
    counter: Symbol,
    trips: Dim | None,
    initial: Sequence[Value],
    step: Body,
    room: int | None = None,
) -> tuple[Value, ...]:
    """Build a `Loop` from what `step` makes of its parameters. Invariant work moves outside."""
    parameters = tuple(Value(value.type) for value in initial)
    outputs = tuple(step(parameters))
    require(len(outputs) >= len(initial), "a loop's body has too few outputs")
    if not outputs:
        return ()
    inside = set(parameters)
    for node in ancestors(outputs, lambda value: False):
        if counter in node.op.symbols or not inside.isdisjoint(node.operands):
            inside.update(node.outputs)
    outer = _outer_values(outputs, lambda value: value not in inside)
    return Loop(Graph(parameters + outer, outputs), counter, trips, len(initial), room).apply(
        *initial, *outer
    )


def branch(condition: Value, then: Branch, otherwise: Branch) -> tuple[Value, ...]:
    """Build an `If`, or only the branch that is taken if the condition is known."""
    if condition.data is not None:
        return tuple(then() if condition.data else otherwise())
    mark = next_serial()
    return _if(condition, tuple(then()), tuple(otherwise()), lambda value: value.serial < mark)


def _if(
    condition: Value,
    first: tuple[Value, ...],
    second: tuple[Value, ...],
    outside: Callable[[Value], bool],
) -> tuple[Value, ...]:
    outer = _outer_values(first + second, outside)
    return If(Graph(outer, first), Graph(outer, second)).apply(condition, *outer)


def _outer_values(outputs: Sequence[Value], outside: Callable[[Value], bool]) -> tuple[Value, ...]:
    read = [*(value for node in ancestors(outputs, outside) for value in node.operands), *outputs]
    return tuple(dict.fromkeys(value for value in read if outside(value) and value.data is None))
