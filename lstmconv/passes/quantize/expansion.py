"""Giving up the integer arithmetic that a target lacks. Weights and scales stay as they are."""

from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.hints import Option
from lstmconv.ir import Model, Node
from lstmconv.ops.quantized import HybridCell, IntegerLstm, Rounded
from lstmconv.passes.quantize.cells import why_not_integer
from lstmconv.passes.quantize.qdq import to_qdq
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.simplify import tidy
from lstmconv.passes.target import Form, Target


def expand_unsupported(model: Model, target: Target, form: Form, diagnostics: Diagnostics) -> Model:
    """Only cells that the target can fuse stay quantized ops, so float rules can fit the rest.

    The other integer ops are expanded, and `fuse_qdq` brings them back afterwards.
    """

    def keeps(node: Node[Any]) -> bool:
        if not isinstance(node.op, ops.Recurrent):
            return isinstance(node.op, Rounded) and target.integers.hybrid
        why = (
            f"of {Option('lstm', form)}"
            if form in ("loop", "unrolled")
            else _objection(node, target)
        )
        if why:
            diagnostics.note(
                "float-fallback",
                f"{node.place} keeps 8-bit weights but computes in floats, because {why}",
            )
        return not why

    graph = to_qdq(model.graph, keeps)
    return model if graph is model.graph else tidy(model.with_graph(graph))


def _objection(node: Node[Any], target: Target) -> str:
    taken = target.cells.get(type(node.op), frozenset())
    layer = adapted(PendingLayer(node.op, ops.operands_of(node), True), taken)
    if isinstance(node.op, IntegerLstm):
        return why_not_integer(layer, target, node.input.dtype)
    assert isinstance(node.op, HybridCell)
    fits = type(node.op) in target.cells and layer.features <= taken
    return "" if fits else f"{target.name} has no hybrid operator for this {node.op.label}"
