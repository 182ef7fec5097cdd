"""Matches one gate: an activation of an affine form, which may be normalized and clipped."""

import math
from dataclasses import dataclass

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, Array, dims
from lstmconv.ops.recurrent import GATE_NORM
from lstmconv.passes.recover.access_patterns import (
    SINGLE,
    AccessPattern,
    StridedAxis,
    locate,
    remap,
    strides_of,
)
from lstmconv.passes.recover.activations import Activated, read_linear, read_symmetric_clip
from lstmconv.passes.recover.affine import Affine, IsLeaf, read_form
from lstmconv.passes.recover.tracing import Tracer, View

_POWER = ops.Binary("pow")


@dataclass(frozen=True)
class Gate:
    """The activation sees `clip(form, limit)`, or `clip(norm(form) * scale + shift, limit)`."""

    form: Affine
    limit: float | None = None
    scale: Array | None = None
    shift: Array | None = None


@dataclass(frozen=True)
class _Norm:
    x: View
    epsilon: float
    scale: Array | float = 1
    shift: Array | float = 0


def read_gate(tracer: Tracer, gate: Activated, is_leaf: IsLeaf) -> Gate | None:
    """Match a gate's argument. A complement becomes the same function of the negated form."""
    if gate.complement and not gate.function.is_symmetric:
        return None
    sign = -1 if gate.complement else 1
    plain = (gate.scale, gate.shift) == (1, 0)
    argument, limit = read_symmetric_clip(tracer, gate.argument) if plain else (gate.argument, None)
    form = read_form(tracer, argument, is_leaf)
    if form is None or not form.terms:
        return None
    form = form.scaled(sign * gate.scale)
    form.bias += sign * gate.shift
    (source, factor), *others = form.terms.items()
    norm = None if others or factor.ndim == 2 else _read_norm(tracer, source)
    if norm is None:
        return Gate(form, limit)
    inner, epsilon_factor = read_form(tracer, norm.x, is_leaf), _epsilon_factor(norm)
    if inner is None or epsilon_factor is None or len(form.bias) > 1:
        return None
    shift = form.bias[0] + factor * norm.shift
    return Gate(inner.scaled(epsilon_factor), limit, factor * norm.scale, shift)


def _epsilon_factor(norm: _Norm) -> float | None:
    """Return the factor on x that makes the LSTM's own epsilon act as this norm's does."""
    dtype = norm.x.value.dtype
    if dtype.type(norm.epsilon) == dtype.type(GATE_NORM.epsilon):
        return 1
    fits = norm.epsilon > 0 and dtype == F32
    return math.sqrt(GATE_NORM.epsilon / norm.epsilon) if fits else None


def _read_norm(tracer: Tracer, view: View) -> _Norm | None:
    node = tracer.producer(view)
    if not node or not isinstance(node.op, ops.LayerNorm):
        return _read_decomposed_norm(tracer, view)
    shape = view.value.shape
    indexed = locate(view.pattern, (dims.product(shape[:-1]), shape[-1]))
    if not indexed or view.width != shape[-1] or indexed.moves[2] != (0, 1):
        return None
    row = AccessPattern.of(0, SINGLE, SINGLE, StridedAxis(view.width, 1))
    vectors = [tracer.vector(tracer.origin(View(value, row))) for value in node.operands[1:]]
    known = [vector for vector in vectors if vector is not None]
    if len(known) < len(vectors):
        return None
    return _Norm(tracer.origin(View(node.input, view.pattern)), node.op.epsilon, *known)


def _read_decomposed_norm(tracer: Tracer, view: View) -> _Norm | None:
    """Match (x - mean(x)) / sqrt(mean((x - mean(x))²) + epsilon)."""
    for centered, power, variance in _powers(tracer, view):
        x = _centered(tracer, centered)
        linear = read_linear(tracer, variance)
        squares = _averaged(tracer, linear.inner, linear.scale)
        if x and power == -0.5 and squares and _centered(tracer, _root(tracer, squares)) == x:
            return _Norm(x, linear.shift)
    return None


def _powers(tracer: Tracer, view: View) -> list[tuple[View, float, View]]:
    """Return the ways to read a view as a * b ** power."""
    ways = [(a, *_power(tracer, b)) for a, b in tracer.commuted_operands(view, ops.mul)]
    if operands := tracer.operands(view, ops.div):
        power, base = _power(tracer, operands[1])
        ways.append((operands[0], -power, base))
    return ways


def _power(tracer: Tracer, view: View) -> tuple[float, View]:
    op, operands = tracer.op(view), tracer.operands(view)
    if operands and op in (ops.sqrt, ops.rsqrt):
        return 0.5 if op == ops.sqrt else -0.5, operands[0]
    if operands and op == _POWER and (exponent := tracer.scalar(operands[1])):
        return exponent, operands[0]
    if operands and op == ops.mul and operands[0] == operands[1]:
        return 2, operands[0]
    if operands and op == ops.div and tracer.scalar(operands[0]) == 1:
        return (-0.5, root[0]) if (root := tracer.operands(operands[1], ops.sqrt)) else (1, view)
    return 1, view


def _root(tracer: Tracer, square: View) -> View | None:
    power, base = _power(tracer, square)
    return base if power == 2 else None


def _centered(tracer: Tracer, view: View | None) -> View | None:
    """Return x if the view is x - mean(x)."""
    if not view or not (operands := tracer.operands(view, ops.sub)):
        return None
    linear = read_linear(tracer, operands[1])
    is_mean = not linear.shift and _averaged(tracer, linear.inner, linear.scale) == operands[0]
    return operands[0] if is_mean else None


def _averaged(tracer: Tracer, view: View, factor: float) -> View | None:
    """Return the matrix whose row means are `factor` times this view."""
    node = tracer.producer(view)
    if not node or not isinstance(node.op, ops.Reduce) or view.pattern.columns.stride:
        return None
    shape, (axis, *more) = node.input.shape, node.op.axes
    weight = {"mean": 1, "sum": view.width}.get(node.op.kind, 0)
    if more or shape[axis] != view.width or abs(weight * factor - 1) > np.finfo(F32).eps:
        return None
    strides = strides_of(shape)
    found = remap(view.pattern, dims.replace_at(shape, axis, 1), strides)
    if found is None:
        return None
    columns = StridedAxis(view.width, strides[axis])
    pattern = AccessPattern.of(found.offset, found.steps, found.rows, columns)
    return tracer.origin(View(node.input, pattern))
