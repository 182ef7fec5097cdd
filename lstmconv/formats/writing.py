"""Handle emission order, names and run-time sizes for the ONNX and TFLite writers."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, BinaryIO, Generic, TypeVar

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError, located
from lstmconv.ir import Graph, Model, Node, Op, OpTable, Sizes, Value, constant, dims
from lstmconv.ir.dims import DataSymbol, Dim, Expr, Shape, Symbol
from lstmconv.ir.graph import ancestors
from lstmconv.ir.pool import ArrayPool
from lstmconv.ir.types import Array, DType, TensorType
from lstmconv.ops.slicing import slice_range

Ref = TypeVar("Ref")
_BLOCK_BYTES = 1 << 22
_LARGE_SIZE = 1 << 28
"""At this size no clamp acts."""


@dataclass(frozen=True)
class ShapeOf(Op):
    """Computes a tensor's shape at run time, whereas `Sizes` only holds it as formulas."""

    dtype: DType

    folds = False

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, (x.rank,))


class GraphWriter(Generic[Ref]):
    """Writes each value of one graph on first demand. A `Ref` is the format's handle on it."""

    size_type: DType
    rules: OpTable[Any]

    def __init__(self, problems: list[Problem]) -> None:
        self.problems = problems
        self.refs: dict[Value, Ref] = {}
        self.sources: list[Value] = []
        """Inputs from whose shapes the dynamic sizes can be read."""
        self.given_sizes: dict[Symbol, Value] = {}
        """Scalars that are passed into a nested graph, such as its loop's counter."""
        self._constants: dict[object, Ref] = {}
        self._arrays = ArrayPool()
        self._shapes: dict[object, Value] = {}

    def write_constant(self, value: Value) -> Ref:
        raise NotImplementedError

    def declare(self, value: Value) -> Ref:
        """Return a handle for a value that is about to be computed."""
        raise NotImplementedError

    def ref(self, value: Value) -> Ref:
        if value not in self.refs and value.data is not None:
            key = value.type, id(self._arrays.intern(value.data))
            if key not in self._constants:
                self._constants[key] = self.write_constant(value)
            return self._constants[key]
        if value not in self.refs:
            self.write_nodes(ancestors([value], self._is_available))
        return self.refs[value]

    def _is_available(self, value: Value) -> bool:
        return value in self.refs or any(symbol in self.given_sizes for symbol in value.defines)

    def out(self, value: Value) -> Ref:
        self.refs[value] = self.declare(value)
        return self.refs[value]

    def write_nodes(self, nodes: Iterable[Node[Any]]) -> None:
        for node in nodes:
            try:
                with located(node.place):
                    self._rule(node.op)(node, self)
            except UnsupportedError as error:
                self.problems += error.problems
                for value in node.outputs:
                    self.out(value)

    def _rule(self, op: Op) -> Callable[[Any, Any], None]:
        rule = self.rules.find(op)
        assert rule, f"{op.label} reached the writer, which has no rule for it"
        return rule  # type: ignore[no-any-return]

    def vector(self, sizes: Iterable[Dim]) -> Value:
        """Return these sizes as a tensor. Dynamic ones are computed from the inputs' shapes."""
        sizes = tuple(sizes)
        if dims.is_static(sizes):
            return constant(sizes, self.size_type)
        if sizes not in self._shapes:
            runs = itertools.groupby(sizes, lambda dim: isinstance(dim, int))
            parts = (
                [self.vector(run)] if fixed else [self._formula(dim, (1,)) for dim in run]
                for fixed, run in runs
            )
            self._shapes[sizes] = ops.concat([value for part in parts for value in part], 0)
        return self._shapes[sizes]

    def scalar(self, size: Dim) -> Value:
        if all(symbol in self.given_sizes for symbol in dims.symbols_in([size])):
            return self._formula(size, ())
        return self._shapes.setdefault(size, ops.reshape(self.vector([size]), ()))

    def computed(self, op: Sizes) -> Value:
        values = ops.reshape(self.vector(op.dims), op.shape) if op.shape else self.scalar(*op.dims)
        return ops.cast(values, op.dtype)

    def range_bounds(self, op: ops.Iota) -> list[Value]:
        """Return the start, limit and step of a range operator."""
        limit = ops.cast(self.scalar(op.count), op.dtype)
        return [constant(0, op.dtype), limit, constant(1, op.dtype)]

    def _formula(self, dim: Dim, shape: tuple[int, ...]) -> Value:
        """Compute one size at run time, as a scalar or as a vector of one element."""

        def atom(part: dims.Atom) -> Value:
            if isinstance(part, Symbol):
                return ops.reshape(self.given_sizes.get(part) or self.read_size(part), shape)
            if isinstance(part, dims.Broadcasted) and (holder := self._holder(dim)):
                return ops.reshape(self._read_axis(holder, dim), shape)
            left, right = self._formula(part.left, shape), self._formula(part.right, shape)
            if isinstance(part, dims.Min):
                return ops.minimum(left, right)
            if isinstance(part, dims.Broadcasted):
                return ops.mul(ops.maximum(left, right), ops.minimum(ops.minimum(left, right), 1))
            if not part.truncates and not dims.at_least(part.left, 0):  # `div` would truncate
                sign = ops.maximum(ops.minimum(left, 0), -1)
                left = ops.add(left, ops.mul(sign, ops.sub(right, 1)))
            return ops.div(left, right)

        def term(atoms: Sequence[dims.Atom], factor: int) -> Value:
            factors = [self._formula(Expr((((each,), 1),)), shape) for each in atoms]
            if factor != 1 or not atoms:
                factors.append(self._formula(factor, shape))
            return reduce(ops.mul, factors)

        if isinstance(dim, int):
            return ops.reshape(constant(dim, self.size_type), shape)
        if (dim, shape) not in self._shapes:
            match dim.terms:
                case [[[single], 1]]:
                    self._shapes[dim, shape] = atom(single)
                case _ if (inner := dims.unclamped(dim)) != dim and self._has_axis(inner):
                    self._shapes[dim, shape] = self._formula(inner, shape)  # no axis is negative
                case terms:
                    self._shapes[dim, shape] = reduce(ops.add, (term(*each) for each in terms))
        return self._shapes[dim, shape]

    def read_size(self, symbol: Symbol) -> Value:
        """Read a symbol's size from the value that defines it, or from an input's shape."""
        sources = self.sources
        if isinstance(symbol, DataSymbol):
            sources = [*sources, symbol.definition.value]
            if symbol.definition.axis is None:
                return self._as_size(symbol.definition.value)
        return self._read_axis(next(x for x in sources if symbol.dim in x.shape), symbol.dim)

    def _read_axis(self, x: Value, size: Dim) -> Value:
        shape = self._shapes.setdefault(x, ShapeOf(self.size_type)(x))
        return ops.narrow(shape, 0, x.shape.index(size), 1)

    def _has_axis(self, size: Dim) -> bool:
        return any(size in value.shape for value in self.refs)

    def _holder(self, size: Dim) -> Value | None:
        """Return a written value with an axis of this size, if its shape is known before a call."""
        x = next((value for value in self.refs if size in value.shape), None)
        nodes = ancestors([x] if x else [], self.sources.__contains__)
        is_early = not any(n.op.symbols or n.op.defines_sizes or n.op.needs_elements for n in nodes)
        return x if is_early else None

    def _as_size(self, x: Value) -> Value:
        """Clamp and cast a size, so that a slice's "to the end" stays large in a narrower type."""
        if x.dtype.itemsize > self.size_type.itemsize:
            limit = np.iinfo(self.size_type).max // 2
            x = ops.minimum(ops.maximum(x, -limit), limit)
        return ops.cast(x, self.size_type)


