"""Makes a source's saturating arithmetic explicit, so that every target computes it."""

from collections.abc import Sequence
from typing import Any

from lstmconv import ops
from lstmconv.ir import Inputs, Model, Node, Value, transform
from lstmconv.ir.interpret import saturation_of
from lstmconv.passes.float_flow import FloatFlow


def with_explicit_saturation(model: Model) -> Model:
    """Clip each saturating result that a mask or a pole may make infinite, or that is tested."""
    if not model.saturation:
        return model
    flow = FloatFlow(model.graph)
    infinite = flow.made_infinite | flow.needs()[1] | flow.untested_needs()
    clips = {
        node: ops.Clip(*ends)
        for value in infinite
        if (node := value.producer) and (ends := saturation_of(node, model.saturation))
    }

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return [clips[node](node.op(*inputs))] if node in clips else None

    return model.with_graph(transform(model.graph, visit)) if clips else model
