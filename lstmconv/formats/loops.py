"""Read a format's `while` loop, turning counters into a symbol and the condition into a count."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.loop_ranks import computes_alike, widened
from lstmconv.ir import BOOL, I64, Bindings, DataSymbol, Dim, Symbol, Value, dims, sizes
from lstmconv.ir.graph import next_serial
from lstmconv.ops.control import trace_body


@dataclass(frozen=True)
class Iteration:
    """The results of one run of a loop's body."""

    go_on: Value
    state: Sequence[Value]
    rows: Sequence[Value] = ()

    @property
    def results(self) -> list[Value]:
        return [self.go_on, *self.state, *self.rows]


BodyReader = Callable[[Value, Sequence[Value]], Iteration]
"""Reads the body, given the int64 number of the trip and the loop's values."""


def read_while(
    start: Value,
    initial: Sequence[Value],
    invariant: Collection[int],
    lists: Collection[int],
    body: BodyReader,
) -> Sequence[Value]:
    """Return the final values, then the stacked rows. The first trip runs if `start` holds.

    The body is read twice, first with a symbol for each integer, to find the counters. `lists`
    indexes the values that stand for lists, which hold their elements along the first axis.
    """
    counter, mark = ops.new_counter(), next_serial()
    starts = {
        k: n for k, v in enumerate(initial) if k not in invariant and (n := _integer(v)) is not None
    }
    guesses = {index: ops.new_counter() for index in starts}

    def read(state: Sequence[Value], known: dict[int, Dim], trip: Dim) -> Iteration:
        given = [initial[k] if k in invariant else value for k, value in enumerate(state)]
        for index, dim in known.items():
            if given[index].type.size == 1:
                given[index] = ops.reshape(sizes(dim, given[index].dtype), given[index].shape)
        result = body(sizes(trip, I64), given)
        require(len(result.state) == len(state), "the body does not return each loop value")
        return result

    trials: list[Iteration] = []

    def attempt(state: Sequence[Value]) -> Sequence[Value]:
        trials.append(read(state, {k: guess.dim for k, guess in guesses.items()}, counter.dim))
        return trials[-1].state

    # An empty list learns the shape of its elements from the first one that is written.
    if empty := [k for k in lists if initial[k].type.size == 0]:
        filled = attempt([Value(value.type) for value in initial])
        initial = [
            ops.zeros((before.shape[0], *after.shape[1:]), after.dtype) if k in empty else before
            for k, (before, after) in enumerate(zip(initial, filled))
        ]
    parameters, _ = trace_body(initial, attempt)
    if (wide := widened(initial, trials[-1].state)) and _makes_a_trip(start):
        narrow = trials[-1]
        pairs = dict(zip(parameters, trace_body(wide, attempt)[0]))
        if computes_alike(narrow.results, trials[-1].results, pairs):
            initial = wide
        else:
            trials.append(narrow)
    trial = trials[-1]
    counts: dict[int, Dim] = {}
    for index, guess in guesses.items():
        after = _integer(trial.state[index])
        if after is not None and isinstance(stride := after - guess.dim, int):
            counts[index] = starts[index] + stride * counter.dim
    bindings = {guesses[index]: dim for index, dim in counts.items()}
    trips = _trip_count(start, trial.go_on, counter, bindings)
    if trips is not None and not _is_known_before(trips, guesses.values(), mark):
        trips = None
    if trips == 1:
        only = read(initial, {}, 0)
        return *only.state, *(ops.unsqueeze(row, 0) for row in only.rows)

    def step(state: Sequence[Value]) -> Sequence[Value]:
        trip = read(state[trips is None :], counts, counter.dim)
        return *([as_condition(trip.go_on)] if trips is None else []), *trip.state, *trip.rows

    if trips is None:
        return ops.loop(counter, None, [as_condition(start), *initial], step)[1:]
    return ops.loop(counter, trips, initial, step)


def _makes_a_trip(start: Value) -> bool:
    """Return whether the loop runs, unless an input is empty."""
    trips = _limit(start, 0, {}) or 0
    return bool(ops.uniform_value(start)) or dims.at_least_if_filled(trips, 1, trips)


def _is_known_before(trips: Dim, guesses: Collection[Symbol], mark: int) -> bool:
    """Return whether `trips` is independent of the body, whose values have serials from `mark`."""
    return not any(
        symbol in guesses
        or (isinstance(symbol, DataSymbol) and symbol.definition.value.serial > mark)
        for symbol in dims.symbols_in([trips])
    )


def as_condition(value: Value) -> Value:
    require(value.dtype == BOOL and value.type.size == 1, f"{value.type} is not one condition")
    return ops.reshape(value, ())


def write_row(buffer: Value, axis: int, index: Dim, rows: Value) -> Value:
    """Return `buffer` with `rows` written from `index` on."""
    end = index + rows.shape[axis]
    tail = ops.narrow(buffer, axis, end, buffer.shape[axis] - end)
    return ops.concat([ops.narrow(buffer, axis, 0, index), rows, tail], axis)


def write_block(x: Value, starts: Sequence[Dim], block: Value, axis: int = 0) -> Value:
    """Return `x` with `block` written at `starts`, which index its leading axes."""
    if axis == len(starts):
        return block
    part = ops.narrow(x, axis, starts[axis], block.shape[axis])
    return write_row(x, axis, starts[axis], write_block(part, starts, block, axis + 1))


def _integer(value: Value) -> Dim | None:
    contents = value.contents if value.dtype.kind == "i" and value.type.size == 1 else None
    return None if contents is None else contents.flat[0]


def _trip_count(start: Value, go_on: Value, counter: Symbol, bindings: Bindings) -> Dim | None:
    """Return the trip count, if the conditions only compare the counter with sizes."""
    limit = _limit(go_on, counter.dim + 1, bindings)
    if limit is None or counter in dims.symbols_in([limit]):
        return None
    if ops.uniform_value(start):
        return dims.maximum(limit, 1)
    return limit if limit == _limit(start, 0, bindings) else None


def _limit(condition: Value, done: Dim, bindings: Bindings) -> Dim | None:
    """Return the n for which a condition means `done < n`."""
    if condition.data is not None:
        return None if condition.data.all() else 0
    node = condition.producer
    if node and isinstance(node.op, ops.Reshape):
        return _limit(node.input, done, bindings)
    if not node or not isinstance(node.op, ops.Binary):
        return None
    if node.op.kind == "and":
        undecided = [part for part in node.operands if not ops.uniform_value(part)]
        limits = [_limit(part, done, bindings) for part in undecided]
        known = [limit for limit in limits if limit is not None]
        return dims.minimum(known[0], known[-1]) if len(known) == len(limits) else None
    left, right = (value.contents for value in node.operands)
    if node.op.kind not in ("less", "less_equal") or left is None or right is None:
        return None
    gap = dims.substitute(right.flat[0] - left.flat[0], bindings)
    return done + gap + (node.op.kind == "less_equal")
