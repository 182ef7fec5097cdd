"""Decides the form and the precision of each recurrent layer, for one target."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any

from lstmconv import ops
from lstmconv.choices import Form
from lstmconv.diagnostics import Code, Diagnostics
from lstmconv.hints import Advice, Hint, Option
from lstmconv.ir import F16, I8, I16, U8, DType, Model, Node, Value, dims
from lstmconv.ops.quantized import HybridCell
from lstmconv.ops.recurrent import present
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes import advice
from lstmconv.passes.plan import INTEGERS, LayerForm, LayerPlan, Plan, Precisions
from lstmconv.passes.quantize.cells import quantized_nodes
from lstmconv.passes.quantize.fusion import stored
from lstmconv.passes.quantize.qdq import float_cell
from lstmconv.passes.quantize.states import readers
from lstmconv.passes.recurrent import lower
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.target import Target

_INTEGER_NAMES = {I8: "int8", U8: "uint8", I16: "int16x8"}
_LOWERING_TEXT = {"loop": "is written as {} loop", "unrolled": "is unrolled"}
_MANY_WEIGHTS = 1 << 15
"""From this many on, a loop of hybrid products is faster on LiteRT than the float operator."""


def make_plan(
    model: Model,
    target: Target,
    form: Form,
    diagnostics: Diagnostics,
    precisions: Precisions = MappingProxyType({}),
    float_io: bool = False,
) -> Plan:
    """The layers that have integer `precisions` are in floats, and about to be quantized."""
    planner = _Planner(model, target, form, diagnostics, precisions, float_io)
    return Plan(
        tuple(map(planner.plan, dict.fromkeys(model.graph.find(ops.Recurrent)))),
        precisions=precisions,
        unrolls_loops=form == "unrolled" or not target.loops,
        keeps_single_trips=form == "loop",
    )


@dataclass(frozen=True)
class _Planner:
    model: Model
    target: Target
    form: Form
    diagnostics: Diagnostics
    precisions: Precisions
    float_io: bool

    def plan(self, node: Node[ops.Recurrent]) -> LayerPlan:
        """A layer keeps its integer arithmetic where the target allows, and else uses floats."""
        layer, quantizes = self._pending(node), self._quantizes(node)
        if not (quantizes or node.op.rounds):
            return self._in_floats(node, layer)
        why = self._why_not_fused(node)
        name = "dynamic" if isinstance(node.op, HybridCell) else _INTEGER_NAMES[self._dtype(node)]
        if not why:
            return self._fused(node, name)
        if form := self._integer_form(node):
            if self.form == "fused":
                return _refused(node, name, why, Option("lstm", "auto"))
            self._note("layer-lowered", node, _LOWERING_TEXT[form].format("an integer"), why)
            return LayerPlan(layer=node.place, form=form, precision=name, why=why)
        op, operands = float_cell(layer.op, layer.o)
        layer = replace(layer, op=op, o=operands)
        if self._keeps_hybrid_products(node.op, layer):
            return replace(self._in_floats(node, layer, why), precision=name)
        outcome = "keeps 8-bit weights but computes in floats"
        self._note("layer-lowered" if quantizes else "float-fallback", node, outcome, why)
        plan = self._in_floats(node, layer)
        reasons = dict.fromkeys([plan.why, f"it {outcome}, as {why}"])
        return replace(plan, precision="weight-only", why="; ".join(reasons))

    def _keeps_hybrid_products(self, op: ops.Recurrent, floats: PendingLayer) -> bool:
        """Say whether a layer that no hybrid operator takes is lowered to hybrid dense layers."""
        if not _rounds_rows(op) or not self.target.integers.hybrid or self.form == "fused":
            return False
        count = sum(value.type.size for value in _matrices(floats.o))
        is_faster = self.target.loops and dims.at_least(count, _MANY_WEIGHTS)
        return bool(is_faster or self._asked or self._why_no_float_operator(floats)[0])

    def _pending(self, node: Node[ops.Recurrent]) -> PendingLayer:
        return PendingLayer.of(node, self.model.graph.nested_uses)

    def _dtype(self, node: Node[ops.Recurrent]) -> DType:
        return INTEGERS.get(self.precisions.get(node.origin.layer, ""), node.input.dtype)

    def _quantizes(self, node: Node[ops.Recurrent]) -> bool:
        return self.precisions.get(node.origin.layer) in INTEGERS

    @property
    def _asked(self) -> str:
        return f"{Option('lstm', self.form)} asks" if self.form in ("loop", "unrolled") else ""

    def _fused(self, node: Node[Any], precision: str) -> LayerPlan:
        why = f"{self.target.name} has an operator for it"
        return LayerPlan(layer=node.place, form="fused", precision=precision, why=why)

    def _note(self, code: Code, node: Node[Any], outcome: str, why: str) -> None:
        self.diagnostics.note(code, f"{node.place} {outcome}, as {why}", node.place)

    def _why_not_fused(self, node: Node[ops.Recurrent]) -> str:
        """Say why a layer cannot be one integer or hybrid operator, or nothing if it can."""
        if not isinstance(node.op, HybridCell):
            return self._why_no_integer_operator(node) or self._why_state_is_real(node)
        taken = self.target.cells.get(type(node.op))
        if taken is None or adapted(self._pending(node), taken).features - taken:
            return f"{self.target.name} has no hybrid operator for this {node.op.label}"
        if objection := self.target.integers.whole_hybrid:
            by_rows = f"{self.target.name}'s hybrid operator cannot round each row on its own"
            return objection(node) or (by_rows if _rounds_rows(node.op) else self._asked)
        if _rounds_rows(node.op) and not all(map(_has_one_scale, _matrices(ops.operands_of(node)))):
            return f"{self.target.name}'s hybrid operator needs one scale for each matrix"
        return self._asked

    def _why_no_integer_operator(self, node: Node[ops.Recurrent]) -> str:
        target, label = self.target, node.op.label.removeprefix("integer ")
        if not (kind := target.integer_cell(node.op)):
            return f"{target.name} has no integer {label} operator"
        layer = adapted(self._pending(node), taken := target.cells[kind])
        if missing := layer.features - taken:
            return f"{target.name}'s integer {label} operator does not support: {_listed(missing)}"
        if why := target.integers.unsupported_reason(layer.op, layer.o, self._dtype(node)):
            return why
        starts = any(state and not ops.is_zero(state) for state in (layer.o.h, layer.o.c))
        if (starts or layer.cell_is_read) and (why := target.integers.stateful_unsupported_reason):
            return why
        parameters = replace(layer.o, h=None, c=None, aux=None, lengths=None).flat()[1:]
        if self._quantizes(node) and not all(
            ops.is_constant(value) for value in parameters if value
        ):
            return "its weights are inputs"
        if self._quantizes(node) and not self._is_quantized(node):
            return "it is inside a branch or a loop that stays in floats"
        return self._asked

    def _why_state_is_real(self, node: Node[ops.Recurrent]) -> str:
        """Object to a cell state that meets floats, if the target has no 16-bit operators."""
        graph, linked = self.model.graph, [node]
        for layer in linked if not self.target.integers.int16 else ():
            ends = [layer.outputs[2], *_moved_from(ops.operands_of(layer).c)]
            nodes = [*readers(graph, ends), *(value.producer for value in ends if value.producer)]
            moved = (value for each in nodes if each.op.moves_only for value in each.outputs)
            ports = {*self.model.input_values, *self.model.output_values}
            others = [each for each in nodes if not each.op.moves_only and each not in linked]
            if (self.float_io and ports & {*ends, *moved}) or any(
                not isinstance(each.op, ops.Lstm)
                or self._dtype(each) != self._dtype(node)
                or self._why_no_integer_operator(each)
                for each in others
            ):
                return f"{self.target.name} cannot convert its 16-bit cell state to or from floats"
            linked += dict.fromkeys(others)
        return ""

    def _is_quantized(self, node: Node[Any]) -> bool:
        return node in quantized_nodes(self.model.graph, self.target, self.form == "unrolled")

    def _integer_form(self, node: Node[ops.Recurrent]) -> LayerForm | None:
        """Choose the form of a layer in ordinary integer operators, if the target has one."""
        o, steps = ops.operands_of(node), node.input.shape[node.op.time_axis]
        has_loops = self.target.integers.other_cells == "loop"
        if self._quantizes(node):
            unrolls = self.target.integers.other_cells == "unrolled" and self.form != "loop"
            fits = has_loops or unrolls or self.form == "unrolled"
            fits = fits and isinstance(steps, int) and self._is_quantized(node)
            fits = fits and not dims.depends_on_data(node.input.type.size)
            has_loops |= self._is_too_long_to_unroll and node.input.type.is_static
        else:
            fits = has_loops and o.x.dtype in (I8, I16) and not o.has("norm")
        is_loop = has_loops and self.form != "unrolled" and (steps != 1 or self.form == "loop")
        return None if not fits else "loop" if is_loop else "unrolled"

    @cached_property
    def _is_too_long_to_unroll(self) -> bool:
        layers = filter(self._quantizes, self.model.graph.find(ops.Recurrent))
        lowered = (node for node in layers if self._why_no_integer_operator(node))
        steps = (node.input.shape[node.op.time_axis] for node in lowered)
        count = sum(each for each in steps if isinstance(each, int))
        return self.target.loops and count > self.target.integers.max_unrolled_steps

    def _in_floats(
        self, node: Node[ops.Recurrent], layer: PendingLayer, lowers: str = ""
    ) -> LayerPlan:
        """`lowers` is a reason not to use the float operator, even where there is one."""
        target, asked, precision = self.target, self.form, self._float_precision(layer)
        why, hint = (self._asked, "") if self._asked else self._why_no_float_operator(layer)
        if lowers and not why:
            why, hint = lowers, Hint("{} for the float operator", Option("lstm", "fused"))
        steps = layer.op.extents(layer.o).steps
        if not why and layer.o.x.dtype in target.unrun_cell_types:
            why = f"{target.name}'s runtime has no {layer.o.x.dtype} {layer.op.label} kernel"
            if asked == "fused":
                self._note("runtime-needed", node, "needs another runtime", why)
                return self._fused(node, precision)
            hint = Hint("{} for the standard's operator", Option("lstm", "fused"))
        if not why:
            return self._fused(node, precision)
        if type(layer.op) not in lower.CELLS:
            return _refused(node, precision, why, Option("quantize", "float32"))
        if asked == "fused":
            fallback = Hint("{}, which falls back to an exact form", Option("lstm", "auto"))
            return _refused(node, precision, why, hint or fallback)
        if asked == "loop" and not target.loops:
            why = f"lstmconv writes no loops for {target.name}"
            return _refused(node, precision, why, Option("lstm", "unrolled"))
        is_small = target.unrolling.takes(steps, lower.step_bytes(layer.o))
        is_loop = asked == "loop" or (asked != "unrolled" and target.loops and not is_small)
        if not is_loop and dims.depends_on_data(steps):
            why = "unrolling needs a fixed length, and this one depends on the data"
            return _refused(node, precision, why, Option("lstm", "auto") if target.loops else "")
        if not is_loop and not isinstance(steps, int):
            why = f"unrolling needs a fixed length, not {steps}"
            return _refused(node, precision, why, advice.pinning(self.model))
        form: LayerForm = "loop" if is_loop else "unrolled"
        if not self._asked:
            reason = f"{why}; try {hint}" if hint else why
            self._note("layer-lowered", node, _LOWERING_TEXT[form].format("a"), reason)
        return LayerPlan(layer=node.place, form=form, precision=precision, why=why, hint=str(hint))

    def _why_no_float_operator(self, layer: PendingLayer) -> tuple[str, Advice]:
        target, op = self.target, layer.op
        operator = f"{target.name}'s {op.label} operator"
        if type(op) not in target.cells:
            return f"{target.name} has no {op.label} operator", ""
        missing = adapted(layer, target.kept_features(op)).features - target.cells[type(op)]
        if missing:
            hint = Hint("{} to leave it out", Option("drop_cell_clip", True))
            why = f"{operator} does not support: {_listed(missing)}"
            return why, hint if missing == {Feature.CELL_CLIP} else ""
        if not target.data_batches and dims.depends_on_data(op.extents(layer.o).batch):
            return f"{operator} takes no batch that depends on the data", ""
        o = layer.o
        weights = present((*o.weights, *o.recurrent, *o.bias))
        if target.constant_cell_weights and any(stored(value) for value in weights):
            hint = Hint("{} to widen them", Option("quantize", "float32"))
            return f"{operator} takes no 8-bit weights with CMSIS-NN", hint
        if target.constant_cell_weights and not all(map(ops.is_constant, weights)):
            return f"{operator} takes only constant weights with CMSIS-NN", ""
        return "", ""

    def _float_precision(self, layer: PendingLayer) -> str:
        weights = present(layer.o.weights)[0]
        compact = weights.made_by(ops.Dequantize)
        if (compact.input if compact else weights).dtype == F16 and self.target.float16_weights:
            return "float16"
        return (self.target.substitutes.get(weights.dtype) or weights.dtype).name


def _refused(node: Node[Any], precision: str, why: str, hint: Advice) -> LayerPlan:
    return LayerPlan(layer=node.place, form="refused", precision=precision, why=why, hint=str(hint))


def _rounds_rows(op: ops.Recurrent) -> bool:
    return isinstance(op, HybridCell) and op.rounding != "whole"


def _matrices(o: ops.Operands[Value]) -> list[Value]:
    """List the operands that a hybrid operator takes as int8."""
    recurrent = (matrix for matrix in present(o.recurrent) if matrix.rank == 2)
    return [*present((*o.weights, *o.aux_weights, *o.peephole, o.projection)), *recurrent]


def _has_one_scale(weights: Value) -> bool:
    q = (kept := stored(weights)) and kept.type.quantization
    return bool(q and len(set(q.scales)) == 1)


def _listed(features: Iterable[Feature]) -> str:
    return ", ".join(feature.value for feature in Feature if feature in features)


def _moved_from(value: Value | None) -> list[Value]:
    """List a value that is no constant, and all that it was moved from."""
    found = [value] if value and not ops.is_constant(value) else []
    for each in found:
        if each.producer and each.producer.op.moves_only:
            found += (v for v in each.producer.data_operands if not ops.is_constant(v))
    return found
