"""Checking that a loop carries a step's states from each trip to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lstmconv import ops
from lstmconv.ir import Node
from lstmconv.passes.recover.cells import CellMatch, Output, complete, outputs_of
from lstmconv.passes.recover.masks import Mask, begins_at_zero, read_choice
from lstmconv.passes.recover.steps import StepMatch
from lstmconv.passes.recover.tracing import Tracer, View


@dataclass(frozen=True)
class Carried:
    """A state, which may be a part of a carried value."""

    initial: View
    new: View
    """What the cell makes of it."""
    after: View
    """What the next trip gets: `new`, except in the rows that `mask` holds."""
    mask: Mask | None = None
    outlasts_empty_rows: bool = False
    """A row of length 0 ends as it began, where a recurrent op would give zeros."""


@dataclass(frozen=True)
class LoopCell:
    cell: CellMatch
    output: Output
    states: Sequence[Carried]
    shown: Sequence[View]
    """The views of the body that are the recurrent op's output on each trip."""

    @property
    def mask(self) -> Mask | None:
        return self.states[0].mask


def carried_layer(step: StepMatch, node: Node[ops.Loop], tracer: Tracer) -> LoopCell | None:
    other = step.before and _carried(step.before, node, tracer)
    if step.before and (not other or other.new != step.state):
        return None
    is_gru = isinstance(step.op, ops.Gru)
    for output in outputs_of(step, node.op.body, tracer):
        for source in [step.before] if step.before and is_gru else step.sources:
            h = _carried(source, node, tracer)
            if h and h.new == output.view and (cell := complete(step, [source])):
                states = [h, other] if other and not is_gru else [h]
                if all(state.mask == h.mask and state.after.is_whole for state in states):
                    return LoopCell(cell, output, states, _shown(h, node, tracer))
    return None


def _carried(view: View, node: Node[ops.Loop], tracer: Tracer) -> Carried | None:
    body = node.op.body
    if view.value not in body.inputs[: node.op.carried] or view.pattern.steps.stride:
        return None
    index = body.inputs.index(view.value)
    initial = tracer.origin(View(node.operands[index], view.pattern))
    after = tracer.origin(View(body.outputs[index], view.pattern))
    choice = read_choice(tracer, after, node.op.counter)
    if not choice or choice.ended != view or not _is_outside(choice.mask.lengths, node):
        return Carried(initial, after, after)
    given = begins_at_zero(tracer, initial, choice.mask)
    outlasts = not given and tracer.scalar(initial) != 0
    return Carried(given or initial, choice.running, after, choice.mask, outlasts)


def _is_outside(view: View, node: Node[ops.Loop]) -> bool:
    body = node.op.body
    return (
        view.value not in body.inputs[: node.op.carried] and view.value.producer not in body.nodes
    )


def _shown(h: Carried, node: Node[ops.Loop], tracer: Tracer) -> list[View]:
    """With lengths, the op gives h only where it is blanked past the end."""
    if not h.mask:
        return [h.new]
    views = (view for each in node.op.body.nodes for view in tracer.wholes(each.output))
    return [
        view
        for view in views
        if (choice := read_choice(tracer, view, node.op.counter))
        and choice.mask == h.mask
        and choice.running in (h.new, h.after)
        and tracer.scalar(choice.ended) == 0
    ]
