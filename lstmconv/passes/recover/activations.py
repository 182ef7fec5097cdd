"""Matches a view as an activation function of another view."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from lstmconv import ops
from lstmconv.ops import Activation
from lstmconv.passes.recover.tracing import Tracer, View

_RAMPS: dict[tuple[float, float], Activation] = {
    (0, math.inf): ops.RELU,
    (0, 6): ops.RELU6,
    (-1, 1): ops.RELU1,
}
_EQUIVALENTS = {(ops.tanh, (0.5, 0.5)): (ops.SIGMOID, 2), (ops.sigmoid, (2, -1)): (ops.TANH, 0.5)}
"""tanh(x) / 2 + 1 / 2 is sigmoid(2 x), and 2 sigmoid(x) - 1 is tanh(x / 2)."""
_USUAL_SLOPE = 0.2


@dataclass(frozen=True)
class Activated:
    """Stands for `function(scale * argument + shift)`, or with `complement` for 1 minus that."""

    function: Activation
    argument: View
    nonlinearity: View
    scale: float = 1
    shift: float = 0
    complement: bool = False

    def __invert__(self) -> Activated:
        return replace(self, complement=not self.complement)


@dataclass(frozen=True)
class Linear:
    """Stands for `scale * inner + shift`."""

    inner: View
    scale: float = 1
    shift: float = 0


def read_activation(tracer: Tracer, view: View) -> Activated | None:
    outer = read_linear(tracer, view)
    for complement, scale, shift in (
        (False, outer.scale, outer.shift),
        (True, -outer.scale, 1 - outer.shift),
    ):
        for reader in _READERS:
            if found := reader(tracer, Linear(outer.inner, scale, shift)):
                return ~found if complement else found
    return None


def read_linear(tracer: Tracer, view: View) -> Linear:
    """Match a view as a linear function of another, through arithmetic with scalars."""
    linear = Linear(view)
    for _ in range(4):
        op, operands = tracer.op(linear.inner), tracer.operands(linear.inner)
        a, b = [*map(tracer.scalar, operands), None, None][:2]
        number, inner = (b, operands[:1]) if a is None else (a, operands[1:])
        scale: float
        shift: float
        if op == ops.neg and operands:
            scale, shift = -1, 0
        elif number is None:
            break
        elif op == ops.add:
            scale, shift = 1, number
        elif op == ops.sub:
            scale, shift = (1, -number) if a is None else (-1, number)
        elif op == ops.mul and number:
            scale, shift = number, 0
        elif op == ops.div and b:
            scale, shift = 1 / b, 0
        else:
            break
        linear = Linear(inner[0], linear.scale * scale, linear.shift + linear.scale * shift)
    return linear


def read_bounds(tracer: Tracer, view: View) -> tuple[View, float, float]:
    """Return the view that is clipped, and the range. The two bounds may be separate ops."""
    inner, low, high = _read_clip(tracer, view)
    deeper, inner_low, inner_high = _read_clip(tracer, inner)
    if high == math.inf and inner_low == -math.inf and low < inner_high:
        return deeper, low, inner_high
    if low == -math.inf and inner_high == math.inf and inner_low < high:
        return deeper, inner_low, high
    return inner, low, high


def read_symmetric_clip(tracer: Tracer, view: View) -> tuple[View, float | None]:
    """Return (x, limit) if the view clips x to [-limit, limit], and otherwise (view, None)."""
    inner, low, high = read_bounds(tracer, view)
    return (inner, high) if 0 < high == -low < math.inf else (view, None)


def _read_clip(tracer: Tracer, view: View) -> tuple[View, float, float]:
    op = tracer.op(view)
    if isinstance(op, ops.Clip) and (operands := tracer.operands(view)):
        return operands[0], op.low, op.high
    if op in (ops.maximum, ops.minimum):
        for x, other in tracer.commuted_operands(view, op):
            if (bound := tracer.scalar(other)) is not None:
                return (x, bound, math.inf) if op == ops.maximum else (x, -math.inf, bound)
    return view, -math.inf, math.inf


def _is_rounded(found: float, exact: float, view: View) -> bool:
    """Return whether two numbers differ only by the rounding of a constant such as 1/6."""
    return abs(found - exact) <= float(np.finfo(view.value.dtype).eps)


def _read_smooth(tracer: Tracer, linear: Linear) -> Activated | None:
    op, operands = tracer.op(linear.inner), tracer.operands(linear.inner)
    if not isinstance(op, ops.Unary) or not operands:
        return None
    x, outer = operands[0], (linear.scale, linear.shift)
    if op.kind in ("sigmoid", "tanh", "softplus", "elu") and outer == (1, 0):
        return Activated(Activation(op.kind, int(op.kind == "elu")), x, linear.inner)
    inner = read_linear(tracer, x)
    if (op, outer) in _EQUIVALENTS:
        function, factor = _EQUIVALENTS[op, outer]
        scale, shift = factor * inner.scale, factor * inner.shift
        return Activated(function, inner.inner, linear.inner, scale, shift)
    if op == ops.tanh and linear.shift == 0:
        inner = Linear(x) if inner.shift else inner
        function = Activation("scaled_tanh", linear.scale, inner.scale)
        return Activated(function, inner.inner, linear.inner)
    return None


def _read_ramp(tracer: Tracer, linear: Linear) -> Activated | None:
    x, low, high = read_bounds(tracer, linear.inner)
    if (linear.scale, linear.shift) == (1, 0) and (low, high) in _RAMPS:
        return Activated(_RAMPS[low, high], x, linear.inner)
    ends = (linear.scale * low + linear.shift, linear.scale * high + linear.shift)
    if not (_is_rounded(ends[0], 0, x) and _is_rounded(ends[1], 1, x)):
        return None
    inner = read_linear(tracer, x)
    slope, middle = inner.scale / (high - low), (inner.shift - low) / (high - low)
    if read_symmetric_clip(tracer, inner.inner)[
        1
    ]:  # a gate clip cannot move across the linear function
        return Activated(Activation("hard_sigmoid", slope, middle), inner.inner, linear.inner)
    alpha = float(x.value.dtype.type(_USUAL_SLOPE)) if abs(slope) == 1 else abs(slope)
    function = Activation("hard_sigmoid", alpha, 0.5)
    return Activated(function, inner.inner, linear.inner, slope / alpha, (middle - 0.5) / alpha)


def _read_leaky(tracer: Tracer, linear: Linear) -> Activated | None:
    operands = tracer.operands(linear.inner, ops.prelu)
    slope = tracer.scalar(operands[1]) if operands else None
    if slope is None or (linear.scale, linear.shift) != (1, 0):
        return None
    if inner := tracer.operands(operands[0], ops.Unary("elu")):
        return Activated(Activation("elu", slope), inner[0], linear.inner)
    return Activated(Activation("leaky_relu", slope), operands[0], linear.inner)


def _read_fraction(tracer: Tracer, linear: Linear) -> Activated | None:
    """Match x / (1 + |x|), or 1 / (1 + exp(-x))."""
    operands = tracer.operands(linear.inner, ops.div)
    if not operands or (linear.scale, linear.shift) != (1, 0):
        return None
    numerator, denominator = operands[0], read_linear(tracer, operands[1])
    if (denominator.scale, denominator.shift) != (1, 1):
        return None
    if tracer.operands(denominator.inner, ops.absolute) == [numerator]:
        return Activated(Activation("softsign"), numerator, linear.inner)
    if tracer.scalar(numerator) == 1 and (power := tracer.operands(denominator.inner, ops.exp)):
        return Activated(ops.SIGMOID, power[0], linear.inner, scale=-1)
    return None


_READERS = (_read_smooth, _read_ramp, _read_leaky, _read_fraction)
