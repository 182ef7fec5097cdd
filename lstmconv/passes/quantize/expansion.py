"""Gives up the integer arithmetic that a target lacks. Weights and scales stay as they are."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.ir import Inputs, Model, Node, Value
from lstmconv.ops.quantized import Cell16x8, IntegerLstm, Rounded
from lstmconv.passes.plan import Plan
from lstmconv.passes.quantize.cells import cell_16x8, is_16x8
from lstmconv.passes.quantize.fusion import quantizer_of
from lstmconv.passes.quantize.integer_loop import as_integer_loop
from lstmconv.passes.quantize.qdq import expanded, float_cell, in_floats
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
            if plan[node].form != "fused":
                return as_integer_loop(node.op, node.op.name(inputs))
            return _in_16x8(node, inputs) if is_16x8(node, target, plan) else None
        else:
            is_kept = plan[node].precision == "dynamic" or isinstance(node.op, Cell16x8)
        return None if is_kept else in_floats(node, inputs)

    graph = expanded(model.graph, expand)
    return model if graph is model.graph else tidy(model.with_graph(graph))


def _in_16x8(node: Node[IntegerLstm], inputs: Inputs) -> list[Value]:
    """Give an integer LSTM to a kernel that rounds less. Its weights and scales stay."""
    stored, (y, *held) = node.op.name(inputs), map(quantizer_of, node.outputs)
    op, real = float_cell(node.op, stored)
    return [*map(ops.dequantize, cell_16x8(op, replace(real, x=stored.x), held, y))]
