"""Matches a view as an affine form: a sum of constant matrices times other views, plus a bias.

Gate order, split or joined products, a hoisted input product and a forget-bias constant are all
ways to write one such form.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from lstmconv import ops
from lstmconv.ir import F64, Array, Dim, Node, Shape, Value
from lstmconv.ops.quantized.hybrid import Rounded, Rounding
from lstmconv.passes.recover.access_patterns import (
    SINGLE,
    AccessPattern,
    StridedAxis,
    broadcast_strides,
    remap,
    strides_of,
)
from lstmconv.passes.recover.tracing import Tracer, View

IsLeaf: TypeAlias = Callable[[View], bool]
"""Tells whether a view is a state, which must not be taken apart."""

_MAX_NODES = 64
"""A gate needs far fewer nodes. The limit keeps deep residual networks quick to read."""
_PRODUCTS = ops.Dense | ops.MatMul | ops.Conv
_SIGNS = {ops.add: (1, 1), ops.sub: (1, -1), ops.neg: (-1,)}


@dataclass
class Affine:
    bias: Array
    """[rows or 1, units]"""
    terms: dict[View, Array] = field(default_factory=dict)
    """[units, width of the view], or [units] for a factor on each unit."""
    biased: bool = False
    """Records that a constant was added, even if it is zero."""
    roundings: set[Rounding | None] = field(default_factory=set)
    """Each product with int8 weights adds how it rounds its input, or None if it does not."""

    def shift(self, rows: Array) -> None:
        self.bias = self.bias + (rows if np.any(rows != rows[0]) else rows[:1])
        self.biased = True

    def add(self, source: View, weights: Array) -> None:
        if (held := self.terms.get(source)) is not None:
            if held.ndim != weights.ndim:
                held, weights = as_matrix(held), as_matrix(weights)
            weights = held.astype(F64) + weights
        self.terms[source] = weights

    def scaled(self, factor: float | Array) -> Affine:
        terms = {source: scale(weights, factor) for source, weights in self.terms.items()}
        return Affine(self.bias * factor, terms, self.biased, self.roundings)

    @property
    def has_matrix(self) -> bool:
        return any(weights.ndim == 2 for weights in self.terms.values())

    @property
    def has_quantized_product(self) -> bool:
        """Return whether a term is a product with quantized weights that could not be read."""
        nodes = (view.value.producer for view, weights in self.terms.items() if weights.ndim == 1)
        products = (node for node in nodes if node and isinstance(node.op, _PRODUCTS))
        return any(node.operands[1].made_by(ops.Dequantize) for node in products)


def as_matrix(weights: Array) -> Array:
    return np.diag(weights) if weights.ndim == 1 else weights


def scale(weights: Array, factor: float | Array) -> Array:
    """Multiply each unit's weights. With a factor of 1, they stay a view of the stored ones."""
    return weights if np.all(factor == 1) else (weights.T * np.asarray(factor, F64)).T


def read_form(tracer: Tracer, view: View, is_leaf: IsLeaf) -> Affine | None:
    """Match an affine form. Each path takes one product at most, so earlier layers stay apart."""
    form = Affine(np.zeros((1, view.width)))
    pending = [(view, np.ones(view.width))]
    for _ in range(_MAX_NODES):
        if not pending:
            return form
        view, factor = pending.pop()
        if (array := tracer.array(view)) is not None:
            form.shift(factor * array)
        elif is_leaf(view):
            form.add(view, factor)
        elif summands := _summands(tracer, view):
            pending += [(part, factor * weight) for part, weight in reversed(summands)]
        elif product := _product(tracer, view, form):
            source, matrix, bias = product
            add_product(tracer, form, source, scale(matrix, factor))
            pending += [(bias, factor)] if bias else []
        else:
            form.add(view, factor)
    return None


def _summands(tracer: Tracer, view: View) -> list[tuple[View, Any]]:
    op = tracer.op(view)
    if isinstance(op, ops.Unary | ops.Binary) and op in _SIGNS:
        return list(zip(tracer.operands(view), _SIGNS[op]))
    for x, other in tracer.commuted_operands(view, ops.mul):
        if (factor := tracer.vector(other)) is not None:
            return [(x, factor.astype(F64))]
    if operands := tracer.operands(view, ops.div):
        divisor = tracer.vector(operands[1])
        if divisor is not None and np.all(divisor):
            return [(operands[0], 1 / divisor.astype(F64))]
    return []


def add_product(tracer: Tracer, form: Affine, source: View, matrix: Array) -> None:
    start = 0
    for piece in tracer.pieces(source):
        block = matrix[:, start : start + piece.width]
        start += piece.width
        if (array := tracer.array(piece)) is None:
            form.add(piece, block)
        else:
            form.shift(array.astype(F64) @ block.T)


def _product(tracer: Tracer, view: View, form: Affine) -> tuple[View, Array, View | None] | None:
    """Return the input, the constant matrix and the bias of a product. `form` gets its rounding."""
    node = tracer.producer(view)
    factors = list(_factors(node)) if node else []
    if not node or not factors:
        return None
    patterns = [remap(view.pattern, view.value.shape, strides) for _, strides, _ in factors]
    for data, weights in ((0, 1), (1, 0)):
        read, held = patterns[data], patterns[weights]
        if not read or not held or read.columns.stride or held.rows.stride or held.steps.stride:
            continue
        (x, _, along_x), (w, _, along_w) = factors[data], factors[weights]
        stored = View(w, AccessPattern.of(held.offset, SINGLE, held.columns, along_w))
        stored = tracer.origin(stored)
        quantized = tracer.quantized_array(stored)
        matrix = tracer.array(stored) if quantized is None else quantized
        if matrix is None or len(matrix) != view.width:
            continue
        bias = tracer.broadcast_from(view, node.operands[2]) if node.operands[2:] else None
        if bias or not node.operands[2:]:
            source = View(x, AccessPattern.of(read.offset, read.steps, read.rows, along_x))
            if quantized is not None:
                origin = tracer.origin(source)
                rounded = tracer.producer(origin) and origin.value.made_by(Rounded)
                form.roundings.add(rounded.op.rounding if rounded else None)
                source = View(rounded.input, origin.pattern) if rounded else source
            return source, matrix, bias
    return None


def _factors(node: Node[Any]) -> Iterator[tuple[Value, Shape, StridedAxis]]:
    """Yield each factor of a product, its strides on the result's axes, and its summed axis."""
    rank = node.output.rank
    if isinstance(node.op, ops.MatMul):
        a, b = node.operands
        left, right = broadcast_strides(a.shape, rank), broadcast_strides(b.shape, rank)
        yield a, (*left[:-1], 0), StridedAxis(a.shape[-1], 1)
        yield b, (*right[:-2], 0, right[-1]), StridedAxis(b.shape[-2], b.shape[-1])
    elif isinstance(node.op, ops.Dense) or _is_pointwise(node):
        x, weights = node.operands[:2]
        depth: Dim = x.shape[-1]
        yield x, (*strides_of(x.shape)[:-1], 0), StridedAxis(depth, 1)
        yield weights, (*[0] * (rank - 1), depth), StridedAxis(depth, 1)


def _is_pointwise(node: Node[Any]) -> bool:
    op = node.op
    if not isinstance(op, ops.Conv) or op.is_padded or {*op.kernel, *op.strides} != {1}:
        return False
    return node.operands[1].shape[-1] == node.input.shape[-1]