def output_names(model: Model, diagnostics: Diagnostics) -> list[str]:
    """Return the outputs' names, with `_out` added to any that is taken."""
    taken, names = {port.name for port in model.inputs}, []
    for port in model.outputs:
        name = port.name
        while name in taken:
            name += "_out"
        if name != port.name:
            diagnostics.note(
                "output-renamed", f"output {port.name!r} is named {name!r}, as names cannot repeat"
            )
        taken.add(name)
        names.append(name)
    return names


def added_axes(short: Shape, long: Shape) -> list[int]:
    """Return the axes of size 1 that turn `short` into `long`, or [] if none do."""
    pending, added = list(short), []
    for axis, dim in enumerate(long):
        if pending and dim == pending[0]:
            pending.pop(0)
        elif dim == 1:
            added.append(axis)
        else:
            return []
    return [] if pending else added


def slice_bounds(op: ops.Slice, shape: Shape, axis: int) -> tuple[Dim, Dim | None]:
    """Return Python's start and stop, counted from the end where that makes them constant."""
    start, count, step, extent = op.starts[axis], op.counts[axis], op.steps[axis], shape[axis]
    if clamped := _constant_bounds(start, count, step, extent):
        return clamped
    stop = start + (count - 1) * step + (1 if step > 0 else -1)
    if step != 1 and count != extent and not dims.at_least_if_filled(count, 1, extent):
        # An empty slice gets 0 for both bounds, because one outside the axis might wrap around.
        flag = dims.minimum(count, 1)
        return start * flag, (stop if step > 0 else stop - extent) * flag
    first, last = (_from_end(bound, extent) for bound in (start, stop))
    if step < 0 and not isinstance(stop, int):
        last = stop - extent  # at run time it may be -1, which would count from the end
    return first, None if stop == (extent if step > 0 else -1) else last


