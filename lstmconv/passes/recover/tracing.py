"""Follows a matrix back through the ops that only move its elements."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.ir import F16, I8, Array, Dim, Node, Op, Symbol, Value, dims
from lstmconv.ir.dims import Shape
from lstmconv.passes.recover.access_patterns import (
    AccessPattern,
    StridedAxis,
    broadcast_strides,
    first_step_matrix,
    locate,
    remap,
    strides_of,
    whole_patterns,
)


class View(NamedTuple):
    """A matrix inside a value."""

    value: Value
    pattern: AccessPattern

    @property
    def width(self) -> int:
        return dims.static([self.pattern.columns.length])[0]

    @property
    def is_whole(self) -> bool:
        return self.pattern in whole_patterns(self.value.shape, self.pattern.steps.length)

    def filled(self, matrix: Value) -> Value:
        """Return what replaces the value of a whole view, given the view's [..., rows, columns]."""
        leading = matrix.shape[:-2]
        if self.pattern.columns.stride not in (0, 1):
            matrix = ops.move_axis(matrix, -1, -2)
        return ops.reshape(matrix, (*leading, *self.value.shape))


class Tracer:
    """Reads a graph, or a loop's body and what leads to it, as views.

    It gives each view at its origin, so views of the same elements are equal.
    """

    def __init__(
        self, boundary: Iterable[Value], counter: Symbol | None = None, trips: Dim = 1
    ) -> None:
        self._boundary = set(boundary)
        self._counter = counter
        self._trips = trips
        self._arrays: dict[View, Array | None] = {}
        self._expanded: dict[Value, Value] = {}
        self._operands: dict[View, list[View]] = {}
        self._edges: dict[Node[Any], list[int]] = {}

    def whole_views(self, value: Value) -> list[View]:
        return [View(value, pattern) for pattern in whole_patterns(value.shape, self._trips)]

    def producer(self, view: View) -> Node[Any] | None:
        return None if view.value in self._boundary else view.value.producer

    def op(self, view: View) -> Op | None:
        node = self.producer(view)
        return node.op if node else None

    def operands(self, view: View, op: Op | None = None) -> list[View]:
        """Return the operands of the elementwise op that made the view, or [] if it is not `op`."""
        node = self.producer(view)
        if not node or not (node.op == op if op else isinstance(node.op, ops.Elementwise)):
            return []
        if view not in self._operands:
            views = [self.broadcast_from(view, value) for value in node.operands]
            self._operands[view] = [] if None in views else [each for each in views if each]
        return self._operands[view]

    def commuted_operands(self, view: View, op: Op) -> Iterator[tuple[View, View]]:
        """Yield the operands of a commutative op in both orders."""
        if operands := self.operands(view, op):
            yield operands[0], operands[1]
            yield operands[1], operands[0]

    def broadcast_from(self, view: View, operand: Value) -> View | None:
        shape, pattern = view.value.shape, view.pattern
        if operand.shape == shape:
            return self.origin(View(operand, pattern))
        if _may_stretch(operand.shape, shape):
            return None
        found = remap(pattern, shape, broadcast_strides(operand.shape, len(shape)))
        return found and self.origin(View(operand, found))

    def origin(self, view: View) -> View:
        """Follow a view back for as long as it stays in one piece."""
        while len(earlier := self._step_back(view)) == 1:
            view = earlier[0]
        return view

    def pieces(self, view: View) -> list[View]:
        """Return the origins of the view's columns, from left to right."""
        found, pending = [], [view]
        while pending:
            view = pending.pop()
            if earlier := self._step_back(view):
                pending += reversed(earlier)
            else:
                found.append(view)
        return found

    def array(self, view: View) -> Array | None:
        """Return the view as [rows or 1, columns], if it is one float constant on all steps."""
        value = view.value
        if node := value.made_by(ops.Dequantize):
            if node.input.dtype != F16:
                return None
            return self.array(self.origin(View(node.input, view.pattern)))
        if value.data is None or not value.type.is_float or view.pattern.steps.stride != 0:
            return None
        if view not in self._arrays:
            self._arrays[view] = first_step_matrix(value.data, view.pattern)
        return self._arrays[view]

    def quantized_array(self, view: View) -> Array | None:
        """Return the real values of a view of int8 weights that have no zero point."""
        node = view.value.made_by(ops.Dequantize)
        q = node and node.input.type.quantization
        if not node or not q or node.input.dtype != I8 or any(q.zero_points):
            return None
        if view.value not in self._expanded:
            self._expanded[view.value] = ops.expanded(view.value)
        real = self._expanded[view.value]
        return None if real.data is None else self.array(View(real, view.pattern))

    def vector(self, view: View) -> Array | None:
        """Return the row of a constant view whose rows are all the same."""
        array = self.array(view)
        return None if array is None or np.any(array[1:] != array[0]) else array[0]

    def scalar(self, view: View) -> float | None:
        array = self.array(view)
        return None if array is None or np.any(array != array[0, 0]) else float(array[0, 0])

    def same(self, a: View, b: View) -> bool:
        """Compare views, and also their numbers, as folding may have copied a constant."""
        if a == b:
            return True
        first, second = self.array(a), self.array(b)
        return first is not None and second is not None and bool(np.all(first == second))

    def _step_back(self, view: View) -> list[View]:
        node = self.producer(view)
        if node is None or not isinstance(node.op, ops.Movement):
            return []
        op, x, shape = node.op, node.input, view.value.shape
        strides = strides_of(x.shape)
        pattern: AccessPattern | None = None
        match op:
            case ops.Reshape():
                pattern = view.pattern
            case ops.Transpose():
                pattern = remap(view.pattern, shape, tuple(strides[axis] for axis in op.perm))
            case ops.Broadcast() if not _may_stretch(x.shape, shape):
                pattern = remap(view.pattern, shape, broadcast_strides(x.shape, len(shape)))
            case ops.Tile() if all(1 in pair for pair in zip(x.shape, op.repeats)):
                pattern = remap(view.pattern, shape, broadcast_strides(x.shape, len(shape)))
            case ops.Slice():
                start = sum(index * stride for index, stride in zip(op.starts, strides))
                apart = tuple(step * stride for step, stride in zip(op.steps, strides))
                pattern = self._with_counter_as_steps(remap(view.pattern, shape, apart, start))
            case ops.Concat():
                return self._parts(node, view.pattern)
        return [View(x, pattern)] if pattern else []

    def _with_counter_as_steps(self, pattern: AccessPattern | None) -> AccessPattern | None:
        """Move the loop's counter from the pattern's offset to its steps."""
        if pattern is None or self._counter is None:
            return pattern
        linear = linear_in(pattern.offset, self._counter, self._trips)
        if linear is None:
            return None
        steps = StridedAxis(self._trips, pattern.steps.stride + linear[1])
        return AccessPattern.of(linear[0], steps, pattern.rows, pattern.columns)

    def _parts(self, node: Node[ops.Concat], pattern: AccessPattern) -> list[View]:
        axis, shape = node.op.axis, node.output.shape
        outer, inner = dims.product(shape[:axis]), dims.product(shape[axis + 1 :])
        indexed = locate(pattern, (outer, shape[axis], inner))
        if indexed is None or not dims.is_static((*indexed.span(1), shape[axis])):
            return []
        if node not in self._edges:
            extents = dims.static(part.shape[axis] for part in node.operands)
            self._edges[node] = [0, *accumulate(extents)]
        edges, (low, high) = self._edges[node], dims.static(indexed.span(1))
        first, last = (bisect_right(edges, index) - 1 for index in (low, high))
        if first != last and [move[1] for move in indexed.moves] != [0, 0, 1]:
            return []
        views = []
        for index in range(first, last + 1):
            part, (begin, end) = node.inputs[index], edges[index : index + 2]
            assert part is not None
            in_part = indexed
            if first != last:
                width = min(end, high + 1) - max(begin, low)
                corner = (indexed.first[0], max(begin, low), indexed.first[2])
                in_part = indexed._replace(first=corner, lengths=(*indexed.lengths[:2], width))
            strides = ((end - begin) * inner, inner, 1)
            views.append(View(part, in_part.pattern(strides, -begin * inner)))
        return views


def _may_stretch(own: Shape, result: Shape) -> bool:
    """Return whether only the run-time sizes decide if an axis is broadcast."""
    return any(size not in (1, wanted) for size, wanted in zip(own[::-1], result[::-1]))


def linear_in(dim: Dim, counter: Symbol, trips: Dim) -> tuple[Dim, Dim] | None:
    """Return the start and the slope of a size that is linear in a loop's counter."""
    for _ in range(2):  # counting from the end, and back, drops clamps that never act
        dim = dims.substitute(dim, {counter: trips - 1 - counter.dim})
    start = dims.substitute(dim, {counter: 0})
    slope = dims.substitute(dim, {counter: 1}) - start
    return (start, slope) if start + slope * counter.dim == dim else None
