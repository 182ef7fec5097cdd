"""Values, ops, nodes and graphs.

A graph is immutable and free of side effects: it is whatever its outputs depend on. Calling an
op on values infers the result's type, and folds it at once if the inputs are known.
"""

from __future__ import annotations

import builtins
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np

from lstmconv import limits
from lstmconv.errors import require
from lstmconv.ir import dims
from lstmconv.ir.axes import AxisChange, AxisMap
from lstmconv.ir.dims import Bindings, DataSymbol, Dim, Expr, Shape, Symbol
from lstmconv.ir.types import F16, F32, I64, Array, DType, Quantization, TensorType

OpT = TypeVar("OpT", bound="Op", covariant=True)
Kind = TypeVar("Kind", bound="Op")
next_serial = itertools.count().__next__
_MAX_SYMBOLIC_ELEMENTS = 64


@dataclass(eq=False, repr=False)
class Value:
    """A graph input, a constant (`data`), or the output of a node (`producer`)."""

    type: TensorType
    data: Array | None = None
    producer: Node[Any] | None = None
    serial: int = field(default_factory=next_serial)
    defines: tuple[DataSymbol, ...] = ()

    def define_sizes(self) -> Value:
        """Become the definition of each fresh symbol in this value's shape."""
        for axis, symbol in enumerate(map(dims.as_symbol, self.shape)):
            if isinstance(symbol, DataSymbol) and symbol.definition.value is None:
                self.define(symbol, axis)
        return self

    def define(self, symbol: DataSymbol, axis: int | None) -> None:
        symbol.definition.value, symbol.definition.axis = self, axis
        self.defines += (symbol,)

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def contents(self) -> Array | None:
        """Return the elements as an array of dims, if this is a small tensor of known sizes."""
        if node := self.made_by(Sizes):
            return np.array(node.op.dims, object).reshape(node.op.shape)
        data = self.data
        if data is None or data.size > _MAX_SYMBOLIC_ELEMENTS or self.type.quantization:
            return None
        if self.type.is_float and not np.all(np.isfinite(data) & (data == np.round(data))):
            return None
        return np.array([int(item) for item in data.flat], object).reshape(data.shape)

    def made_by(self, kind: builtins.type[Kind]) -> Node[Kind] | None:
        return self.producer if self.producer and isinstance(self.producer.op, kind) else None

    def __repr__(self) -> str:
        return f"<value {self.type}>"


Inputs: TypeAlias = Sequence[Value | None]
Trace: TypeAlias = Callable[["Graph", Sequence[Value]], Sequence[Value]]
Observer: TypeAlias = Callable[["Node[Any]", Sequence[Array | None], list[Array]], None]
"""An observer sees each node with its input and output arrays, and may replace the latter."""
Rounding: TypeAlias = Literal["litert", "micro", "nearest"]
"""Integer kernels round differently on each runtime. This names one, or asks to round only once."""
Saturation: TypeAlias = Mapping[str, tuple[float, float]]
"""This maps a node's place in its file to the range that its float results are clamped to."""


@dataclass(frozen=True)
class Environment:
    """An op runs under these sizes and this rounding."""

    sizes: Bindings = field(default_factory=dict)
    rounding: Rounding = "litert"
    observe_nested: Observer | None = None
    """Sees the nodes of loop bodies and branches."""
    saturation: Saturation = field(default_factory=dict)

    def with_sizes(self, sizes: Bindings) -> Environment:
        return replace(self, sizes={**self.sizes, **sizes})


class Variant(NamedTuple):
    """One of the functions that a class of ops stands for, as a key in tables."""

    op: type[Op]
    name: str


