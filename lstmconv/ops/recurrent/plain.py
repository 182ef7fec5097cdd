"""Runs the usual LSTM in eight NumPy calls a step, as call overhead dominates a small cell.

2 sigmoid(z) = tanh(z / 2) + 1, so one tanh does all four gates. Gates and `h` are kept doubled, and
the halves, which are exact, go into the weights. The batch is the last axis, so that each gate is
one block of memory.
"""

import numpy as np

from lstmconv.ir import Array
from lstmconv.ops.recurrent.base import Gates, Operands, present

_ORDER = (3, 0, 1, 2)  # output, input, forget, candidate; the cell state follows them
_CACHE_BYTES = 1 << 20


def plain_lstm(x: Array, o: Operands[Array], cell_clip: float | None) -> tuple[Array, Array, Array]:
    """Run forwards over a time-major `x`, and return the outputs and the final h and c."""
    (steps, batch, width), units = x.shape, len(present(o.weights)[0])
    terms = x.reshape(-1, width) @ _packed(o.weights, 1).T
    if o.has("bias"):
        terms += _packed(o.bias, 1)
    recurrent = _packed(o.recurrent, 0.5)
    if batch == 1 and steps >= 64 and recurrent.nbytes <= _CACHE_BYTES:
        recurrent = np.asfortranarray(recurrent)  # BLAS is faster on a vector this way

    work = np.zeros((5, units, batch), x.dtype)
    z, gates, output_gate, c = work[:4].reshape(-1, batch), work[:3], work[0], work[4]
    factors, contents, flat_c = work[1:3].reshape(2, -1), work[3:].reshape(2, -1), c.reshape(-1)
    ones, halves, products = np.ones_like(gates), np.full(2, 0.5, x.dtype), np.empty_like(factors)
    y = np.empty((steps, units, batch), x.dtype)
    h = np.zeros_like(c) if o.h is None else 2 * o.h.T
    c[:] = 0 if o.c is None else o.c.T
    dot, add, multiply, tanh = np.dot, np.add, np.multiply, np.tanh
    for term, row in zip(terms.reshape(steps, batch, -1).swapaxes(1, 2), y):
        tanh(add(dot(recurrent, h, z), term, z), z)
        add(gates, ones, gates)
        dot(halves, multiply(factors, contents, products), flat_c)
        if cell_clip:
            np.minimum(np.maximum(c, -cell_clip, out=c), cell_clip, out=c)
        h = multiply(tanh(c, row), output_gate, row)
    y *= 0.5
    return y.swapaxes(1, 2), y[-1].T, c.T


def _packed(gates: Gates[Array], factor: float) -> Array:
    packed = np.concatenate(present(tuple(gates[k] for k in _ORDER)))
    packed[: len(packed) // 4 * 3] *= 0.5 * factor
    packed[len(packed) // 4 * 3 :] *= factor
    return packed
