"""Reading a view as an activation function of another view."""

from __future__ import annotations

import math
from collections.abc import Callable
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
_TWINS = {(ops.tanh, (0.5, 0.5)): (ops.SIGMOID, 2), (ops.sigmoid, (2, -1)): (ops.TANH, 0.5)}
"""tanh(x) / 2 + 1 / 2 is sigmoid(2 x), and 2 sigmoid(x) - 1 is tanh(x / 2)."""
_USUAL_SLOPE = 0.2


@dataclass(frozen=True)
class Activated:
    """`function(scale * argument + shift)`, or 1 minus that. `core` is the nonlinear step."""

    function: Activation
    argument: View
    core: View
    scale: float = 1
    shift: float = 0
    complement: bool = False

    def __invert__(self) -> Activated:
        return replace(self, complement=not self.complement)


@dataclass(frozen=True)
class Line:
    """`scale * inner + shift`"""

    inner: View
    scale: float = 1
    shift: float = 0


def read_activation(tracer: Tracer, view: View) -> Activated | None:
    outer = read_line(tracer, view)
    for complement, scale, shift in (
        (False, outer.scale, outer.shift),
        (True, -outer.scale, 1 - outer.shift),
    ):
        for reader in _READERS:
            if found := reader(tracer, Line(outer.inner, scale, shift)):
                return ~found if complement else found
    return None


def read_line(tracer: Tracer, view: View) -> Line:
    """Look behind arithmetic with single numbers."""
    line = Line(view)
    for _ in range(4):
        op, operands = tracer.op(line.inner), tracer.operands(line.inner)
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
        line = Line(inner[0], line.scale * scale, line.shift + line.scale * shift)
    return line


def read_bounds(tracer: Tracer, view: View) -> tuple[View, float, float]:
    """What a view clips, and to which range. A lower and an upper bound may come separately."""
    inner, low, high = _read_clip(tracer, view)
    deeper, inner_low, inner_high = _read_clip(tracer, inner)
    if high == math.inf and inner_low == -math.inf and low < inner_high:
        return deeper, low, inner_high
    if low == -math.inf and inner_high == math.inf and inner_low < high:
        return deeper, inner_low, high
    return inner, low, high


def read_limit(tracer: Tracer, view: View) -> tuple[View, float | None]:
    """Look behind a clip that is the same on both sides of 0."""
    inner, low, high = read_bounds(tracer, view)
    return (inner, high) if 0 < high == -low < math.inf else (view, None)


def _read_clip(tracer: Tracer, view: View) -> tuple[View, float, float]:
    op = tracer.op(view)
    if isinstance(op, ops.Clip) and (operands := tracer.operands(view)):
        return operands[0], op.low, op.high
    if op in (ops.maximum, ops.minimum):
        for x, other in tracer.either_way(view, op):
            if (bound := tracer.scalar(other)) is not None:
                return (x, bound, math.inf) if op == ops.maximum else (x, -math.inf, bound)
    return view, -math.inf, math.inf


def _is_rounded(found: float, exact: float, view: View) -> bool:
    """Whether a number is another, but for the rounding of a constant such as 1/6."""
    return abs(found - exact) <= float(np.finfo(view.value.dtype).eps)


def _smooth(tracer: Tracer, line: Line) -> Activated | None:
    op, operands = tracer.op(line.inner), tracer.operands(line.inner)
    if not isinstance(op, ops.Unary) or not operands:
        return None
    x, outer = operands[0], (line.scale, line.shift)
    if op.kind in ("sigmoid", "tanh", "softplus", "elu") and outer == (1, 0):
        return Activated(Activation(op.kind, int(op.kind == "elu")), x, line.inner)
    inner = read_line(tracer, x)
    if (op, outer) in _TWINS:
        function, factor = _TWINS[op, outer]
        return Activated(
            function, inner.inner, line.inner, factor * inner.scale, factor * inner.shift
        )
    if op == ops.tanh and line.shift == 0:
        inner = Line(x) if inner.shift else inner
        function = Activation("scaled_tanh", line.scale, inner.scale)
        return Activated(function, inner.inner, line.inner)
    return None


def _ramp(tracer: Tracer, line: Line) -> Activated | None:
    x, low, high = read_bounds(tracer, line.inner)
    if (line.scale, line.shift) == (1, 0) and (low, high) in _RAMPS:
        return Activated(_RAMPS[low, high], x, line.inner)
    ends = (line.scale * low + line.shift, line.scale * high + line.shift)
    if not (_is_rounded(ends[0], 0, x) and _is_rounded(ends[1], 1, x)):
        return None
    inner = read_line(tracer, x)
    slope, middle = inner.scale / (high - low), (inner.shift - low) / (high - low)
    if read_limit(tracer, inner.inner)[1]:  # a gate clip cannot move across the line
        return Activated(Activation("hard_sigmoid", slope, middle), inner.inner, line.inner)
    alpha = float(x.value.dtype.type(_USUAL_SLOPE)) if abs(slope) == 1 else abs(slope)
    function = Activation("hard_sigmoid", alpha, 0.5)
    return Activated(function, inner.inner, line.inner, slope / alpha, (middle - 0.5) / alpha)


def _leaky(tracer: Tracer, line: Line) -> Activated | None:
    operands = tracer.operands(line.inner, ops.prelu)
    slope = tracer.scalar(operands[1]) if operands else None
    if slope is None or (line.scale, line.shift) != (1, 0):
        return None
    if inner := tracer.operands(operands[0], ops.Unary("elu")):
        return Activated(Activation("elu", slope), inner[0], line.inner)
    return Activated(Activation("leaky_relu", slope), operands[0], line.inner)


def _fraction(tracer: Tracer, line: Line) -> Activated | None:
    """x / (1 + |x|), and 1 / (1 + exp(-x))."""
    operands = tracer.operands(line.inner, ops.div)
    if not operands or (line.scale, line.shift) != (1, 0):
        return None
    above, below = operands[0], read_line(tracer, operands[1])
    if (below.scale, below.shift) != (1, 1):
        return None
    if tracer.operands(below.inner, ops.absolute) == [above]:
        return Activated(Activation("softsign"), above, line.inner)
    if tracer.scalar(above) == 1 and (power := tracer.operands(below.inner, ops.exp)):
        return Activated(ops.SIGMOID, power[0], line.inner, scale=-1)
    return None


_READERS: tuple[Callable[[Tracer, Line], Activated | None], ...] = (
    _smooth,
    _ramp,
    _leaky,
    _fraction,
)
