"""What the importers share: the user's choices about inputs, and the gathering of problems."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from lstmconv import limits, ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import (
    InvalidModelError,
    LimitError,
    Problem,
    UnsupportedError,
    UsageError,
    located,
)
from lstmconv.formats.branches import read_branches
from lstmconv.formats.cuts import NameGraph, NodeRef
from lstmconv.formats.loops import as_condition
from lstmconv.formats.options import ReadOptions
from lstmconv.hints import Advice, Hint, Option
from lstmconv.ir import Graph, Model, Origin, Port, State, Value, constant, dims
from lstmconv.ir.dims import Bindings, Dim, ImpliedSizeError, Shape, Symbol
from lstmconv.ir.graph import check_type, stamp
from lstmconv.ir.model import find_port
from lstmconv.ir.types import ELEMENT_NAMES, Quantization, TensorType
from lstmconv.ops.control import Branch
from lstmconv.passes import advice
from lstmconv.passes.axes.resize import wanted_size


class MissingInputError(Exception):
    """A node reads the output of one that was refused, so nothing more is known about it."""


class UnknownOperatorError(UnsupportedError):
    @classmethod
    def named(cls, kind: str) -> Self:
        return cls(f"the operator {kind} is not supported")


@dataclass(frozen=True)
class Declared:
    """What a file says of a tensor's type. A size of -1 is dynamic."""

    dtype: str | None = None
    shape: Shape | None = None
    quantization: Quantization | None = None

    @classmethod
    def of(cls, type_: TensorType) -> Self:
        return cls(type_.dtype.name, type_.shape, type_.quantization)

    @property
    def type(self) -> TensorType | None:
        """Return the type, if it is complete and the IR has it."""
        if self.shape is None or self.dtype not in ELEMENT_NAMES:
            return None
        return TensorType(np.dtype(self.dtype), self.shape, self.quantization)


class SourceNode(Protocol):
    """What `ImportContext` asks of a node of the main graph."""

    def read(self) -> Sequence[Value]: ...

    def declared(self) -> Sequence[Declared]:
        """Return the types that the file declares for its outputs."""

    def opaque(self, op: ops.Opaque) -> Sequence[Value] | None:
        """Return its outputs from an op that can write it back as it is, if there is one."""


