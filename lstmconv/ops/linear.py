"""Matrix products."""

from dataclasses import dataclass
from typing import Any

from lstmconv.errors import require
from lstmconv.ir import Array, AxisMap, Node, Op, TensorType, Value, dims
from lstmconv.ops.elementwise import broadcast_mapping
from lstmconv.ops.layout import broadcast, squeeze, unsqueeze, zeros


def check_operands(x: TensorType, *others: TensorType | None) -> None:
    for other in filter(None, (x, *others)):
        same = other.dtype == x.dtype and not other.quantization
        require(same, f"cannot multiply {x} by {other}")


@dataclass(frozen=True)
class Weighted(Op):
    """A layer that is linear in its weights. Its inputs are x, the weights and an optional bias.

    The output's channels are its last axis, and the weights' first.
    """

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType | None) -> TensorType:
        raise NotImplementedError

    def sample_axes(self, x: TensorType) -> int:
        """Return how many leading axes of x hold samples that the layer treats separately."""
        return 1


@dataclass(frozen=True)
class Dense(Weighted):
    """Multiplies x[..., in] by weights[out, in] transposed, and adds an optional bias[out]."""

    core_rank = 1

    def sample_axes(self, x: TensorType) -> int:
        return x.rank - 1

    def infer(self, x: TensorType, weights: TensorType, bias: TensorType | None) -> TensorType:
        why = f"weights {weights} do not fit the input {x}"
        require(x.rank >= 1 and weights.rank == 2, why)
        check_operands(x, weights, bias)
        dims.unify(x.shape[-1], weights.shape[1], why)
        require(not bias or bias.shape == weights.shape[:1], f"bias {bias} does not fit {weights}")
        return x.with_shape((*x.shape[:-1], weights.shape[0]))

    def shortcut(self, x: Value, weights: Value, bias: Value | None) -> Value | None:
        shape = (*x.shape[:-1], weights.shape[0])
        return broadcast(bias or zeros((), x.dtype), shape) if x.shape[-1] == 0 else None

    def evaluate(self, x: Array, weights: Array, bias: Array | None) -> Any:
        result = (x.reshape(-1, x.shape[-1]) @ weights.T).reshape(*x.shape[:-1], len(weights))
        return result if bias is None else result + bias


@dataclass(frozen=True)
class MatMul(Op):
    """Computes `a @ b`. Both have rank 2 or more, and their leading axes broadcast."""

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        why = f"cannot multiply {a} by {b}"
        require(min(a.rank, b.rank) >= 2, why)
        check_operands(a, b)
        dims.unify(a.shape[-1], b.shape[-2], why)
        return a.with_shape((*dims.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def axes_mapping(self, node: Node[Any]) -> list[AxisMap]:
        return [
            {a: to for a, to in broadcast_mapping(x, node.output).items() if a != x.rank + summed}
            for x, summed in zip(node.operands, (-1, -2))
        ]

    def shortcut(self, a: Value, b: Value) -> Value | None:
        return zeros(self.infer(a.type, b.type).shape, a.dtype) if a.shape[-1] == 0 else None

    def evaluate(self, a: Array, b: Array) -> Any:
        return a @ b


def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    return Dense()(x, weights, bias)


def matmul(a: Value, b: Value) -> Value:
    """Multiply as `np.matmul` does, so either side may be a vector."""
    if b.rank == 1:
        return squeeze(matmul(a, unsqueeze(b, 1)), -1)
    return squeeze(matmul(unsqueeze(a, 0), b), -2) if a.rank == 1 else MatMul()(a, b)
