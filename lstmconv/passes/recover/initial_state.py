"""Matches the first of a run of unrolled steps, whose constant state may have been folded away."""

from dataclasses import replace

import numpy as np

from lstmconv import ops
from lstmconv.ir import F64, Array
from lstmconv.passes.recover.affine import as_matrix
from lstmconv.passes.recover.cells import CellMatch, bind, states_of
from lstmconv.passes.recover.steps import StepMatch
from lstmconv.passes.recover.tracing import Tracer

_ROUNDINGS = 4
"""A folded constant may differ from its formula by this many roundings of its largest parts."""


def first_step(step: StepMatch, later: CellMatch, width: int, tracer: Tracer) -> CellMatch | None:
    """Match `step` as a use of the same cell as the `later` step, whose h has this width."""
    if not _same_equations(step, later.step):
        return None
    c = _constant_state(step, tracer)
    for h in [*states_of(step, tracer, width), ()]:
        cell = bind(step, h)
        if not cell or not _has_weights_of(cell, later, folded_c=c is not None):
            continue
        excess = _excess(cell, later, c)
        if excess is None:
            continue
        state = np.zeros((1, width)) if h else _folded_h(step, later, excess, width, c)
        if state is not None and _explains(state, later, excess, step):
            return replace(later, step=step, inputs=cell.inputs, h=h or state)
    return None


def _same_equations(step: StepMatch, later: StepMatch) -> bool:
    op = step.op
    if isinstance(op, ops.Gru) and isinstance(later.op, ops.Gru) and "reset" not in step.gates:
        op = replace(op, reset_after=later.op.reset_after)
    lost = later.gates.keys() - step.gates.keys()
    may_lose = {"reset"} if step.before or "input" not in step.gates else {"reset", "forget"}
    return op == later.op and step.gates.keys() <= later.gates.keys() and lost <= may_lose


def _constant_state(step: StepMatch, tracer: Tracer) -> Array | None:
    return tracer.array(step.before) if step.before else np.zeros((1, step.state.width))


def _has_weights_of(cell: CellMatch, later: CellMatch, folded_c: bool) -> bool:
    def is_folded(operand: str, gate: str) -> bool:
        return (
            gate not in cell.step.gates
            or (operand == "recurrent" and not len(cell.h))
            or (operand == "peephole" and gate != "output" and folded_c)
        )

    expected = {key for key in later.table if not is_folded(*key[:2])}
    return (
        [view.width for view in cell.inputs] == [view.width for view in later.inputs]
        and cell.table.keys() == expected
        and all(_close(cell.table[key], later.table[key], cell.step) for key in expected)
    )


def _close(a: Array, b: Array, step: StepMatch) -> bool:
    """Allow one rounding, as an exporter may fold a factor into the first step's weights alone."""
    epsilon = float(np.finfo(step.output.value.dtype).eps)
    return a.shape == b.shape and np.allclose(a, b, rtol=epsilon, atol=0)


def _excess(cell: CellMatch, later: CellMatch, c: Array | None) -> dict[str, Array] | None:
    """Return the part of each bias that only a folded h can explain."""
    excess = {gate: bias - later.biases[gate] for gate, bias in cell.biases.items()}
    for gate in excess.keys() & {"input", "forget"}:
        if c is not None and (peephole := later.table.get(("peephole", gate, 0))) is not None:
            excess[gate] = excess[gate] - peephole * c.astype(F64)
    return excess if all(np.isfinite(each).all() for each in excess.values()) else None


def _folded_h(
    step: StepMatch, later: CellMatch, excess: dict[str, Array], width: int, state: Array | None
) -> Array | None:
    """Return the h that was folded into the biases. It is solved for, unless a GRU shows it."""
    zero = np.zeros((1, width))
    if isinstance(step.op, ops.Gru):
        return state
    if _explains(zero, later, excess, step):
        return zero
    matrix = np.vstack([_recurrent(later, gate, width) for gate in excess])
    if not np.isfinite(matrix).all():
        return None
    solution = np.linalg.lstsq(matrix, np.hstack(np.broadcast_arrays(*excess.values())).T)[0].T
    # An ill-conditioned matrix can give a huge h, whose rounding would then be excused.
    parts = np.abs(solution) @ np.abs(matrix).T
    is_stable = parts.max() <= np.sqrt(width) * _ROUNDINGS * np.abs(solution @ matrix.T).max()
    return solution.astype(step.output.value.dtype) if is_stable else None


def _explains(h: Array, later: CellMatch, excess: dict[str, Array], step: StepMatch) -> bool:
    epsilon = np.finfo(step.output.value.dtype).eps
    ramps = (each for each in step.op.activations if each.kind == "hard_sigmoid")
    offset = max((abs(each.beta / each.alpha) for each in ramps), default=0)  # may be folded too
    for gate, found in excess.items():
        error, size = found, np.abs(later.biases[gate]).max() + offset
        if h.any():
            matrix = _recurrent(later, gate, h.shape[1])
            error, size = found - h @ matrix.T, size + (np.abs(h) @ np.abs(matrix).T).max()
        if ("peephole", gate, 0) in later.table:
            size += np.abs(step.gates[gate].form.bias).max()
        if not np.abs(error).max() <= _ROUNDINGS * epsilon * size:
            return False
    return True


def _recurrent(later: CellMatch, gate: str, width: int) -> Array:
    zero = np.zeros((later.step.output.width, width))
    return as_matrix(later.table.get(("recurrent", gate, 0), zero)).astype(F64)