@dataclass(frozen=True)
class Op:
    """An operation. Its fields are its attributes; `None` stands for an absent input."""

    folds: ClassVar[bool] = True
    moves_only: ClassVar[bool] = False
    """Elements are copied and never computed with, so any element type will do."""
    selectors: ClassVar[tuple[int, ...]] = ()
    """These inputs only choose among the others' elements: indices, or a condition."""
    finds_positions: ClassVar[tuple[int, ...]] = ()
    """These outputs hold positions on an axis, which are never negative."""
    defines_sizes: ClassVar[bool] = False
    """`infer` gives a `fresh_size` wherever an output's size depends on the data."""
    needs_elements: ClassVar[bool] = False
    """No axis of its outputs is empty. Where one would be, the call may fail."""
    core_rank: ClassVar[int | None] = None
    """If set, the op works along this many last axes, and accepts any axes before them."""

    @property
    def rounds(self) -> bool:
        """Say whether it rounds real numbers to integers, which runtimes do in different ways."""
        return False

    @property
    def variant(self) -> str | None:
        return None

    @classmethod
    def variants(cls, names: str) -> list[Variant]:
        return [Variant(cls, name) for name in names.split()]

    def infer(self, *args: Any, **kwargs: Any) -> TensorType | tuple[TensorType, ...]:
        """Return the output types for these input types, and reject inputs that do not fit."""
        raise NotImplementedError

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output arrays from the input arrays. Dims are numbers by now."""
        raise NotImplementedError

    def folds_sizes(self, *inputs: Value) -> bool:
        """Say whether `evaluate_sizes` is worth asking, given the input values."""
        return True

    def evaluate_sizes(self, *contents: Array) -> Array | None:
        """Evaluate on object arrays of dims, or return None where that cannot be decided."""
        return np.asarray(self.evaluate(*contents), object) if self.moves_only else None

    def shortcut(self, *args: Any, **kwargs: Any) -> Value | None:
        """Return a result that needs no node of this op, if these input values allow one."""
        return None

    def core_axes(self, shape: Shape) -> Collection[int]:
        """Return the axes of the first input that the op works along, as in a NumPy gufunc.

        It treats each other axis position by position.
        """
        return range(0 if self.core_rank is None else len(shape) - self.core_rank, len(shape))

    def axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        """Return an `AxisMap` for each input. Inputs at the end may be left out if it is empty."""
        shape = node.input.shape if node.operands else ()
        kept = [axis for axis in range(len(shape)) if axis not in self.core_axes(shape)]
        drops_axes = bool(kept) and node.output.rank < len(shape)
        return [{axis: k if drops_axes else axis for k, axis in enumerate(kept)}]

    def output_axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        """Return an `AxisMap` for each output."""
        return [{axis: axis for axis in range(value.rank)} for value in node.outputs]

    def change_axes(self, change: AxisChange) -> Self | None:
        """Return the op that does the same on an input with changed axes, if there is one."""
        return self if self.core_rank is not None and change.keeps_last(self.core_rank) else None

    def with_extents(self, extents: Mapping[int, Dim]) -> Self:
        """Return the op for other sizes of some output axes that it treats position by position."""
        return self

    def run(self, node: Node[Any], arrays: Sequence[Array | None], env: Environment) -> list[Array]:
        """Evaluate a node. float16 is computed in float32, and rounded once."""
        if not self.moves_only:
            arrays = [a.astype(F32) if a is not None and a.dtype == F16 else a for a in arrays]
        results = self.bound(env.sizes).evaluate(*arrays)
        results = results if isinstance(results, tuple) else (results,)
        return [np.asarray(result, value.dtype) for result, value in zip(results, node.outputs)]

    @property
    def label(self) -> str:
        return type(self).__name__

    @property
    def graphs(self) -> tuple[Graph, ...]:
        return ()

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        """List the symbols that the attributes use."""
        attributes = (a if isinstance(a, tuple) else (a,) for a in vars(self).values())
        parts = [part for each in attributes for part in each]
        inner = (symbol.dim for part in parts if isinstance(part, Op) for symbol in part.symbols)
        return tuple(dims.symbols_in([*(part for part in parts if isinstance(part, Expr)), *inner]))

    def bound(self, sizes: Bindings) -> Self:
        """Return this op with its symbols replaced."""

        def bind(attribute: Any) -> Any:
            if type(attribute) is tuple:
                return tuple(map(bind, attribute))
            if isinstance(attribute, Op):
                return attribute.bound(sizes)
            return dims.substitute(attribute, sizes) if isinstance(attribute, Expr) else attribute

        if not sizes or not self.symbols:
            return self
        return replace(self, **{name: bind(getattr(self, name)) for name in self._attributes()})

    def _attributes(self) -> list[str]:
        return [name for name in vars(self) if name in self.__dataclass_fields__]

    def retrace(self, inputs: Inputs, trace: Trace) -> tuple[Value, ...]:
        """Apply this op to new inputs, passing any graphs that it holds through `trace`."""
        return self.apply(*inputs)

    def apply(self, *inputs: Value | None) -> tuple[Value, ...]:
        types = self.infer(*(value and value.type for value in inputs))
        if (result := self.shortcut(*inputs)) is not None:
            return (result,)
        node = Node(self, inputs, types if isinstance(types, tuple) else (types,))
        return _fold(node) or node.outputs

    def unfolded(self, *inputs: Value) -> Value:
        """Call the op without folding it, so that it is computed at run time."""
        types = self.infer(*(value.type for value in inputs))
        return Node(self, inputs, types if isinstance(types, tuple) else (types,)).output

    def __call__(self, *inputs: Value | None) -> Value:
        return self.apply(*inputs)[0]


class Origin(NamedTuple):
    """This says where a node came from. Whatever replaces a node inherits its origin."""

    place: str = ""
    """This describes the node in the source's file."""
    layer: str = ""
    """This names the layer that the node is, or is a part of, such as "gru0" or "conv2"."""
    is_recurrent: bool = False
    """A recurrent layer may come of many nodes, so messages give its name and not its place."""