def _from_end(bound: Dim, extent: Dim) -> Dim:
    back = bound - extent
    return back if isinstance(back, int) and back < 0 and not isinstance(bound, int) else bound


def _constant_bounds(
    start: Dim, count: Dim, step: int, extent: Dim
) -> tuple[int, int | None] | None:
    """Return numbers from which the operator's own clamps give this range, if there are any."""
    symbols = dims.symbols_in([start, count])
    if not symbols or not set(symbols) <= set(dims.symbols_in([extent])):
        return None
    large = dict.fromkeys(dims.symbols_in([extent]), _LARGE_SIZE)
    at, many, size = dims.static(dims.substitute(each, large) for each in (start, count, extent))
    first = at if at < size // 2 else at - size
    for end in (at + many * step - k * (1 if step > 0 else -1) for k in range(min(abs(step), 64))):
        last = None if not 0 <= end < size else end if end < size // 2 else end - size
        # Backwards, ONNX takes a start before the axis for its first element.
        if (step > 0 or first >= -1) and slice_range(extent, first, last, step) == (start, count):
            return first, last
    return None


def checked_axes(graph: Graph) -> Iterator[tuple[Value, int]]:
    """Yield each input axis whose size must be compared with an earlier one's at run time."""
    shapes = ((x, enumerate(map(dims.as_symbol, x.shape))) for x in graph.inputs)
    axes = [(x, axis, symbol) for x, shape in shapes for axis, symbol in shape if symbol]
    checked, seen = {symbol for *_, symbol in axes if symbol.is_checked}, set()
    for x, axis, symbol in axes:
        if symbol in checked and symbol in seen and not _is_initial_state(graph, x, symbol.dim):
            yield x, axis
        seen.add(symbol)


def _is_initial_state(graph: Graph, x: Value, batch: Dim) -> bool:
    """Return whether a recurrent operator starts from x, and so checks its batch itself."""
    users = graph.users.get(x, [])
    layers = (ops.operands_of(node) for node in users if isinstance(node.op, ops.Recurrent))
    moved = (node.output for node in users if isinstance(node.op, ops.Slice | ops.Reshape))
    return any(x in (o.h, o.c) and x.shape[0] == batch for o in layers) or any(
        batch in each.shape and _is_initial_state(graph, each, batch) for each in moved
    )


def write_array(file: BinaryIO, array: Array) -> None:
    """Write row-major bytes in blocks, so that a view is never copied whole."""
    for block in _blocks(np.atleast_1d(array)):
        file.write(np.ascontiguousarray(block).data)


def _blocks(array: Array) -> Iterator[Array]:
    if array.flags.c_contiguous or array.nbytes <= _BLOCK_BYTES:
        yield array
    elif (rows := _BLOCK_BYTES * len(array) // array.nbytes) > 0:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from _blocks(row)
