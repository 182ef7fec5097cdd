"""Finds the loops that look like recurrent layers but were not recovered, and says why."""

from collections.abc import Iterator
from typing import Any

from lstmconv import ops
from lstmconv.errors import Problem
from lstmconv.hints import Hint, Option
from lstmconv.ir import Graph, Node
from lstmconv.ir.graph import ancestors
from lstmconv.ops.quantized import Rounded
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.passes.recover.loop_state import carried_layer
from lstmconv.passes.recover.steps import find_steps
from lstmconv.passes.recover.tracing import Tracer


def unrecovered_loops(graph: Graph) -> Iterator[Problem]:
    for outer in graph.with_nested():
        for node in outer.nodes:
            if isinstance(node.op, ops.Loop) and (products := _recurrent_products(node.op)):
                reason = _why(node, outer, products)
                why = f"this loop looks recurrent, and stays a loop, as {reason}"
                yield Problem(why, node.place, Hint("{}, which keeps it", Option("lstm", "auto")))


def _recurrent_products(loop: ops.Loop) -> list[Node[Any]]:
    """Return the layers with weights between a carried value and its next value."""
    body = loop.body
    if body.find(ops.Recurrent):
        return []
    products = []
    for before, after in zip(body.inputs[: loop.carried], body.outputs):
        reached = {before} if before.type.is_float or before.type.quantization else set()
        for node in ancestors([after], set(body.inputs).__contains__):
            if not reached.isdisjoint(node.operands):
                reached.update(node.outputs)
                if isinstance(unwrapped(node.op), ops.Weighted | ops.MatMul):
                    products.append(node)
    return products


def _why(node: Node[ops.Loop], graph: Graph, products: list[Node[Any]]) -> str:
    op = node.op
    if op.trips is None:
        return "it stops on a condition, and not after a number of steps"
    if op.varying or op.body.defined_symbols:
        return "sizes in it depend on the data"
    if any(isinstance(unwrapped(each.op), ops.Window) for each in products):
        return "its gates are convolutions"
    if any(each.op.rounds and not isinstance(each.op, Rounded) for each in op.body.walk()):
        return "it computes in integers, in another way than the fused operators do"
    compact = (each.operands[1].made_by(ops.Dequantize) for each in products)
    quantizations = (each.input.type.quantization for each in compact if each)
    if any(q and any(q.zero_points) for q in quantizations):
        return "its weights are quantized with a zero point"
    tracer = Tracer(graph.inputs, op.counter, op.trips)
    steps = [step for step in find_steps(op.body, tracer) if step.before or len(step.gates) == 1]
    if any(carried_layer(step, node, tracer) for step in steps):
        return "the cell's input, or something that follows it, needs the state of each step"
    if any(step.before for step in steps):
        return "the cell's state is changed between one step and the next"
    return "its equations are not those of an LSTM, a GRU or a plain RNN"
