"""The Fourier transform, and the operators that make real numbers of its result."""

from dataclasses import dataclass

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.ir import Op, TensorType, Value, constant


@dataclass(frozen=True)
class Complex(Op):
    """Joins a real and an imaginary part. Its readers take it apart, so it is never written."""

    folds = False

    def infer(self, real: TensorType, imaginary: TensorType) -> TensorType:
        return TensorType(np.dtype(np.complex64), real.shape)


@reads("RFFT2D")
def read_rfft(node: SourceNode) -> Value:
    x, lengths = node.input(), node.integers_at(1)
    require(x.rank >= 2 == len(lengths), f"the lengths {list(lengths)} do not fit {x.type}")
    y = ops.dft(ops.unsqueeze(x, -1), -2, lengths[1], onesided=True)
    y = ops.dft(y, -3, lengths[0]) if lengths[0] > 1 else ops.narrow(y, -3, 0, 1)
    return Complex()(ops.pick(y, -1, 0), ops.pick(y, -1, 1))


def _part(x: Value, index: int) -> Value:
    node = x.producer
    if x.data is not None:
        return constant((x.data.real, x.data.imag)[index])
    if node and isinstance(node.op, Complex):
        return node.operands[index]
    if node and isinstance(node.op, ops.Cast):
        real = ops.cast(node.input, np.dtype(np.float32))
        return ops.zeros(x.shape, real.dtype) if index else real
    if not node or not node.op.moves_only:
        raise UnsupportedError("complex numbers are supported only from RFFT2D")
    return node.op(*(_part(v, index) if v.dtype == x.dtype else v for v in node.operands))  # type: ignore[no-any-return]


@reads("REAL", "IMAG")
def read_part(node: SourceNode) -> Value:
    return _part(node.input(), node.kind == "IMAG")


@reads("COMPLEX_ABS")
def read_magnitude(node: SourceNode) -> Value:
    real, imaginary = (_part(node.input(), index) for index in (0, 1))
    return ops.sqrt(ops.add(ops.mul(real, real), ops.mul(imaginary, imaginary)))
