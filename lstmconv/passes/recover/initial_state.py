"""The first of a run of unrolled steps, where a constant state may have been folded away."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from lstmconv import ops
from lstmconv.ir import F64, Array
from lstmconv.passes.recover.affine import as_matrix
from lstmconv.passes.recover.cells import CellMatch, bind, states_of
from lstmconv.passes.recover.steps import StepMatch
from lstmconv.passes.recover.tracing import Tracer

_ROUNDINGS = 4
"""How many roundings of its largest parts may separate a folded constant from its formula."""


def first_step(step: StepMatch, model: CellMatch, width: int, tracer: Tracer) -> CellMatch | None:
    """`step` as a use of the cell `model`, whose h has this width."""
    if not _same_equations(step, model.step):
        return None
    c = _constant_state(step, tracer)
    for h in [*states_of(step, tracer, width), ()]:
        cell = bind(step, h)
        if not cell or not _has_weights_of(cell, model, folded_c=c is not None):
            continue
        excess = _excess(cell, model, c)
        if excess is None:
            continue
        state = np.zeros((1, width)) if h else _folded_h(step, model, excess, width, c)
        if state is not None and _explains(state, model, excess, step):
            return replace(model, step=step, inputs=cell.inputs, h=h or state)
    return None


def _same_equations(step: StepMatch, model: StepMatch) -> bool:
    op = step.op
    if isinstance(op, ops.Gru) and isinstance(model.op, ops.Gru) and "reset" not in step.gates:
        op = replace(op, reset_after=model.op.reset_after)
    lost = model.gates.keys() - step.gates.keys()
    may_lose = {"reset"} if step.before or "input" not in step.gates else {"reset", "forget"}
    return op == model.op and step.gates.keys() <= model.gates.keys() and lost <= may_lose


def _constant_state(step: StepMatch, tracer: Tracer) -> Array | None:
    return tracer.array(step.before) if step.before else np.zeros((1, step.state.width))


def _has_weights_of(cell: CellMatch, model: CellMatch, folded_c: bool) -> bool:
    def is_folded(operand: str, gate: str) -> bool:
        return (
            gate not in cell.step.gates
            or (operand == "recurrent" and not len(cell.h))
            or (operand == "peephole" and gate != "output" and folded_c)
        )

    expected = {key for key in model.table if not is_folded(*key[:2])}
    return (
        [view.width for view in cell.inputs] == [view.width for view in model.inputs]
        and cell.table.keys() == expected
        and all(_close(cell.table[key], model.table[key], cell.step) for key in expected)
    )


def _close(a: Array, b: Array, step: StepMatch) -> bool:
    """Without a sum in the way, a factor may have been folded into this step's weights alone."""
    epsilon = float(np.finfo(step.output.value.dtype).eps)
    return a.shape == b.shape and np.allclose(a, b, rtol=epsilon, atol=0)


def _excess(cell: CellMatch, model: CellMatch, c: Array | None) -> dict[str, Array] | None:
    """What each bias holds that only a folded h can explain."""
    excess = {gate: bias - model.biases[gate] for gate, bias in cell.biases.items()}
    for gate in excess.keys() & {"input", "forget"}:
        if c is not None and (peephole := model.table.get(("peephole", gate, 0))) is not None:
            excess[gate] = excess[gate] - peephole * c.astype(F64)
    return excess if all(np.isfinite(each).all() for each in excess.values()) else None


def _folded_h(
    step: StepMatch, model: CellMatch, excess: dict[str, Array], width: int, state: Array | None
) -> Array | None:
    """A GRU still shows its h. For the others, solve for it, unless zero will do."""
    zero = np.zeros((1, width))
    if isinstance(step.op, ops.Gru):
        return state
    if _explains(zero, model, excess, step):
        return zero
    matrix = np.vstack([_recurrent(model, gate, width) for gate in excess])
    if not np.isfinite(matrix).all():
        return None
    solution = np.linalg.lstsq(matrix, np.hstack(np.broadcast_arrays(*excess.values())).T)[0].T
    # An ill-conditioned matrix can give a huge h, whose rounding would then be excused.
    parts = np.abs(solution) @ np.abs(matrix).T
    modest = parts.max() <= np.sqrt(width) * _ROUNDINGS * np.abs(solution @ matrix.T).max()
    return solution.astype(step.output.value.dtype) if modest else None


def _explains(h: Array, model: CellMatch, excess: dict[str, Array], step: StepMatch) -> bool:
    epsilon = np.finfo(step.output.value.dtype).eps
    ramps = (each for each in step.op.activations if each.kind == "hard_sigmoid")
    offset = max((abs(each.beta / each.alpha) for each in ramps), default=0)  # may be folded in too
    for gate, found in excess.items():
        error, size = found, np.abs(model.biases[gate]).max() + offset
        if h.any():
            matrix = _recurrent(model, gate, h.shape[1])
            error, size = found - h @ matrix.T, size + (np.abs(h) @ np.abs(matrix).T).max()
        if ("peephole", gate, 0) in model.table:
            size += np.abs(step.gates[gate].form.bias).max()
        if not np.abs(error).max() <= _ROUNDINGS * epsilon * size:
            return False
    return True


def _recurrent(model: CellMatch, gate: str, width: int) -> Array:
    zero = np.zeros((model.step.output.width, width))
    return as_matrix(model.table.get(("recurrent", gate, 0), zero)).astype(F64)
