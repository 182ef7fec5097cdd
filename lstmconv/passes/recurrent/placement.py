"""Each recurrent op is kept, adapted, or lowered."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.hints import Advice, Hint, Option
from lstmconv.ir import Inputs, Model, Node, Value, dims, transform
from lstmconv.ops import Recurrent, operands_of
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes import advice
from lstmconv.passes.recurrent import lower
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.recurrent.pair import paired
from lstmconv.passes.simplify import TIDY_RULES, arithmetic, loops, simplify
from lstmconv.passes.target import Form, Target

_PAIR_FEATURES = frozenset({Feature.REVERSE, Feature.AUX})
RULES = (*TIDY_RULES, arithmetic.fold_negation)


@dataclass(frozen=True)
class Plan:
    """What becomes of one recurrent op: `form` is fused, loop, unrolled or refused."""

    form: str
    why: str = ""
    hint: Advice = ""


def place_layers(model: Model, target: Target, form: Form, diagnostics: Diagnostics) -> Model:
    """Afterwards every recurrent op is one that the target has."""
    plans = {node: plan(model, node, target, form) for node in model.graph.find(Recurrent)}
    refusals = [Problem(p.why, n.place, p.hint) for n, p in plans.items() if p.form == "refused"]
    if refusals:
        raise UnsupportedError.of(refusals)
    _note_lowered(plans, diagnostics)
    uses = model.graph.nested_uses

    def place(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if node not in plans:
            return None
        layer = PendingLayer(
            node.op, node.op.name(inputs), PendingLayer.of(node, uses).cell_is_read
        )
        if plans[node].form == "fused":
            return adapted(layer, _kept(node, target) | _PAIR_FEATURES).build()
        hoists = plans[node].form != "loop" or not target.low_memory
        return lower.as_loop(layer.op, layer.o, hoists=hoists)

    def finish(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if isinstance(node.op, Recurrent):
            return adapted(
                PendingLayer(node.op, node.op.name(inputs), True), _kept(node, target)
            ).build()
        return None

    inlining = () if form == "loop" else (loops.inline_single_trip,)
    model = simplify(
        model.with_graph(transform(model.graph, place)), (*RULES, loops.drop_idle_values, *inlining)
    )
    return model.with_graph(transform(paired(model.graph, target), finish))


def plan(model: Model, node: Node[Recurrent], target: Target, form: Form) -> Plan:
    op, n = node.op, node.op.extents(operands_of(node))
    why = ""
    hint: Advice = ""
    if form not in ("loop", "unrolled"):
        why = f"{target.name} has no {op.label} operator"
        if type(op) in target.cells:
            layer = adapted(PendingLayer.of(node, model.graph.nested_uses), _kept(node, target))
            missing = layer.features - target.cells[type(op)]
            why = f"{target.name}'s {op.label} operator does not support: {_listed(missing)}"
            if not missing and (target.data_batches or not dims.depends_on_data(n.batch)):
                return Plan("fused")
            if not missing:
                why = f"{target.name}'s {op.label} operator takes no batch that depends on the data"
            if missing == {Feature.CELL_CLIP}:
                hint = Hint("{} to leave it out", Option("drop_cell_clip", True))
    if type(op) not in lower.CELLS:
        return Plan(
            "refused", why or f"a {op.label} has no other form", Option("quantize", "float32")
        )
    if form == "fused":
        return Plan(
            "refused",
            why,
            hint or Hint("{}, which falls back to an exact form", Option("lstm", "auto")),
        )
    if form == "loop" and not target.loops:
        return Plan(
            "refused", f"lstmconv writes no loops for {target.name}", Option("lstm", "unrolled")
        )
    steps = n.steps
    if form == "loop" or (form != "unrolled" and target.loops and steps != 1):
        return Plan("loop", why, hint)
    if dims.depends_on_data(steps):
        why = "unrolling needs a fixed length, and this one depends on the data"
        return Plan("refused", why, Option("lstm", "auto") if target.loops else "")
    if not isinstance(steps, int):
        return Plan(
            "refused", f"unrolling needs a fixed length, not {steps}", advice.pinning(model)
        )
    return Plan("unrolled", why, hint)


def _kept(node: Node[Any], target: Target) -> frozenset[Feature]:
    unabsorbed = set() if target.absorbs_projection else {Feature.PROJECTION}
    return target.cells[type(node.op)] | unabsorbed


def _listed(features: Iterable[Feature]) -> str:
    return ", ".join(feature.value for feature in Feature if feature in features)


def _note_lowered(plans: dict[Node[Recurrent], Plan], diagnostics: Diagnostics) -> None:
    phrases = {"loop": "a loop", "unrolled": "unrolled"}
    for node, plan in plans.items():
        if plan.why:
            hint = f"; try {plan.hint}" if plan.hint else ""
            text = f"{node.place} is {phrases[plan.form]}, as {plan.why}{hint}"
            diagnostics.note("layer-lowered", text, node.place)