@dataclass
class ImportContext:
    """This is an importer's state during one attempt to read a model."""

    options: ReadOptions
    implied: dict[Symbol, Dim] = field(default_factory=dict)
    """Earlier attempts found that the graph requires these sizes."""
    tensors: dict[str, Declared] = field(default_factory=dict)
    """These are the main graph's tensors so far, and for a cut those of the whole graph too."""

    diagnostics: Diagnostics = field(default_factory=Diagnostics, init=False)
    problems: list[Problem] = field(default_factory=list, init=False)
    ties: dict[Symbol, Dim] = field(default_factory=dict, init=False)
    """This attempt found that the graph requires these sizes, so another must follow it."""
    resized: dict[tuple[Port, int], int] = field(default_factory=dict, init=False)
    """The options change these fixed input axes, of these sizes. Each is read as a symbol."""
    new_sizes: dict[Symbol, Dim] = field(default_factory=dict, init=False)
    """The options give those symbols these numbers."""
    has_baked_sizes: bool = field(default=False, init=False)
    """The graph works only where one of those symbols has the file's own size."""
    declared_shapes: dict[str, Shape] = field(default_factory=dict, init=False)
    """The file gives its inputs these shapes, before any option changes them."""
    name_graph: NameGraph = field(default_factory=lambda: NameGraph({}, {}, ()), init=False)
    """This is the part of the graph that is read."""
    places: dict[str, NodeRef] = field(default_factory=dict, init=False)
    """This maps each node that was read, nested ones too, to the main graph's that holds it."""
    main_places: dict[int, str] = field(default_factory=dict, init=False)
    """This gives the place of each node of the main graph that was read, by its index."""
    _ref: NodeRef | None = field(default=None, init=False)
    _values: dict[Port, Value] = field(default_factory=dict, init=False)
    _nested_nodes: int = field(default=0, init=False)
    _depths: Counter[int] = field(default_factory=Counter, init=False)

    def begin(
        self, whole: NameGraph, declare: Callable[[Port, str], Declared]
    ) -> dict[str, Value | None]:
        """Cut the graph as the options ask, and give a value for each of its inputs."""
        self.name_graph = whole.cut(self.options.keep_outputs, self.options.cut_inputs)
        self.tensors |= {name: declare(port, name) for port, name in whole.inputs.items()}
        types = {}
        for port, name in self.name_graph.inputs.items():
            place = f"input {port.name!r}"
            if reader := next((ref for ref in self.name_graph.nodes if name in ref.inputs), None):
                self.places[place] = reader
            with self._kept(place):
                types[port] = self._completed(port, self.tensors.get(name, Declared()))
        self.declared_shapes = {port.name: type_.shape for port, type_ in types.items()}
        self._values = values = self._input_values(types, [*whole.inputs | self.name_graph.inputs])
        self.tensors |= {
            self.name_graph.inputs[port]: Declared.of(v.type) for port, v in values.items()
        }
        return {name: values.get(port) for port, name in self.name_graph.inputs.items()}

    def _completed(self, port: Port, declared: Declared) -> TensorType:
        shape = self._unranked(port) if declared.shape is None else declared.shape
        type_ = replace(declared, dtype=declared.dtype or "float32", shape=shape).type
        if type_ is None:
            raise UnsupportedError(f"{declared.dtype} tensors are not supported")
        if not declared.dtype:
            text = f"the file does not give the type of {port.name!r}, so it is taken to be float32"
            self.diagnostics.note("type-changed", text)

        def own(axis: int, dim: Dim) -> Dim:
            is_kept = type(dims.as_symbol(dim)) is Symbol or (isinstance(dim, int) and dim != -1)
            return dim if is_kept else Symbol(f"{port.name}_{axis}").dim

        return type_.with_shape(map(own, range(type_.rank), shape))

    def _input_values(self, types: dict[Port, TensorType], ports: list[Port]) -> dict[Port, Value]:
        """Make a value for each input, with the options applied."""
        shapes, fixed = (
            {ports[find_port(ports, name, "input")]: each for name, each in given.items()}
            for given in (self.options.shapes, self.options.constants)
        )
        pinned: dict[Symbol, Dim] = {}
        for port in filter(shapes.__contains__, types):
            with located(f"input {port.name!r}"):
                types[port] = self._shaped(port, types[port], shapes[port], pinned)
        values = {}
        named: set[Symbol] = set()
        for port, type_ in types.items():
            type_ = _with_own_axes(port, type_ if port in shapes else _bound(type_, pinned), named)
            type_ = type_.with_shape(_followed(dim, self.implied) for dim in type_.shape)
            with located(f"input {port.name!r}"):
                check_type(type_, limits.INPUT_BYTES)
                values[port] = _fixed(port, type_, fixed[port]) if port in fixed else Value(type_)
        return values

    def _unranked(self, port: Port) -> tuple[int, ...]:
        """Take the shape of an input from the options, as the file does not give its rank."""
        for name, shape in self.options.shapes.items():
            if port.answers_to(name):
                return tuple(size if isinstance(size, int) else -1 for size in shape)
        why = "the file does not give this input's rank"
        raise UnsupportedError(
            why,
            hint=Hint(
                "{}, with the sizes that it takes", Option("shapes", {port.name: (1, 100, 8)})
            ),
        )

    def _shaped(
        self, port: Port, type_: TensorType, shape: Sequence[int | str], pinned: dict[Symbol, Dim]
    ) -> TensorType:
        if len(shape) != type_.rank:
            raise UsageError(f"the shape {list(shape)} does not have the rank of {type_}")
        sizes = [wanted_size(port, k, *each) for k, each in enumerate(zip(shape, type_.shape))]
        check_type(type_.with_shape(sizes), limits.INPUT_BYTES)
        is_new = any(map(port.answers_to, [*self.options.cut_inputs, *self.options.constants]))
        for axis, (dim, size) in enumerate(zip(type_.shape, sizes)):
            if symbol := dims.as_symbol(dim):
                pinned.setdefault(symbol, size)
            elif isinstance(dim, int) and dim != size and not is_new:
                self.resized[port, axis] = dim
                if isinstance(size, int):
                    sizes[axis] = Symbol(f"{port.name}_{axis}").dim
                    self.new_sizes[Symbol(f"{port.name}_{axis}")] = size
        return type_.with_shape(sizes)

    def main_node(self, ref: NodeRef, place: str, node: SourceNode) -> Sequence[Value] | None:
        """Read a node of the main graph. If it is refused, go on with its declared types."""
        self._ref, known, unknown = ref, len(self.problems), False
        self.main_places[ref.index] = place

        def read() -> Sequence[Value]:
            nonlocal unknown
            try:
                return node.read()
            except UnknownOperatorError:
                unknown = True
                raise

        values = self.node(place, read)
        declared = node.declared() if values is None else [Declared.of(v.type) for v in values]
        self.tensors |= {name: each for name, each in zip(ref.outputs, declared) if name}
        types = tuple(type_ for each in declared if (type_ := each.type))
        if values is None and types and len(types) == len(declared):
            op = ops.Opaque(
                problems=tuple(self.problems[known:]),
                types=types,
                input_names=ref.inputs,
                output_names=ref.outputs,
                kind=ref.kind,
            )
            with suppress(MissingInputError, UnsupportedError):
                values = node.opaque(op) if unknown and not self.resized else None
            # An op with no inputs hides the nodes before it, so it speaks for them too.
            stamp(
                values := values or replace(op, problems=tuple(self.problems)).apply(),
                Origin(place),
            )
        return values

    def node(self, place: str, read: Callable[[], Sequence[Value]]) -> Sequence[Value] | None:
        """Read one node. If it is refused, keep the reason and go on, so as to list them all."""
        if self._ref:
            self.places.setdefault(place, self._ref)
        with self._kept(place):
            outputs = read()
            stamp(outputs, Origin(place))
            return outputs
        return None

    @contextmanager
    def _kept(self, place: str) -> Iterator[None]:
        try:
            with located(place):
                yield
        except UnsupportedError as error:
            self._stop_if_tied()
            self.problems += error.problems
        except MissingInputError:
            if not self.problems:
                self.problems.append(Problem("it reads an output that is never computed", place))
        except (ImpliedSizeError, LimitError):
            raise
        except InvalidModelError:
            if not self.problems:  # or else it may come of a type that the file declares wrongly
                raise

    @contextmanager
    def nested(self, nodes: int = 0, limit: int = limits.NESTING) -> Iterator[None]:
        """Limit the reading of a loop's body, a branch or a function, which may be read often."""
        self._depths[limit] += 1
        self._nested_nodes += nodes + 1
        try:
            limits.check(self._nested_nodes, limits.NESTED_NODES, "the number of nested operators")
            limits.check(self._depths[limit], limit, "the nesting of loops, branches or functions")
            yield
        finally:
            self._depths[limit] -= 1

    @property
    def exported_sizes(self) -> dict[Dim, int]:
        """Map what each resized axis is read as to the size that the file gives it."""
        resized = ((p, axis, n) for (p, axis), n in self.resized.items() if p in self._values)
        return {self._values[port].shape[axis]: size for port, axis, size in resized}

    def accepts_implied(self, symbol: Symbol, size: Dim) -> bool:
        """Gather a tie, and say whether this attempt can go on to find more."""
        left, right = _followed(symbol.dim, self.ties), _followed(size, self.ties)
        if left == right:
            return True
        free = dims.as_symbol(left)
        # An axis that has just turned out to be a number may be a 1, which ties nothing.
        if not free or free in self.implied or (isinstance(right, int) and right != size):
            return False
        if isinstance(right, int) and left in self.exported_sizes:
            is_baked = self.exported_sizes[left] == right
            self.has_baked_sizes |= is_baked
            return is_baked
        self.ties[free] = right
        return True

    def _stop_if_tied(self) -> None:
        """End this attempt where the ties that it has found could send the next another way."""
        if self.ties:
            raise ImpliedSizeError("the graph ties some of its dynamic axes")

    @property
    def _inputs(self) -> dict[Port, Value]:
        """Return the inputs that the options have not made constants."""
        return {port: value for port, value in self._values.items() if value.data is None}

    def hint_to_fix(self, value: Value) -> Advice:
        """Suggest the option that would make `value` a constant."""
        return advice.deciding(value, {port.name: each for port, each in self._inputs.items()})

    def branch(self, condition: Value, then: Branch, otherwise: Branch) -> Sequence[Value]:
        if condition.data is None:
            self._stop_if_tied()
        try:
            return read_branches(as_condition(condition), then, otherwise, self.accepts_implied)
        except UnsupportedError as error:
            hint = self.hint_to_fix(condition)
            raise UnsupportedError.of(
                Problem(p.why, p.at, p.hint or hint) for p in error.problems
            ) from error

    def model(
        self,
        value_of: Callable[[str], Value | None],
        states: Sequence[tuple[State, Value, Value | None]] = (),
    ) -> Model:
        """Finish the model. Each state comes with its value before a call and after it."""
        results = [
            *map(value_of, self.name_graph.outputs.values()),
            *(after for *_, after in states),
        ]
        outputs = tuple(value for value in results if value)
        if len(outputs) < len(results) or len(self._values) < len(self.name_graph.inputs):
            raise UnsupportedError.of(self.problems or [Problem("an output is never computed")])
        if any(value.dtype.name not in ELEMENT_NAMES for value in outputs):
            raise UnsupportedError("an output holds complex numbers, which are not supported")
        for symbol, size in self.implied.items():
            if isinstance(size, int):
                text = f"the graph works only where {symbol} is {size}"
                self.diagnostics.note("size-implied", text)
        graph = Graph((*self._inputs.values(), *(before for _, before, _ in states)), outputs)
        kept = tuple(state for state, _, _ in states)
        return Model(graph, tuple(self._inputs), tuple(self.name_graph.outputs), kept)