class Node(Generic[OpT]):
    """An op applied to values."""

    __slots__ = ("dependencies", "inputs", "op", "origin", "outputs")

    def __init__(self, op: OpT, inputs: Inputs, types: Sequence[TensorType]) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.outputs = tuple(Value(type_, producer=self) for type_ in types)
        self.origin = Origin()
        defining = (s.definition.value for s in op.symbols if isinstance(s, DataSymbol))
        self.dependencies: list[Value] = [*self.operands, *defining]
        """These are the operands, and the values that define the sizes in the op's attributes."""
        for value in self.outputs if op.defines_sizes else ():
            value.define_sizes()
        largest = max((value.type.min_bytes for value in self.operands), default=0)
        for type_ in types:
            check_type(type_, max(limits.TENSOR_BYTES, limits.TENSOR_GROWTH * largest))

    @property
    def operands(self) -> list[Value]:
        """List the inputs that are present."""
        return [value for value in self.inputs if value is not None]

    @property
    def input(self) -> Value:
        return self.operands[0]

    @property
    def data_operands(self) -> list[Value]:
        return [v for k, v in enumerate(self.inputs) if v and k not in self.op.selectors]

    @property
    def found_positions(self) -> list[Value]:
        return [self.outputs[k] for k in self.op.finds_positions]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def resizes(self) -> bool:
        """Say whether it makes a tensor of dynamic shape from tensors of fixed shapes."""
        fixed = [all(v.type.is_static for v in side) for side in (self.operands, self.outputs)]
        return fixed == [True, False]

    @property
    def place(self) -> str:
        """Return what notes and errors call this node."""
        place, layer, is_recurrent = self.origin
        return layer if is_recurrent else place or self.op.label

    def __repr__(self) -> str:
        return f"<node {self.op.label}>"


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def nodes(self) -> list[Node[Any]]:
        """List the nodes in execution order."""
        boundary = set(self.inputs)
        return ancestors(self.outputs, boundary.__contains__)

    @cached_property
    def uses(self) -> Counter[Value]:
        return Counter([*self.outputs, *(v for node in self.nodes for v in node.dependencies)])

    @cached_property
    def users(self) -> dict[Value, list[Node[Any]]]:
        users: dict[Value, list[Node[Any]]] = {}
        for node in self.nodes:
            for value in dict.fromkeys(node.operands):
                users.setdefault(value, []).append(node)
        return users

    def walk(self) -> Iterator[Node[Any]]:
        """Yield every node, those of loop bodies and branches too."""
        for node in self.nodes:
            yield node
            for graph in node.op.graphs:
                yield from graph.walk()

    def with_nested(self) -> list[Graph]:
        """List this graph, and every loop body and branch in it."""
        return [self, *(graph for node in self.walk() for graph in node.op.graphs)]

    @cached_property
    def nested_uses(self) -> Counter[Value]:
        """Count the uses of each value, in the nested graphs too."""
        return Counter(value for graph in self.with_nested() for value in graph.uses.elements())

    @cached_property
    def defined_symbols(self) -> set[Symbol]:
        return {symbol for node in self.nodes for value in node.outputs for symbol in value.defines}

    @cached_property
    def free_symbols(self) -> tuple[Symbol, ...]:
        """List the symbols that its ops use, apart from those that its own nodes define."""
        used = (symbol for node in self.nodes for symbol in node.op.symbols)
        return tuple(symbol for symbol in dict.fromkeys(used) if symbol not in self.defined_symbols)

    @cached_property
    def rounds(self) -> bool:
        return any(node.op.rounds for node in self.walk())

    def find(self, kind: type[Kind]) -> list[Node[Kind]]:
        return [node for node in self.walk() if isinstance(node.op, kind)]


