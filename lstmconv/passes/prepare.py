"""Changes to a model that the user asks for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lstmconv.ir import Graph, Inputs, Model, Node, Value, transform
from lstmconv.ir.graph import needed_by
from lstmconv.ir.model import find_port
from lstmconv.ops import Lstm


def keep_outputs(model: Model, names: Sequence[str]) -> Model:
    """Only these outputs, in the model's order, and the hidden state that they need."""
    kept = sorted({find_port(model.outputs, name, "output") for name in names})
    outputs = [model.output_values[index] for index in kept]
    ends = model.state_values
    needed: list[int] = []
    while True:
        roots = [*outputs, *(ends[k][1] for k in needed)]
        read = set(needed_by(roots, lambda _: False))
        found = [k for k, (before, _) in enumerate(ends) if before in read]
        if found == needed:
            break
        needed = found
    return replace(
        model,
        graph=Graph((*model.input_values, *(ends[k][0] for k in needed)), tuple(roots)),
        outputs=tuple(model.outputs[index] for index in kept),
        states=tuple(model.states[k] for k in needed),
    )


def has_cell_clip(model: Model) -> bool:
    return any(node.op.cell_clip for node in model.graph.find(Lstm))


def drop_cell_clip(model: Model) -> Model:
    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return (
            replace(node.op, cell_clip=None).apply(*inputs) if isinstance(node.op, Lstm) else None
        )

    return model.with_graph(transform(model.graph, visit))
