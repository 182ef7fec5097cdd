"""What the importers share: the user's choices about inputs, and the gathering of problems."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lstmconv import limits, ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import (
    InvalidModelError,
    Problem,
    UnsupportedError,
    UsageError,
    located,
    require,
)
from lstmconv.formats.loops import as_condition
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Hint, Option
from lstmconv.ir import (
    Bindings,
    Dim,
    Graph,
    Model,
    Port,
    State,
    Symbol,
    TensorType,
    Value,
    constant,
    dims,
)
from lstmconv.ir.graph import check_type, stamp
from lstmconv.ir.model import find_port
from lstmconv.ops.control import Branch
from lstmconv.passes import advice


class MissingInputError(Exception):
    """A node reads the output of one that was refused, so nothing more is known about it."""


@dataclass
class Reading:
    """An importer's state during one attempt to read a model."""

    options: ReadOptions
    implied: dict[Symbol, Dim] = field(default_factory=dict)
    """Sizes that earlier attempts found the graph to require."""

    diagnostics: Diagnostics = field(default_factory=Diagnostics, init=False)
    problems: list[Problem] = field(default_factory=list, init=False)
    resized: bool = field(default=False, init=False)
    """Whether the options changed a size that the file fixes."""
    _inputs: dict[Port, Value] = field(default_factory=dict, init=False)
    _nested_nodes: int = field(default=0, init=False)
    _depth: int = field(default=0, init=False)

    def inputs(self, declared: Sequence[tuple[Port, TensorType]]) -> list[Value]:
        """A value for each input of the model, with the options applied."""
        ports = [port for port, _ in declared]
        shapes = {find_port(ports, name, "input"): s for name, s in self.options.shapes.items()}
        fixed = {find_port(ports, name, "input"): v for name, v in self.options.constants.items()}
        pinned: dict[Symbol, Dim] = {}
        types = []
        for index, (port, type_) in enumerate(declared):
            with located(f"input {port.name!r}"):
                types.append(
                    self._shaped(type_, shapes[index], pinned) if index in shapes else type_
                )
        values = []
        named: set[Symbol] = set()
        for index, (port, type_) in enumerate(zip(ports, types)):
            type_ = _with_own_axes(port, _bound(type_, pinned), named)
            for symbol, size in self.implied.items():
                type_ = _bound(type_, {symbol: size})
            with located(f"input {port.name!r}"):
                check_type(type_, limits.INPUT_BYTES)
                values.append(_fixed(type_, fixed[index]) if index in fixed else Value(type_))
        self._inputs = {port: v for port, v in zip(ports, values) if v.data is None}
        return values

    def unranked(self, port: Port) -> tuple[int, ...]:
        """The shape of an input whose rank the file does not give."""
        for name, shape in self.options.shapes.items():
            if port.answers_to(name):
                return tuple(shape)
        why = "the file does not give this input's rank"
        raise UnsupportedError(
            why,
            at=f"input {port.name!r}",
            hint=Hint(
                "{}, with the sizes that it takes", Option("shapes", {port.name: (1, 100, 8)})
            ),
        )

    def _shaped(
        self, type_: TensorType, shape: Sequence[int], pinned: dict[Symbol, Dim]
    ) -> TensorType:
        if len(shape) != type_.rank:
            raise UsageError(f"the shape {list(shape)} does not have the rank of {type_}")
        for dim, size in zip(type_.shape, shape):
            if symbol := dims.as_symbol(dim):
                pinned.setdefault(symbol, size)
            self.resized |= not symbol and dim != size
        return type_.with_shape(shape)

    def node(self, place: str, read: Callable[[], Sequence[Value]]) -> Sequence[Value] | None:
        """Read one node. If it is refused, keep the reason and go on, so as to list them all."""
        try:
            with located(place):
                outputs = read()
        except UnsupportedError as error:
            self.problems += error.problems
        except MissingInputError:
            pass
        else:
            stamp(outputs, place)
            return outputs
        return None

    @contextmanager
    def nested(self, nodes: int = 0) -> Iterator[None]:
        """Around the reading of a loop's body or a branch, which may be read many times."""
        self._depth += 1
        self._nested_nodes += nodes + 1
        try:
            limits.check(self._nested_nodes, limits.NESTED_NODES, "the number of nested operators")
            limits.check(self._depth, limits.NESTING, "the nesting of loops and branches")
            yield
        finally:
            self._depth -= 1

    def hint_to_fix(self, value: Value) -> Hint:
        """The option that would make `value` a constant."""
        return advice.deciding(value, {port.name: each for port, each in self._inputs.items()})

    def branch(self, condition: Value, then: Branch, otherwise: Branch) -> Sequence[Value]:
        try:
            return ops.branch(as_condition(condition), then, otherwise)
        except UnsupportedError as error:
            hint = self.hint_to_fix(condition)
            raise UnsupportedError.of(replace(p, advice=hint) for p in error.problems) from error

    def raise_problems(self) -> None:
        if self.problems:
            raise UnsupportedError.of(self.problems)

    def model(
        self,
        outputs: Sequence[tuple[Port, Value | None]],
        states: Sequence[tuple[State, Value, Value]] = (),
    ) -> Model:
        """The finished model. Each state comes with its value before a call and after it."""
        wanted = {
            find_port([port for port, _ in outputs], name, "output")
            for name in self.options.keep_outputs
        }
        made = [(port, value) for port, value in outputs if value]
        if not all(outputs[index][1] for index in wanted or range(len(outputs))):
            self.raise_problems()
        for symbol, size in self.implied.items():
            if isinstance(size, int):
                text = f"the graph works only where {symbol} is {size}"
                self.diagnostics.note("size-implied", text)
        graph = Graph(
            (*self._inputs.values(), *(before for _, before, _ in states)),
            (*(value for _, value in made), *(after for _, _, after in states)),
        )
        ports = tuple(port for port, _ in made)
        return Model(graph, tuple(self._inputs), ports, tuple(state for state, _, _ in states))


