"""Stores a recovered layer's matrices as int8 again, where its source had them so."""

from collections.abc import Collection, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, I8, Array, Quantization, Value, constant
from lstmconv.ops.quantized.hybrid import HYBRIDS, Rounding
from lstmconv.ops.recurrent import present

_LARGEST = 127
_TOLERANCE = 4 * _LARGEST * np.finfo(F32).eps
"""A weight is this many steps from a multiple of its scale at most, after a few roundings."""
_SAMPLE = 16
"""So many weights rule out most scales, before all are tried."""


def with_int8_matrices(
    op: ops.Recurrent, o: ops.Operands[Value], roundings: Collection[Rounding | None]
) -> tuple[ops.Recurrent, ops.Operands[Value]]:
    """No weight changes. The op is hybrid if all its products round in the same way."""
    gates: dict[str, Any] = {name: _as_int8(getattr(o, name)) for name in ("weights", "recurrent")}
    o = replace(o, **gates, projection=_as_int8([o.projection])[0])
    stored = (v.made_by(ops.Dequantize) for v in present((*o.weights, *o.recurrent, o.projection)))
    rounding, *others = roundings
    if rounding and not others and all(stored):
        attributes = {each.name: getattr(op, each.name) for each in fields(op)}
        op = HYBRIDS[type(op)](**attributes, rounding=rounding)
    return op, o


def _as_int8(gates: Sequence[Value | None]) -> tuple[Value | None, ...]:
    """Try one scale for all the gates, then one for each gate, and then one for each row."""
    arrays = [gate.data for gate in gates if gate and gate.data is not None]
    if not arrays or arrays[0].ndim != 2 or arrays[0].shape[1] == 1:
        return tuple(gates)
    whole = np.stack(arrays)
    for groups in (1, len(whole), len(whole) * whole.shape[1]):
        if (found := _scales(whole.reshape(groups, -1))) is not None:
            scales = np.repeat(found, whole[..., 0].size // groups).reshape(whole.shape[:2])
            stored = map(_stored, arrays, scales)
            return tuple(gate and ops.dequantize(next(stored)) for gate in gates)
    return tuple(gates)


def _stored(matrix: Array, scales: Array) -> Value:
    q = Quantization.of(scales, 0, 0) if np.ptp(scales) else Quantization.of(scales[0])
    return constant(np.round(matrix / scales[:, None]), I8, q)


def _scales(rows: Array) -> Array | None:
    """Find for each row a scale of which all its weights are multiples that fit int8."""
    peaks = np.abs(rows).max(1).astype(float)
    peaks[peaks == 0] = peaks.max() or 1
    scales = np.zeros(len(rows), F32)
    for level in range(_LARGEST, 0, -1):
        (fitting,) = np.nonzero(scales == 0)
        for width in (_SAMPLE, None):
            steps = rows[fitting, :width] * (level / peaks[fitting, None])
            fitting = fitting[(np.abs(steps - np.round(steps)) <= _TOLERANCE).all(1)]
        scales[fitting] = peaks[fitting] / level
    return scales if scales.all() else None