@dataclass(frozen=True)
class Sizes(Op):
    """A small tensor whose elements are dims. Shape arithmetic folds into this."""

    dims: Shape
    shape: tuple[int, ...]
    dtype: DType

    def infer(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self) -> Array:
        return np.array(self.dims).astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class AsSize(Op):
    """An integer scalar as it is. The result defines a symbol, by which it can be a size."""

    minimum: float = -math.inf

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind in "iu" and not x.rank, f"{x} is not one integer")
        return x

    def evaluate(self, x: Array) -> Array:
        return x

    def apply(self, *inputs: Value | None) -> tuple[Value, ...]:
        (result,) = super().apply(*inputs)
        if result.data is None:
            result.define(DataSymbol(f"size{next_serial()}", self.minimum), None)
        return (result,)


@dataclass(frozen=True)
class EnsureSize(Op):
    """Gives x as it is, with another formula for one axis. The call fails if the two differ."""

    axis: int
    size: Dim

    moves_only = True

    def infer(self, x: TensorType) -> TensorType:
        own = x.shape[self.axis]
        why = f"axis {self.axis} of {x} must have the size {self.size}"
        require(own == self.size or not dims.is_static((own, self.size)), why)
        return x.with_shape(dims.replace_at(x.shape, self.axis, self.size))

    def core_axes(self, shape: Shape) -> Collection[int]:
        return [self.axis]

    def shortcut(self, x: Value) -> Value | None:
        return x if x.shape[self.axis] == self.size else None

    def evaluate(self, x: Array) -> Array:
        self.infer(TensorType(x.dtype, x.shape))
        return x


def fresh_size() -> Dim:
    return DataSymbol(f"size{next_serial()}").dim


def named_size(dim: Dim) -> Dim:
    """A symbol in place of a clamped size that is long or depends on the data."""
    if dims.is_plain(dim) or not (dims.depends_on_data(dim) or dims.is_long(dim)):
        return dim
    return defined_size(AsSize(dims.lower_bound(dim))(sizes(dim)))


def defined_size(value: Value, axis: int | None = None) -> Dim:
    """Return the size that a `Definition` with this axis reads from a value."""
    if axis is not None:
        return value.shape[axis]
    return value.defines[0].dim if value.data is None else int(value.data.item())


