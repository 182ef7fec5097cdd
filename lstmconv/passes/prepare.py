"""Changes to a model that the user asks for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lstmconv.ir import Graph, Inputs, Model, Node, Value, transform
from lstmconv.ir.model import find_port
from lstmconv.ops import Lstm


def keep_outputs(model: Model, names: Sequence[str]) -> Model:
    """Keep only these outputs of a model that has no hidden state, in the model's order."""
    kept = sorted({find_port(model.outputs, name, "output") for name in names})
    return replace(
        model,
        graph=Graph(model.graph.inputs, tuple(model.output_values[k] for k in kept)),
        outputs=tuple(model.outputs[k] for k in kept),
    )


def has_cell_clip(model: Model) -> bool:
    return any(node.op.cell_clip for node in model.graph.find(Lstm))


def drop_cell_clip(model: Model) -> Model:
    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return (
            replace(node.op, cell_clip=None).apply(*inputs) if isinstance(node.op, Lstm) else None
        )

    return model.with_graph(transform(model.graph, visit))
