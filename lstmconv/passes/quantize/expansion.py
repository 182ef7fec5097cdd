"""Gives up the integer arithmetic that a target lacks. Weights and scales stay as they are."""

from collections.abc import Sequence
from typing import Any

from lstmconv import ops
from lstmconv.ir import Inputs, Model, Node, Value
from lstmconv.ops.quantized import IntegerLstm, Rounded
from lstmconv.passes.plan import Plan
from lstmconv.passes.quantize.integer_loop import as_integer_loop
from lstmconv.passes.quantize.qdq import expanded, in_floats
from lstmconv.passes.simplify import tidy
from lstmconv.passes.target import Target


def expand_unsupported(model: Model, target: Target, plan: Plan) -> Model:
    """Only the layers that are to be fused stay quantized ops, so float rules can fit the rest.

    The other integer ops are expanded, and `fuse_qdq` brings them back afterwards.
    """

    def expand(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if not isinstance(node.op, ops.Recurrent):
            rounding = isinstance(node.op, Rounded) and node.op.rounding
            is_whole = rounding == "whole" and bool(target.integers.whole_hybrid)
            is_kept = is_whole or (bool(rounding) and target.integers.hybrid)
        elif isinstance(node.op, IntegerLstm) and plan.in_integers(node):
            is_loop = plan[node].form != "fused"
            return as_integer_loop(node.op, node.op.name(inputs)) if is_loop else None
        else:
            is_kept = plan[node].precision == "dynamic"
        return None if is_kept else in_floats(node, inputs)

    graph = expanded(model.graph, expand)
    return model if graph is model.graph else tidy(model.with_graph(graph))