def constant(data: Any, dtype: DType | None = None, q: Quantization | None = None) -> Value:
    array = np.asarray(data, dtype)
    type_ = TensorType(array.dtype, array.shape, q)
    check_type(type_, array.nbytes)
    return Value(type_, array)


def sizes(contents: Dim | Sequence[Dim] | Array, dtype: DType = I64) -> Value:
    array = np.array(contents, object)
    return Sizes(tuple(array.flat), array.shape, dtype)()


def check_type(type_: TensorType, max_bytes: int = limits.TENSOR_BYTES) -> None:
    limits.check(type_.rank, limits.RANK, "a tensor's rank")
    if any(isinstance(dim, int) and dim < 0 for dim in type_.shape):
        require(False, f"{type_} has a negative size")
    if type_.min_bytes > max_bytes:
        limits.check(type_.min_bytes, max_bytes, f"the size in bytes of {type_}")
    if (q := type_.quantization) and q.axis is not None:
        fits = 0 <= q.axis < type_.rank and type_.shape[q.axis] == len(q.scales)
        require(fits, f"the scales do not fit {type_}")


def ancestors(values: Iterable[Value], stop: Callable[[Value], bool]) -> list[Node[Any]]:
    """List the nodes that `values` depend on, producers first, not looking behind `stop`."""
    order: list[Node[Any]] = []
    seen: set[Node[Any]] = set()
    stack: list[tuple[Node[Any] | None, Iterator[Value]]] = [(None, iter(values))]
    while stack:
        node, pending = stack[-1]
        for value in pending:
            if value.producer and value.producer not in seen and not stop(value):
                seen.add(value.producer)
                stack.append((value.producer, iter(value.producer.dependencies)))
                break
        else:
            stack.pop()
            if node:
                order.append(node)
    return order


def needed_by(values: Iterable[Value], stop: Callable[[Value], bool]) -> list[Value]:
    """List these values and all that they depend on, not looking behind `stop`."""
    values = list(values)
    read = (value for node in ancestors(values, stop) for value in node.dependencies)
    return list(dict.fromkeys([*read, *values]))


def stamp(values: Iterable[Value], origin: Origin) -> None:
    """Give an origin to the nodes that were just made for `values`, and to their bodies."""

    def is_stamped(value: Value) -> bool:
        return bool(value.producer and any(value.producer.origin))

    for node in ancestors(values, is_stamped) if any(origin) else ():
        node.origin = origin
        for graph in node.op.graphs:
            stamp(graph.outputs, origin)


def _fold(node: Node[Any]) -> tuple[Value, ...] | None:
    op, operands = node.op, node.operands
    if not op.folds or op.symbols:
        return None
    if all(value.type.is_static and 0 in value.shape for value in node.outputs):
        return tuple(Value(v.type, np.empty(v.type.static_shape, v.dtype)) for v in node.outputs)
    if all(value.data is not None for value in operands):
        given = sum(value.type.min_bytes for value in set(operands))
        if sum(v.type.min_bytes for v in node.outputs) > max(limits.FOLD_BYTES, 4 * given):
            return None
        with np.errstate(all="ignore"):
            arrays = op.run(node, [value and value.data for value in node.inputs], Environment())
        limits.note_fold(sum(array.nbytes for array in arrays if array.flags.owndata))
        return tuple(Value(v.type.with_shape(a.shape), a) for v, a in zip(node.outputs, arrays))
    if all(value.data is not None or value.made_by(Sizes) for value in operands):
        contents = [value.contents for value in operands]
        small = node.output.type.min_bytes <= 8 * _MAX_SYMBOLIC_ELEMENTS
        if small and all(each is not None for each in contents) and op.folds_sizes(*operands):
            result = op.evaluate_sizes(*contents)
            if result is not None and not any(map(dims.is_long, result.flat)):
                return (sizes(result, node.output.dtype),)
    return None
