"""Checking that a loop carries a step's states from each trip to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from lstmconv import ops
from lstmconv.ir import Node
from lstmconv.passes.recover.cells import CellMatch, Output, complete, outputs_of
from lstmconv.passes.recover.masks import Flags, Lengths, Mask, begins_at_zero, read_choice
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
    held: Sequence[Carried]
    """With flags: h, and whatever else the loop carries to repeat the last output in a gap."""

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
                    return LoopCell(
                        cell, output, states, _shown(h, node, tracer), _held(h, node, tracer)
                    )
    return None


def _carried(view: View, node: Node[ops.Loop], tracer: Tracer) -> Carried | None:
    body = node.op.body
    if view.value not in body.inputs[: node.op.carried] or view.pattern.steps.stride:
        return None
    index = body.inputs.index(view.value)
    initial = tracer.origin(View(node.operands[index], view.pattern))
    after = tracer.origin(View(body.outputs[index], view.pattern))
    choice = read_choice(tracer, after, node.op.counter)
    if choice and choice.running == view:
        choice = choice.turned_to([choice.ended])
    mask = choice and choice.mask
    is_inside = isinstance(mask, Lengths) and not _is_outside(mask.lengths, node)
    if not choice or choice.ended != view or is_inside:
        return Carried(initial, after, after)
    given = begins_at_zero(tracer, initial, mask) if isinstance(mask, Lengths) else None
    outlasts = not given and tracer.scalar(initial) != 0
    return Carried(given or initial, choice.running, after, choice.mask, outlasts)


def _is_outside(view: View, node: Node[ops.Loop]) -> bool:
    body = node.op.body
    return (
        view.value not in body.inputs[: node.op.carried] and view.value.producer not in body.nodes
    )


def _held(h: Carried, node: Node[ops.Loop], tracer: Tracer) -> list[Carried]:
    parameters = node.op.body.inputs[: node.op.carried] if isinstance(h.mask, Flags) else ()
    found = (_carried(view, node, tracer) for each in parameters for view in tracer.wholes(each))
    alike = (each for each in found if each and (each.mask, each.new) == (h.mask, h.new))
    return [each for each in alike if each.after.is_whole]


def _shown(h: Carried, node: Node[ops.Loop], tracer: Tracer) -> list[View]:
    """With a mask, the op gives h only where it is blanked on the steps that are left out."""
    if not h.mask:
        return [h.new]
    views = (view for each in node.op.body.nodes for view in tracer.wholes(each.output))
    return [
        view
        for view in views
        if (found := read_choice(tracer, view, node.op.counter))
        and (choice := found.turned_to([h.new, h.after])).mask == h.mask
        and choice.running in (h.new, h.after)
        and tracer.scalar(choice.ended) == 0
    ]
