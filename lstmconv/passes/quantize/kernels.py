"""The ordinary ops that have integer kernels, and what those demand of their tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from lstmconv import ops
from lstmconv.ir import I8, I16, U8, DType, Op, Quantization

ACTIVATIONS = (ops.relu, ops.relu6, ops.relu1)


@dataclass(frozen=True)
class Kernel:
    dtypes: tuple[DType, ...] = (I8, U8, I16)
    activates: bool = False
    """It can apply one of `ACTIVATIONS` to its result."""
    rescales: bool = True
    """Its inputs and its output may be quantized differently."""
    outputs: Mapping[DType, Quantization] = field(default_factory=dict)
    """The only quantization that the output can have."""


def _fixed(scale: float, zero_point: int) -> dict[DType, Quantization]:
    return {
        I8: Quantization.of(scale, zero_point),
        U8: Quantization.of(scale, zero_point + 128),
        I16: Quantization.of(2**-15),
    }


_KERNELS = {
    **dict.fromkeys(("Dense", "Conv", "add", "sub", "mul"), Kernel(activates=True)),
    **dict.fromkeys(("max_pool", "average_pool"), Kernel(activates=True, rescales=False)),
    **dict.fromkeys(("maximum", "minimum", "reduce_max", "reduce_min"), Kernel(rescales=False)),
    **dict.fromkeys(("reduce_mean", "reduce_sum"), Kernel()),
    **dict.fromkeys(("hard_swish", "prelu"), Kernel((I8, U8))),
    **dict.fromkeys(("sigmoid", "Softmax"), Kernel(outputs=_fixed(2**-8, -128))),
    "tanh": Kernel(outputs=_fixed(2**-7, 0)),
    "MatMul": Kernel((I8, I16)),
}
_LOG_SOFTMAX = Kernel((I8, U8), outputs=_fixed(2**-4, 127))


def kernel_of(op: Op, dtype: DType) -> Kernel | None:
    kernel = Kernel() if op in ACTIVATIONS else _KERNELS.get(op.label)
    if isinstance(op, ops.Softmax) and op.log:
        kernel = _LOG_SOFTMAX
    return kernel if kernel and dtype in kernel.dtypes else None
