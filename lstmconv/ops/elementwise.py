"""Ops that treat each element alone, with NumPy's broadcasting."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.errors import require
from lstmconv.ir import AxisMap, Dim, Node, Op, Value, constant, dims
from lstmconv.ir.types import BOOL, Array, DType, TensorType


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[x.dtype])(x)


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


TRIGONOMETRY = ("tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh")
UNARY: dict[str, Callable[[Array], Any]] = {
    "abs": np.abs,
    "ceil": np.ceil,
    "cos": np.cos,
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "erf": _erf,
    "exp": np.exp,
    "floor": np.floor,
    "gelu": lambda x: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "hard_swish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "log": np.log,
    "neg": np.negative,
    "not": np.logical_not,
    "round": np.round,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": _sigmoid,
    "sign": np.sign,
    "sin": np.sin,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sqrt": np.sqrt,
    "tanh": np.tanh,
    **{kind: getattr(np, kind) for kind in TRIGONOMETRY},
}
COMPARISONS: dict[str, Callable[[Array, Array], Any]] = {
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
}
BINARY: dict[str, Callable[[Array, Array], Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "floor_div": lambda a, b: np.floor(a / b) if a.dtype.kind == "f" else a // b,
    "mod": np.mod,
    "pow": lambda a, b: np.power(a, b, dtype=np.result_type(a, np.float32)),
    "atan2": np.atan2,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "prelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "and": np.logical_and,
    "or": np.logical_or,
    **COMPARISONS,
}


def _decide(true: bool, false: bool) -> int | None:
    return 1 if true else 0 if false else None


def _differ(a: Dim, b: Dim) -> bool:
    return dims.at_least(a, b + 1) or dims.at_least(b, a + 1)


_ON_SIZES: dict[str, Callable[[Dim, Dim], Dim | None]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": dims.truncating_divide,
    "floor_div": dims.floor_divide,
    "mod": lambda a, b: a - dims.floor_divide(a, b) * b,
    "maximum": dims.maximum,
    "minimum": dims.minimum,
    "equal": lambda a, b: _decide(a == b, _differ(a, b)),
    "not_equal": lambda a, b: _decide(_differ(a, b), a == b),
    "less": lambda a, b: _decide(dims.at_least(b, a + 1), dims.at_least(a, b)),
    "less_equal": lambda a, b: _decide(dims.at_least(b, a), dims.at_least(a, b + 1)),
}


def broadcast_mapping(x: Value, result: Value) -> AxisMap:
    """Map the axes of x to those of `result`, apart from the axes that are broadcast."""
    shift = result.rank - x.rank
    kept = (a for a, dim in enumerate(x.shape) if dim != 1 or result.shape[a + shift] == 1)
    return {axis: axis + shift for axis in kept}


@dataclass(frozen=True)
class Elementwise(Op):
    """A call also accepts plain numbers, which get the element type of the other inputs."""

    core_rank = 0

    def axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        return [broadcast_mapping(x, node.output) for x in node.operands]

    def __call__(self, *inputs: Value | float | None) -> Value:
        dtype = [value for value in inputs if isinstance(value, Value)][-1].dtype
        return self.apply(*(v if isinstance(v, Value) else constant(v, dtype) for v in inputs))[0]


@dataclass(frozen=True)
class _NamedFunction(Elementwise):
    kind: str

    @property
    def label(self) -> str:
        return self.kind

    @property
    def variant(self) -> str:
        return self.kind


@dataclass(frozen=True)
class Unary(_NamedFunction):
    """Applies the function that `UNARY` lists under `kind`. `round` takes halves to even."""

    def infer(self, x: TensorType) -> TensorType:
        kinds = {"not": "b", "abs": "fiu", "neg": "fi", "sign": "fiu"}.get(self.kind, "f")
        require(x.dtype.kind in kinds and not x.quantization, f"{self.kind} does not take {x}")
        return x

    def evaluate(self, x: Array) -> Any:
        return UNARY[self.kind](x)

    def evaluate_sizes(self, *contents: Array) -> Array | None:
        return np.asarray(-contents[0], object) if self.kind == "neg" else None


@dataclass(frozen=True)
class Binary(_NamedFunction):
    """Applies the function that `BINARY` lists under `kind`.

    Integer `div` rounds towards zero, and `mod` takes the sign of the divisor.
    """

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        special = {"and": "b", "or": "b", "equal": "bfiu", "not_equal": "bfiu", "atan2": "f"}
        kinds = special.get(self.kind, "fiu")
        if a.dtype != b.dtype or a.dtype.kind not in kinds or a.quantization or b.quantization:
            require(False, f"{self.kind} does not take {a} and {b}")
        dtype = BOOL if self.kind in COMPARISONS else a.dtype
        return TensorType(dtype, dims.broadcast(a.shape, b.shape))

    def shortcut(self, a: Value, b: Value) -> Value | None:
        if self.kind != "and" or a.shape != b.shape:
            return None
        return next((x for x in (a, b) if x.data is not None and not x.data.any()), None)

    def evaluate(self, a: Array, b: Array) -> Any:
        return BINARY[self.kind](a, b)

    def folds_sizes(self, *inputs: Value) -> bool:
        return self.kind in _ON_SIZES and not (self.kind == "div" and inputs[0].type.is_float)

    def evaluate_sizes(self, *contents: Array) -> Array | None:
        result = np.asarray(np.frompyfunc(_ON_SIZES[self.kind], 2, 1)(*contents), object)
        return None if any(item is None for item in result.flat) else result


@dataclass(frozen=True)
class Clip(Elementwise):
    low: float = -math.inf
    high: float = math.inf

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype.kind in "fiu" and not x.quantization, f"cannot clip {x}")
        return x

    def shortcut(self, x: Value) -> Value | None:
        return x if self == Clip() else None

    def evaluate(self, x: Array) -> Any:
        return np.clip(x, self.low, self.high)


@dataclass(frozen=True)
class Where(Elementwise):
    """Takes `a` where the condition holds, and `b` elsewhere."""

    moves_only = True
    selectors = (0,)

    def infer(self, condition: TensorType, a: TensorType, b: TensorType) -> TensorType:
        require(condition.dtype == BOOL, f"a condition must be bool, not {condition.dtype}")
        require(a.with_shape(b.shape) == b, f"cannot choose between {a} and {b}")
        return a.with_shape(dims.broadcast(condition.shape, a.shape, b.shape))

    def evaluate(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition, a, b)

    def evaluate_sizes(self, *contents: Array) -> Array | None:
        return super().evaluate_sizes(*contents) if dims.is_static(contents[0].flat) else None


@dataclass(frozen=True)
class Cast(Elementwise):
    """Converts the stored numbers, whatever their quantization. Floats round towards zero."""

    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def shortcut(self, x: Value) -> Value | None:
        return x if x.dtype == self.dtype and not x.type.quantization else None

    def evaluate(self, x: Array) -> Array:
        return x.astype(self.dtype)

    def evaluate_sizes(self, *contents: Array) -> Array | None:
        if self.dtype == BOOL:
            return not_equal.evaluate_sizes(contents[0], np.array(0, object))
        return contents[0] if self.dtype.itemsize >= 4 else None


add, sub, mul, div = map(Binary, ("add", "sub", "mul", "div"))
floor_divide, mod = Binary("floor_div"), Binary("mod")
maximum, minimum, prelu = map(Binary, ("maximum", "minimum", "prelu"))
equal, not_equal, less, less_equal = map(Binary, COMPARISONS)
logical_and, logical_or, logical_not = Binary("and"), Binary("or"), Unary("not")
sigmoid, tanh, exp, log = map(Unary, ("sigmoid", "tanh", "exp", "log"))
neg, absolute, sqrt, rsqrt = map(Unary, ("neg", "abs", "sqrt", "rsqrt"))
relu, relu6, relu1 = Clip(0), Clip(0, 6), Clip(-1, 1)
where = Where()


def cast(x: Value, dtype: DType) -> Value:
    return Cast(dtype)(x)


def expm1(x: Value) -> Value:
    """Compute exp(x) - 1 without losing digits near 0."""
    return mul(tanh(mul(x, 0.5)), add(exp(x), 1))


def log1p(x: Value) -> Value:
    """Compute log(1 + x) without losing digits near 0. The factor corrects the sum's rounding."""
    total = add(x, 1)
    factor = div(minimum(x, 1), minimum(sub(total, 1), 1))
    return where(equal(total, 1), x, mul(log(total), factor))
