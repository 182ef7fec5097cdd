"""List the ordinary ops that have integer kernels, and what those require of their tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lstmconv import ops
from lstmconv.ir import I8, I16, U8, DType, Graph, Node, Op, OpTable, Quantization

ACTIVATIONS = (ops.relu, ops.relu6, ops.relu1)
COMMON_ACTIVATIONS = (ops.relu, ops.relu6)
"""Every runtime has an integer kernel for these clips."""


@dataclass(frozen=True)
class IntegerKernel:
    dtypes: tuple[DType, ...] = (I8, U8, I16)
    activates: bool = False
    """It can apply one of `ACTIVATIONS` to its result."""
    rescales: bool = True
    """Its inputs and its output may be quantized differently."""
    outputs: Mapping[DType, Quantization] = field(default_factory=dict)
    """The output must have this quantization, if one is listed for its type."""


def _fixed(scale: float, zero_point: int) -> dict[DType, Quantization]:
    return {
        I8: Quantization.of(scale, zero_point),
        U8: Quantization.of(scale, zero_point + 128),
        I16: Quantization.of(2**-15),
    }


_KERNELS = OpTable[IntegerKernel].of(
    ([ops.Weighted, *ops.Binary.variants("add sub mul")], IntegerKernel(activates=True)),
    ([ops.Pool], IntegerKernel(activates=True, rescales=False)),
    (ops.Binary.variants("maximum minimum"), IntegerKernel(rescales=False)),
    (ops.Reduce.variants("max min"), IntegerKernel(rescales=False)),
    (ops.Reduce.variants("mean sum"), IntegerKernel()),
    ([*ops.Unary.variants("hard_swish"), *ops.Binary.variants("prelu")], IntegerKernel((I8, U8))),
    ([*ops.Unary.variants("sigmoid"), ops.Softmax], IntegerKernel(outputs=_fixed(2**-8, -128))),
    (ops.Softmax.variants("log"), IntegerKernel((I8, U8), outputs=_fixed(2**-4, 127))),
    (ops.Unary.variants("tanh"), IntegerKernel(outputs=_fixed(2**-7, 0))),
    ([ops.MatMul], IntegerKernel((I8, I16))),
)


def kernel_of(op: Op, dtype: DType) -> IntegerKernel | None:
    kernel = IntegerKernel() if op in ACTIVATIONS else _KERNELS.find(op)
    return kernel if kernel and dtype in kernel.dtypes else None


def awaits_activation(graph: Graph, node: Node[Any]) -> bool:
    """Say whether the node's kernel will apply the activation that follows it."""
    kernel, users = _KERNELS.find(node.op), graph.users.get(node.output, [])
    alone = graph.uses[node.output] == 1 == len(users)
    return bool(kernel and kernel.activates and alone and users[0].op in COMMON_ACTIVATIONS)
