"""Constants that an exporter computed from a length: a divisor, a count of the steps, a mask."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.ir import (
    Dim,
    Graph,
    Inputs,
    Node,
    Op,
    Symbol,
    Value,
    constant,
    dims,
    sizes,
    transform,
)
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.axes.mapping import is_independent
from lstmconv.passes.axes.readings import Chooser, Reading

_MIN_DIVISOR = 3
"""The numbers 2 and 0.5 are too common to suggest a length, unless a sum runs over it."""
_MAX_MULTIPLE = 64
"""Within rounding, any large number is a multiple of the length."""
_FORMS = {(0, 1.0): "", (0, 0.5): "the root of ", (1, 1.0): "one less than "}
"""A number may be (length - offset) ** power, or the inverse of that."""


class Pattern(NamedTuple):
    """A constant that follows a rule along its axes of `length`, and so can have any other."""

    length: int
    subject: str
    build: Callable[[Dim], Value]


def pattern_of(x: Value) -> Pattern | None:
    """Recognize a count of the steps, or a mask that compares two such counts."""
    data = ops.known_data(x)
    if data is None or x.type.quantization or ops.uniform_value(x) is not None:
        return None
    for axis in range(x.rank):
        data = (
            first if (data == (first := data[(slice(None),) * axis + (slice(1),)])).all() else data
        )
    axes, table = [k for k, n in enumerate(data.shape) if n > 1], data.squeeze()
    if not 1 <= len(axes) <= 2 or len(set(table.shape)) > 1:
        return None
    steps = np.arange(length := len(table))

    def pattern(subject: str, rule: Callable[..., Value]) -> Pattern:
        def build(size: Dim) -> Value:
            shape = tuple(size if k in axes else n for k, n in enumerate(x.shape))
            return ops.broadcast(rule(*(ops.positions(shape, k) for k in axes)), shape)

        return Pattern(length, subject, build)

    if table.ndim == 1:
        start, gap = table[0].item(), table[1].item() - table[0].item()
        if gap > 0 and not gap % 1 and start in (0, gap) and (table == start + gap * steps).all():
            subject = f"a constant counts {length} positions"
            return pattern(subject, lambda at: ops.add(ops.mul(ops.cast(at, x.dtype), gap), start))
        return None
    low, high = (constant(each, x.dtype) for each in (table[-1, 0], table[0, -1]))
    shift = int(table[0, 0] == table[-1, 0])
    if np.array_equal(table, np.where(steps < steps[:, None] + shift, low.data, high.data)):  # type: ignore[arg-type]
        subject = f"a triangular mask has {length} rows"
        return pattern(subject, lambda i, j: _select(ops.less(j, ops.add(i, shift)), low, high))
    return None


def _select(condition: Value, a: Value, b: Value) -> Value:
    if a.dtype.kind == "b":
        return condition if a.data else ops.logical_not(condition)
    return ops.where(condition, a, b)


class _Form(NamedTuple):
    length: Dim
    offset: int
    power: float
    is_logarithm: bool = False

    @property
    def name(self) -> str:
        if self.is_logarithm:
            return "the logarithm of "
        return "the inverse of " * (self.power < 0) + _FORMS[self.offset, abs(self.power)]

    def value(self, like: Value) -> Value:
        count = sizes(self.length - self.offset, like.dtype)
        if self.is_logarithm:
            return ops.broadcast(ops.mul(ops.log(count), self.power), like.shape)
        count = ops.sqrt(count) if abs(self.power) != 1 else count
        return ops.broadcast(ops.div(1, count) if self.power < 0 else count, like.shape)


def with_lengths_in_numbers(graph: Graph, file: Graph, chooser: Chooser) -> Graph:
    """Ask about each number that may be a length. `file` is the graph before it was simplified."""
    numbers, seen = _Numbers(graph, chooser.old), set()

    def visit(node: Node[Op], inputs: Inputs) -> Sequence[Value] | None:
        for k, x, number, forms in numbers.suspects(node):
            seen.add(node.place)
            form = forms[0]
            old = dims.substitute(form.length, chooser.old)
            subject = f"the number {number:g} may be {form.name}the size {old} of a resized axis"
            readings = [Reading("fixed", (old,), "it is a constant of the model")]
            readings += [Reading("scales", (form.length,), "it was computed from the length")]
            if node.place in chooser.assumptions.copied and numbers.axes_of(number) == {
                form.length
            }:
                readings = readings[1:]  # the file reads it from a shape, and no other axis fits
            if chooser.decide(node.place, subject, readings).assumption == "fixed":
                continue
            if x.type.quantization:
                chooser.confirm(node.place, subject, readings[0].meaning, form.length)
            else:
                return node.op.apply(*dims.replace_at(tuple(inputs), k, form.value(x)))
        return None

    if any(any(numbers.suspects(node)) for node in graph.walk()):
        graph = transform(graph, visit)
    seen |= {node.origin.place for node in graph.walk() if isinstance(node.op, ops.Binary)}
    sums = {size for each in numbers.sums.values() for size in each}
    for node in (each for each in file.nodes if each.op == ops.mul and each.place not in seen):
        for _, _, number in _scalars(node):  # a layer has taken this factor into its weights
            for form in numbers.matching(number, sums, node)[:1] if number != 1 else ():
                subject = f"the factor {number:g} may stand for the old size of a resized axis"
                chooser.confirm(node.place, subject, "it is a constant of the model", form.length)
    return graph


def doubt_single_positions(graph: Graph, chooser: Chooser) -> None:
    """In a file of one step, a table with a row for each step looks like one for all steps."""
    steps = (node.input.shape[node.op.time_axis] for node in graph.find(ops.Recurrent))
    times = [s for s in dims.symbols_in(steps) if s in chooser.old]
    for node in graph.find(ops.Elementwise):
        for axis, size in enumerate(node.output.shape, -node.output.rank):
            if not dims.depends_on(size, times) or dims.substitute(size, chooser.old) != 1:
                continue
            tables = (x for x in node.operands if x.rank >= max(-axis, 2) and x.shape[axis] == 1)
            if any(tables):
                subject = "a tensor meets an axis that has one step in the file"
                chooser.confirm(node.place, subject, "it is the same for each step", size)


def _scalars(node: Node[Any]) -> Iterator[tuple[int, Value, float]]:
    for k, x in enumerate(node.operands if isinstance(unwrapped(node.op), ops.Binary) else ()):
        data = ops.real_data(x)
        if data is not None and data.size and (data == data.flat[0]).all():
            yield k, x, data.flat[0].item()


class _Numbers:
    """Finds the numbers that may have been computed from the old sizes."""

    def __init__(self, graph: Graph, old: Mapping[Symbol, Dim]) -> None:
        self._old = old
        times = [symbol for symbol in old if not is_independent(graph, symbol)]
        self._times = [symbol.dim for symbol in times]
        shapes = [dim for node in graph.nodes for value in node.outputs for dim in value.shape]
        self._axes = {*shapes, *(dim for value in graph.inputs for dim in value.shape)}
        self._lengths = [
            n for n in dict.fromkeys([*self._times, *shapes]) if dims.depends_on(n, times)
        ]
        self.sums: dict[Value, list[Dim]] = {}
        """Lists the sizes of the sums and counts that a value comes from, or goes straight into."""
        self._counts: set[Value] = set()
        """These come from the positions of the steps."""
        for node in graph.nodes:
            before = [size for value in node.operands for size in self.sums.get(value, ())]
            own = [size for size in _summed(node) if dims.depends_on(size, old)]
            self.sums |= {value: [*dict.fromkeys(own + before)] for value in node.outputs}
            is_plain = isinstance(node.op, ops.Elementwise | ops.Movement)
            if (is_plain and not self._counts.isdisjoint(node.operands)) or not node.operands:
                self._counts.update(node.outputs)
        self._later: dict[Value, list[Dim]] = {}
        for node in reversed(graph.nodes):
            after = [size for size in _summed(node) if dims.depends_on(size, old)]
            if isinstance(node.op, ops.Elementwise | ops.Movement | ops.Dense):
                after += self._later.get(node.output, ())
            for value in node.operands:
                self._later[value] = [*dict.fromkeys([*self._later.get(value, ()), *after])]

    def suspects(self, node: Node[Any]) -> Iterator[tuple[int, Value, float, list[_Form]]]:
        for k, x, number in _scalars(node):
            other, kind = node.operands[1 - k], unwrapped(node.op).variant
            is_factor = kind in ("mul", "div")
            is_count = other in self._counts or (x.dtype.kind == "i" and not x.type.quantization)
            forms = []
            if is_factor:
                summed = [*self.sums.get(other, ()), *self._later.get(node.output, ())]
                forms += self.matching(number, summed, node)
                forms += self.matching(number, self._multiples(number, other), node)
            elif kind in ("add", "sub") and x.type.is_float:
                forms += self._logarithms(number, other)
            if is_factor or is_count:
                lengths = self._lengths if is_count else self._times
                found = self.matching(number, lengths, node, _MIN_DIVISOR)
                forms += [f for f in found if abs(f.power) == 1 and (is_count or not f.offset)]
            if forms:
                yield k, x, number, forms

    def axes_of(self, number: float) -> set[Dim]:
        """Return the sizes of all axes, resized or not, that the number may have been read from."""
        whole = max(number, 1 / number) if number else 0
        fits = [round(n) for n in (whole, whole**2) if math.isclose(n, round(n), rel_tol=1e-3)]
        return {size for size in self._axes if dims.substitute(size, self._old) in fits}

    def _summed_lengths(self, x: Value) -> list[tuple[Dim, int]]:
        olds = ((size, dims.substitute(size, self._old)) for size in self.sums.get(x, ()))
        return [(size, old) for size, old in olds if isinstance(old, int) and old >= _MIN_DIVISOR]

    def _multiples(self, number: float, x: Value) -> list[Dim]:
        """A divisor may hold a further whole factor, as that of half a mean square does."""
        whole = max(number, 1 / number) if number and math.isfinite(number) else 0
        counts = ((size, round(whole / old)) for size, old in self._summed_lengths(x))
        return [size * count for size, count in counts if 1 < count <= _MAX_MULTIPLE]

    def _logarithms(self, number: float, x: Value) -> list[_Form]:
        """The logarithm of a mean is that of the sum, less that of the length."""
        return [
            _Form(size, 0, math.copysign(1, number), is_logarithm=True)
            for size, old in self._summed_lengths(x)
            if math.isclose(abs(number), math.log(old), rel_tol=1e-3)
        ]

    def matching(
        self, number: float, lengths: Sequence[Dim] | set[Dim], node: Node[Any], least: int = 1
    ) -> list[_Form]:
        type_ = node.input.type
        tolerance = 1e-2 if type_.quantization else 1e-3 if type_.dtype.itemsize < 4 else 1e-6
        olds = [(n, old) for n in lengths if isinstance(old := dims.substitute(n, self._old), int)]
        return [
            _Form(length, offset, sign * power)
            for offset, power in _FORMS
            for length, old in olds
            for sign in (1, -1)
            if old - offset >= (least if (offset, power) == (0, 1) else max(least, 2))
            and math.isclose(number, (old - offset) ** (sign * power), rel_tol=tolerance)
        ]


def _summed(node: Node[Any]) -> list[Dim]:
    """Return how many terms the node adds up, on all its axes and on each."""
    op = unwrapped(node.op)
    if isinstance(op, ops.CumSum) or (isinstance(op, ops.Reduce) and op.kind == "sum"):
        counts = [node.input.shape[axis] for axis in op.core_axes(node.input.shape)]
        return [dims.product(counts), *counts]
    if isinstance(op, ops.Loop):
        return [op.trips or 0]
    return [node.input.shape[-1]] if isinstance(op, ops.MatMul) else []