def _bound(type_: TensorType, sizes: Bindings) -> TensorType:
    return type_.with_shape(dims.substitute(dim, sizes) for dim in type_.shape)


def _followed(dim: Dim, ties: Bindings) -> Dim:
    """Follow a chain of ties to its end."""
    while (symbol := dims.as_symbol(dim)) and symbol in ties:
        dim = dims.substitute(dim, ties)  # this keeps the mark of a checked axis
    return dim


def _with_own_axes(port: Port, type_: TensorType, named: set[Symbol]) -> TensorType:
    """Runtimes let axes with one name differ, so only the graph can tie them together."""
    shape = list(type_.shape)
    for axis, symbol in enumerate(map(dims.as_symbol, type_.shape)):
        if symbol and symbol in named:
            symbol = Symbol(f"{port.name}_{axis}", declared_as=symbol.name)
        if symbol:
            named.add(symbol)
            shape[axis] = symbol.dim
    return type_.with_shape(shape)


def _fixed(port: Port, type_: TensorType, given: Any) -> Value:
    array = np.asarray(given)
    shape = tuple(d if isinstance(d, int) else 1 for d in type_.shape)
    if array.ndim == type_.rank or (array.ndim == 1 and type_.rank and not type_.is_static):
        padded = (1,) * (type_.rank - array.ndim) + array.shape
        shape = tuple(d if isinstance(d, int) else n for d, n in zip(type_.shape, padded))
    elif not type_.is_static:
        raise UsageError(
            f"{type_} has no fixed shape to fill",
            hint=advice.example_shapes({port.name: Value(type_)}),
        )
    try:
        data = array.reshape(shape) if array.size > 1 else np.broadcast_to(array.ravel()[0], shape)
        converted = data.astype(type_.dtype)
    except (ValueError, IndexError, OverflowError) as error:
        raise UsageError(f"the value {given} does not fit {type_}") from error
    if not type_.is_float and not np.array_equal(converted, data):
        raise UsageError(f"the value {given} does not fit {type_}")
    return constant(converted, q=type_.quantization)
