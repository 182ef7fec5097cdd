"""Giving up the integer arithmetic that a target lacks. Weights and scales stay as they are."""

from collections.abc import Sequence
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.hints import Option
from lstmconv.ir import U8, Inputs, Model, Node, Uses, Value
from lstmconv.ops.quantized import HybridCell, IntegerLstm, Rounded
from lstmconv.passes.quantize.cells import LOWERING_TEXT, why_not_integer
from lstmconv.passes.quantize.integer_loop import as_integer_loop
from lstmconv.passes.quantize.qdq import expanded, in_floats
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.recurrent.placement import Plan
from lstmconv.passes.simplify import tidy
from lstmconv.passes.target import Form, Target


def expand_unsupported(model: Model, target: Target, form: Form, diagnostics: Diagnostics) -> Model:
    """Only cells that the target can fuse stay quantized ops, so float rules can fit the rest.

    The other integer ops are expanded, and `fuse_qdq` brings them back afterwards.
    """

    def expand(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if not isinstance(node.op, ops.Recurrent):
            is_kept = isinstance(node.op, Rounded) and target.integers.hybrid
            return None if is_kept else in_floats(node, inputs)
        asked = f"{Option('lstm', form)} asks" if form in ("loop", "unrolled") else ""
        why = asked or _unsupported_reason(node, model.graph.nested_uses, target)
        if not why:
            return None
        if not (isinstance(node.op, IntegerLstm) and _is_integer_loop(node, target)):
            text = f"{node.place} keeps 8-bit weights but computes in floats, as {why}"
            diagnostics.note("float-fallback", text, node.place)
            return in_floats(node, inputs)
        if form == "fused":
            raise UnsupportedError(why, hint=Option("lstm", "auto"))
        text = f"{node.place} {LOWERING_TEXT['loop']}, as {why}"
        diagnostics.note("layer-lowered", text, node.place)
        return as_integer_loop(node.op, node.op.name(inputs))

    graph = expanded(model.graph, expand)
    return model if graph is model.graph else tidy(model.with_graph(graph))


def integer_loop_plan(model: Model, node: Node[Any], target: Target) -> Plan | None:
    """For a cell that `expand_unsupported` writes in ordinary integer operators by default."""
    why = _is_integer_loop(node, target) and _unsupported_reason(
        node, model.graph.nested_uses, target
    )
    steps = node.op.extents(ops.operands_of(node)).steps
    return Plan("unrolled" if steps == 1 else "loop", why) if why else None


def _is_integer_loop(node: Node[Any], target: Target) -> bool:
    """Whether a cell that cannot be fused still computes in integers."""
    o = ops.operands_of(node)
    fits = isinstance(node.op, IntegerLstm) and o.x.dtype != U8 and not o.has("norm")
    return fits and target.integers.other_cells == "loop"


def _unsupported_reason(node: Node[Any], uses: Uses, target: Target) -> str:
    """Why an integer or hybrid cell cannot stay one operator."""
    taken = target.cells.get(type(node.op), frozenset())
    layer = adapted(PendingLayer.of(node, uses), taken)
    if isinstance(node.op, IntegerLstm):
        return why_not_integer(layer, target, node.input.dtype)
    assert isinstance(node.op, HybridCell)
    fits = type(node.op) in target.cells and layer.features <= taken
    return "" if fits else f"{target.name} has no hybrid operator for this {node.op.label}"
