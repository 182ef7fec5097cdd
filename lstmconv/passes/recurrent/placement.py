"""Each recurrent op is kept, adapted, or lowered."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.hints import Advice, Hint, Option
from lstmconv.ir import Inputs, Model, Node, Value, dims, transform
from lstmconv.ops import If, Loop, Recurrent, operands_of
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes import advice
from lstmconv.passes.recurrent import lower
from lstmconv.passes.recurrent.adapt import PendingLayer, adapted
from lstmconv.passes.recurrent.pair import paired
from lstmconv.passes.simplify import TIDY_RULES, arithmetic, loops, simplify
from lstmconv.passes.target import Form, Target

_PAIR_FEATURES = frozenset({Feature.REVERSE, Feature.AUX})
_RULES = (*TIDY_RULES, arithmetic.fold_negation)


@dataclass(frozen=True)
class Plan:
    """What becomes of one recurrent op: `form` is fused, loop, unrolled or refused."""

    form: str
    why: str = ""
    hint: Advice = ""


def place_layers(model: Model, target: Target, form: Form, diagnostics: Diagnostics) -> Model:
    """Afterwards every recurrent op, loop, branch and size is one that the target has."""
    plans = {node: plan(model, node, target, form) for node in model.graph.find(Recurrent)}
    refusals = [Problem(p.why, n.place, p.hint) for n, p in plans.items() if p.form == "refused"]
    if problems := [*obstacles(model, target, form), *refusals]:
        raise UnsupportedError.of(problems)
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
        return lower.as_loop(layer.op, layer.o)

    def finish(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if isinstance(node.op, Recurrent):
            return adapted(
                PendingLayer(node.op, node.op.name(inputs), True), _kept(node, target)
            ).build()
        return None

    inlining = () if form == "loop" else (loops.inline_single_trip,)
    model = simplify(model.with_graph(transform(model.graph, place)), (*_RULES, *inlining))
    model = model.with_graph(transform(paired(model.graph, target), finish))
    return simplify(
        unroll_counted(model) if form == "unrolled" or not target.loops else model, _RULES
    )


def plan(model: Model, node: Node[Recurrent], target: Target, form: Form) -> Plan:
    op = node.op
    why = ""
    hint: Advice = ""
    if form not in ("loop", "unrolled"):
        why = f"{target.name} has no {op.label} operator"
        if type(op) in target.cells:
            layer = adapted(PendingLayer.of(node, model.graph.nested_uses), _kept(node, target))
            missing = layer.features - target.cells[type(op)]
            if not missing:
                return Plan("fused")
            why = f"{target.name}'s {op.label} operator does not support: {_listed(missing)}"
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
    steps = op.extents(operands_of(node)).steps
    if form == "loop" or (form != "unrolled" and target.loops and steps != 1):
        return Plan("loop", why, hint)
    if not isinstance(steps, int):
        return Plan(
            "refused", f"unrolling needs a fixed length, not {steps}", advice.pinning(model)
        )
    return Plan("unrolled", why, hint)


def obstacles(model: Model, target: Target, form: Form) -> Iterator[Problem]:
    """What the target cannot take, apart from recurrent and ordinary ops."""
    if model.symbols and not target.dynamic_shapes:
        listed = ", ".join(map(str, model.symbols))
        why = f"{target.name} needs fixed sizes, and these are dynamic: {listed}"
        yield Problem(why, "the model's inputs", advice.pinning(model))
    for node in () if target.dynamic_shapes else model.graph.walk():
        shapes = [dim for value in node.outputs for dim in value.shape]
        given = [dim for value in node.operands for dim in value.shape]
        if dims.depends_on_data(*shapes) and not dims.depends_on_data(*given):
            why = (
                f"{target.name} needs fixed sizes, and the size of this result depends on the data"
            )
            hint = Hint("{}, to convert the part of the model before it", Option("keep_outputs"))
            yield Problem(why, node.place, hint)
    if model.states and not target.hidden_state:
        why = f"{target.name} keeps no state between calls"
        yield Problem(
            why,
            "the model's state",
            Hint("{} or {}", Option("state", "explicit"), Option("state", "reset")),
        )
    for branch in () if target.branches else model.graph.find(If):
        hint = advice.deciding(branch.input, advice.named_inputs(model))
        yield Problem(f"lstmconv writes no branches for {target.name}", branch.place, hint)
    for loop in () if target.loops or target.whiles else model.graph.find(Loop):
        if loop.op.trips is None:
            why = f"this loop ends on a condition, so it cannot be unrolled for {target.name}"
            yield Problem(why, loop.place, "export the model with a fixed number of steps")


def _kept(node: Node[Any], target: Target) -> frozenset[Feature]:
    unabsorbed = set() if target.absorbs_projection else {Feature.PROJECTION}
    return target.cells[type(node.op)] | unabsorbed


def unroll_counted(model: Model) -> Model:
    def is_counted(op: object) -> bool:
        return isinstance(op, Loop) and isinstance(op.trips, int)

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        return lower.unrolled(node.op, [v for v in inputs if v]) if is_counted(node.op) else None

    while any(is_counted(node.op) for node in model.graph.walk()):  # once for each depth of nesting
        model = model.with_graph(transform(model.graph, visit))
    return model


def _listed(features: Iterable[Feature]) -> str:
    return ", ".join(feature.value for feature in Feature if feature in features)


def _note_lowered(plans: dict[Node[Recurrent], Plan], diagnostics: Diagnostics) -> None:
    phrases = {"loop": "a loop", "unrolled": "unrolled"}
    for node, plan in plans.items():
        if plan.why:
            hint = f"; try {plan.hint}" if plan.hint else ""
            text = f"{node.place} is {phrases[plan.form]}, as {plan.why}{hint}"
            diagnostics.note("layer-lowered", text)
