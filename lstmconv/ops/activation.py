"""Activation functions, as a recurrent op's attributes and as elementwise ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv.ir import Array, Value
from lstmconv.ops import elementwise as e


def _affine(x: Value, alpha: float, beta: float) -> Value:
    scaled = x if alpha == 1 else e.mul(x, alpha)
    return e.add(scaled, beta) if beta else scaled


def _elu(x: Value, alpha: float) -> Value:
    unscaled = e.Unary("elu")(x)
    return unscaled if alpha == 1 else e.prelu(unscaled, alpha)


# Each kind has a function on arrays and one on values. Both take x, alpha and beta.
_KINDS: dict[str, tuple[Callable[..., Any], Callable[..., Value]]] = {
    "sigmoid": (lambda x, a, b: e.sigmoid.evaluate(x), lambda x, a, b: e.sigmoid(x)),
    "tanh": (lambda x, a, b: np.tanh(x), lambda x, a, b: e.tanh(x)),
    "relu": (lambda x, a, b: np.maximum(x, 0), lambda x, a, b: e.relu(x)),
    "relu6": (lambda x, a, b: np.clip(x, 0, 6), lambda x, a, b: e.relu6(x)),
    "relu1": (lambda x, a, b: np.clip(x, -1, 1), lambda x, a, b: e.relu1(x)),
    "affine": (lambda x, a, b: a * x + b, _affine),
    "leaky_relu": (lambda x, a, b: np.where(x < 0, a * x, x), lambda x, a, b: e.prelu(x, a)),
    "thresholded_relu": (
        lambda x, a, b: np.where(x > a, x, 0),
        lambda x, a, b: e.where(e.less(a, x), x, 0),
    ),
    "scaled_tanh": (
        lambda x, a, b: a * np.tanh(b * x),
        lambda x, a, b: e.mul(e.tanh(e.mul(x, b)), a),
    ),
    "hard_sigmoid": (
        lambda x, a, b: np.clip(a * x + b, 0, 1),
        lambda x, a, b: e.Clip(0, 1)(_affine(x, a, b)),
    ),
    "elu": (lambda x, a, b: np.where(x < 0, a * np.expm1(x), x), lambda x, a, b: _elu(x, a)),
    "softsign": (
        lambda x, a, b: x / (1 + np.abs(x)),
        lambda x, a, b: e.div(x, e.add(e.absolute(x), 1)),
    ),
    "softplus": (lambda x, a, b: np.logaddexp(x, 0), lambda x, a, b: e.Unary("softplus")(x)),
}


@dataclass(frozen=True)
class Activation:
    """`alpha` and `beta` mean what they do in ONNX, and are 0 where a kind has none."""

    kind: str
    alpha: float = 0
    beta: float = 0

    def evaluate(self, x: Array) -> Array:
        return np.asarray(_KINDS[self.kind][0](x, self.alpha, self.beta), x.dtype)

    def __call__(self, x: Value) -> Value:
        return _KINDS[self.kind][1](x, self.alpha, self.beta)

    @property
    def is_symmetric(self) -> bool:
        """Return whether f(-x) = 1 - f(x), so that negated weights give a gate's complement."""
        return self.kind == "sigmoid" or (self.kind == "hard_sigmoid" and self.beta == 0.5)

    def __str__(self) -> str:
        return f"{self.kind}({self.alpha:g}, {self.beta:g})" if self.alpha else self.kind


SIGMOID, TANH, RELU, RELU6, RELU1 = map(Activation, ("sigmoid", "tanh", "relu", "relu6", "relu1"))
IDENTITY = Activation("affine", 1)
