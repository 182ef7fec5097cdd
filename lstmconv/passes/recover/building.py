"""Builds the recurrent op for a matched cell."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from lstmconv import ops
from lstmconv.ir import F16, Array, DType, Value, constant
from lstmconv.passes.recover.access_patterns import SINGLE, extract
from lstmconv.passes.recover.affine import as_matrix
from lstmconv.passes.recover.cells import CellMatch, Output, op_of, roundings_of
from lstmconv.passes.recover.int8_weights import with_int8_matrices
from lstmconv.passes.recover.steps import RESET_TERM
from lstmconv.passes.recover.tracing import View


class LayerBuilder:
    """Builds recurrent ops, which share their constants where their weights are equal."""

    def __init__(self) -> None:
        self._constants: dict[tuple[object, ...], Value] = {}

    def layer(
        self,
        cell: CellMatch,
        output: Output,
        x: Value,
        states: Sequence[Value | None],
        reverse: bool,
        lengths: Value | None = None,
    ) -> tuple[Value, ...]:
        """Return the recurrent op's results for a time-major x and these initial states."""
        op = replace(op_of(cell, output), reverse=reverse)
        has_float16 = any(array.dtype == F16 for array in cell.table.values())
        arrays = _arrays(cell, output)
        operands = arrays.map(lambda array: self._constant(array, x.dtype, has_float16))
        if roundings := roundings_of(cell, output):
            op, operands = with_int8_matrices(op, operands, roundings)
        h, c, *_ = (None if not s or ops.is_zero(s) else s for s in (*states, None))
        return op.on(replace(operands, x=x, h=h, c=c, lengths=lengths))

    def _constant(self, array: Array, dtype: DType, has_float16: bool) -> Value:
        """Weights that were stored as float16 stay so, unless folding gave them more digits."""
        stored = array.astype(dtype)
        with np.errstate(over="ignore"):
            if has_float16 and np.array_equal(half := stored.astype(F16), stored):
                stored = half
        key = (dtype, stored.dtype, stored.shape, stored.tobytes())
        if key not in self._constants:
            value = constant(np.frombuffer(key[-1], stored.dtype).reshape(stored.shape))
            self._constants[key] = value if stored.dtype == dtype else ops.dequantize(value)
        return self._constants[key]


def _arrays(cell: CellMatch, output: Output) -> ops.Operands[Array]:
    op, table, units = cell.op, cell.table, cell.step.output.width
    names = [name if name in cell.biases else None for name in op.gates]
    recurrent = [array for key, array in table.items() if key[0] == "recurrent"]
    diagonal = isinstance(op, ops.Lstm) and all(array.ndim == 1 for array in recurrent)

    def block(operand: str, gate: str, index: int, width: int) -> Array:
        return as_matrix(table.get((operand, gate, index), np.zeros((units, width), F16)))

    def weights(gate: str) -> Array:
        return np.hstack([block("weights", gate, k, x.width) for k, x in enumerate(cell.inputs)])

    def feedback(gate: str) -> Array:
        if diagonal:
            return table["recurrent", gate, 0]
        return block("recurrent", RESET_TERM if gate == "candidate" else gate, 0, output.view.width)

    def vectors(operand: str, without: str = "") -> tuple[Array | None, ...]:
        if not any(key[0] == operand for key in table):
            return ()
        kept = (None if name == without else name for name in names)
        return tuple(table.get((operand, k, 0), np.zeros(units)) if k else None for k in kept)

    biases = tuple(cell.biases[name][0] if name else None for name in names)
    has_bias = any(bias is not None and bias.any() for bias in biases)
    reset_bias = cell.biases[RESET_TERM][0] if RESET_TERM in cell.biases else None
    return ops.Operands(
        np.zeros(0),
        weights=tuple(weights(name) if name else None for name in names),
        recurrent=tuple(feedback(name) if name else None for name in names),
        bias=vectors("bias") or (biases if has_bias else ()),
        peephole=vectors("peephole", without="cell"),
        norm=vectors("norm"),
        projection=output.table.get(("projection", "", 0)),
        projection_bias=output.table.get(("projection_bias", "", 0)),
        reset_bias=reset_bias if reset_bias is not None and reset_bias.any() else None,
    )


def joined(parts: Iterable[Value | None]) -> Value | None:
    """Concatenate on the last axis, or return None if a part is missing."""
    listed = list(parts)
    return None if None in listed else ops.concat([part for part in listed if part], -1)


def as_state_matrix(pieces: Iterable[View]) -> Value | None:
    """Join views that do not change from step to step into one [rows, columns] tensor."""
    whole = joined(extract(view.value, view.pattern._replace(steps=SINGLE)) for view in pieces)
    return whole and ops.squeeze(whole, 0)
