"""Checks that a loop carries a step's states from each trip to the next."""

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
    """This is the state that the cell computes."""
    after: View
    """The next trip gets this. It is `new`, except in the rows that `mask` skips."""
    mask: Mask | None = None
    keeps_empty_rows: bool = False
    """A row of length 0 keeps its initial state, where a recurrent op would give zeros."""


@dataclass(frozen=True)
class LoopCell:
    cell: CellMatch
    output: Output
    states: Sequence[Carried]
    output_views: Sequence[View]
    """These views of the body equal the recurrent op's output on each trip."""
    repeated: Sequence[Carried]
    """With flags, these carried values repeat the last output on skipped steps. One is h."""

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
                    views = _output_views(h, node, tracer)
                    return LoopCell(cell, output, states, views, _repeated_in_gaps(h, node, tracer))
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
        choice = choice.oriented([choice.ended])
    mask = choice and choice.mask
    is_inside = isinstance(mask, Lengths) and not _is_outside(mask.lengths, node)
    if not choice or choice.ended != view or is_inside:
        return Carried(initial, after, after)
    given = begins_at_zero(tracer, initial, mask) if isinstance(mask, Lengths) else None
    keeps_empty_rows = not given and tracer.scalar(initial) != 0
    return Carried(given or initial, choice.running, after, choice.mask, keeps_empty_rows)


def _is_outside(view: View, node: Node[ops.Loop]) -> bool:
    body, value = node.op.body, view.value
    return value not in body.inputs[: node.op.carried] and value.producer not in body.nodes


def _repeated_in_gaps(h: Carried, node: Node[ops.Loop], tracer: Tracer) -> list[Carried]:
    parameters = node.op.body.inputs[: node.op.carried] if isinstance(h.mask, Flags) else ()
    found = (
        _carried(view, node, tracer) for each in parameters for view in tracer.whole_views(each)
    )
    alike = (each for each in found if each and (each.mask, each.new) == (h.mask, h.new))
    return [each for each in alike if each.after.is_whole]


def _output_views(h: Carried, node: Node[ops.Loop], tracer: Tracer) -> list[View]:
    """Return the views that equal the op's output, which is 0 on the steps that a mask skips."""
    if not h.mask:
        return [h.new]
    views = (view for each in node.op.body.nodes for view in tracer.whole_views(each.output))
    return [
        view
        for view in views
        if (found := read_choice(tracer, view, node.op.counter))
        and (choice := found.oriented([h.new, h.after])).mask == h.mask
        and choice.running in (h.new, h.after)
        and tracer.scalar(choice.ended) == 0
    ]