class NodeInputs:
    """The inputs of a source's node. Whatever is absent or of the wrong kind is an error."""

    reading: Reading
    input_count: int

    def optional(self, position: int) -> Value | None:
        raise NotImplementedError

    def input(self, position: int = 0) -> Value:
        value = self.optional(position)
        if value is None:
            raise InvalidModelError(f"input {position} is missing")
        return value

    @property
    def inputs(self) -> list[Value]:
        return [self.input(position) for position in range(max(self.input_count, 1))]

    def number(self, position: int, default: float | None = None) -> float:
        """An input that must be one constant number."""
        if default is not None and not self.optional(position):
            return default
        data = ops.known_data(self.input(position))
        if data is None:
            raise self._depends_on_data(position)
        require(data.size == 1, f"input {position} must be one number")
        return data.item()  # type: ignore[no-any-return]

    def sizes(self, position: int) -> list[Dim]:
        """An input that holds sizes or positions, which may depend on the data."""
        value = self.input(position)
        require(value.dtype.kind == "i", f"input {position} must hold integers")
        if not isinstance(value.type.size, int):
            raise self._depends_on_data(position)
        return ops.as_sizes(value)

    def integers_at(self, position: int) -> tuple[int, ...]:
        known = self.sizes(position)
        if not dims.is_static(known):
            raise self._depends_on_data(position)
        return dims.static(known)

    def integer_at(self, position: int) -> int:
        known = self.integers_at(position)
        require(len(known) == 1, f"input {position} must be one number")
        return known[0]

    def unsupported(self, name: str) -> UnsupportedError:
        hint = Hint(
            "export the model without it, or convert the part before it with {}",
            Option("keep_outputs"),
        )
        return UnsupportedError(f"the operator {name} is not supported", hint=hint)

    def _depends_on_data(self, position: int) -> UnsupportedError:
        why = f"input {position} is known only at run time, and it decides a rank or an option"
        return UnsupportedError(why, hint=self.reading.hint_to_fix(self.input(position)))


def _bound(type_: TensorType, sizes: Bindings) -> TensorType:
    return type_.with_shape(dims.substitute(dim, sizes) for dim in type_.shape)


def _with_own_axes(port: Port, type_: TensorType, named: set[Symbol]) -> TensorType:
    """Runtimes let axes with one name differ, so only the graph can tie them together."""
    shape = list(type_.shape)
    for axis, symbol in enumerate(map(dims.as_symbol, type_.shape)):
        if symbol in named:
            symbol = Symbol(f"{port.name}_{axis}")
        if symbol:
            named.add(symbol)
            shape[axis] = symbol.dim
    return type_.with_shape(shape)


def _fixed(type_: TensorType, given: Any) -> Value:
    array = np.asarray(given)
    shape = tuple(d if isinstance(d, int) else 1 for d in type_.shape)
    if array.ndim == type_.rank or (array.ndim == 1 and type_.rank and not type_.is_static):
        padded = (1,) * (type_.rank - array.ndim) + array.shape
        shape = tuple(d if isinstance(d, int) else n for d, n in zip(type_.shape, padded))
    elif not type_.is_static:
        raise UsageError(
            f"{type_} has no fixed shape to fill", hint=Hint("give {} as well", Option("shapes"))
        )
    try:
        data = array.reshape(shape) if array.size > 1 else np.broadcast_to(array.ravel()[0], shape)
        converted = data.astype(type_.dtype)
    except (ValueError, IndexError, OverflowError) as error:
        raise UsageError(f"the value {given} does not fit {type_}") from error
    if not type_.is_float and not np.array_equal(converted, data):
        raise UsageError(f"the value {given} does not fit {type_}")
    return constant(converted, q=type_.quantization)
