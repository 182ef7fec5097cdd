"""From any model to one that holds only nodes that a target supports, or to a refusal."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.hints import Hint, Option
from lstmconv.ir import Model, Node, Op, Replacement, Uses, Value, rule
from lstmconv.ir.graph import ancestors, next_serial
from lstmconv.ir.rewrite import Rule
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.kernels import Gap
from lstmconv.passes.legalize import decompositions, element_types, idioms  # noqa: F401 (importing the decompositions registers them)
from lstmconv.passes.legalize.decompositions.registry import DECOMPOSITIONS
from lstmconv.passes.legalize.ranks import with_axes_merged
from lstmconv.passes.quantize import fuse_qdq
from lstmconv.passes.quantize.expansion import expand_unsupported
from lstmconv.passes.recurrent.placement import place_layers
from lstmconv.passes.retype import retype, uses_dtype
from lstmconv.passes.simplify import TIDY_RULES, arithmetic, simplify
from lstmconv.passes.target import Form, Target

Check = Callable[[Node[Any]], bool]


def legalize(model: Model, target: Target, form: Form, diagnostics: Diagnostics) -> Model:
    model = _with_substitutes(model, target, diagnostics)
    model = expand_unsupported(model, target, form, diagnostics)
    for prepare in target.preparations:
        model = prepare(model, diagnostics)
    model = place_layers(model, target, form, diagnostics)

    # Integer ops are floats between Dequantize and Quantize by now, so float rules serve them too.
    def can_wait(node: Node[Any]) -> bool:
        return _is_quantized(node) or target.supports(node)

    tidying = [_vetoed(each, can_wait) for each in (*TIDY_RULES, arithmetic.fold_negation)]
    model = simplify(
        model, [*tidying, _decomposer(can_wait, target, diagnostics), *target.lowerings]
    )
    if any(map(_is_quantized, model.graph.walk())):
        if Quantized in target.kernels:
            model = model.with_graph(fuse_qdq(model.graph, target.supports))
        model = simplify(model, target.integer_lowerings)
        model = simplify(model, [_decomposer(target.supports, target, diagnostics)])
    if problems := list(_problems(model, target)):
        raise UnsupportedError.of(problems)
    if any(idiom in target.kernels for idiom in idioms.OPS):
        model = idioms.find_splits(model, target.supports)
        model = simplify(model, [_vetoed(each, target.supports) for each in idioms.RULES])
    return model


def _with_substitutes(model: Model, target: Target, diagnostics: Diagnostics) -> Model:
    for old, new in target.substitutes.items():
        why = f"{target.name} has no {old} arithmetic"
        if new is not None:
            model = retype(model, old, new, diagnostics, why)
        elif uses_dtype(model, old):
            raise UnsupportedError(why, hint=Option("quantize", "float32"))
    return model


def _is_quantized(node: Node[Any]) -> bool:
    return node.op.rounds or any(v.type.quantization for v in (*node.operands, *node.outputs))


def _vetoed(inner: Rule, is_legal: Check) -> Rule:
    """The rule, wherever it makes no node that is illegal. So it never undoes a decomposition."""

    @wraps(inner.function)
    def function(node: Node[Any], uses: Uses) -> Replacement:
        mark = next_serial()
        result = inner.function(node, uses)
        outputs = (result,) if isinstance(result, Value) else result or ()
        made = ancestors(outputs, lambda value: value.serial < mark)
        return result if all(map(is_legal, made)) else None

    return replace(inner, function=function)


def _decomposer(is_legal: Check, target: Target, diagnostics: Diagnostics) -> Rule:
    @rule(Op)
    def decompose(node: Node[Any], uses: Uses) -> Replacement:
        gap = None if is_legal(node) else target.gap(node)
        return next(filter(None, _remedies(node, gap, target, diagnostics)), None) if gap else None

    return decompose


def _remedies(
    node: Node[Any], gap: Gap, target: Target, diagnostics: Diagnostics
) -> Iterator[Replacement]:
    """From the best to the last resort."""
    if gap.condition:
        yield gap.condition.remedy(node)
    elif gap.kind == "rank":
        yield with_axes_merged(node)
    elif gap.kind == "operands" and (most := gap.kernel.operands):
        groups = (node.operands[k : k + most] for k in range(0, len(node.operands), most))
        yield node.op(*(node.op(*group) for group in groups))
    else:
        yield element_types.widened(node) if gap.kind == "type" else None
        yield from (decompose(node, target) for decompose in DECOMPOSITIONS.matches(node.op))
        yield element_types.as_last_resort(node, diagnostics) if gap.kind == "type" else None


def _problems(model: Model, target: Target) -> Iterable[Problem]:
    hint = Hint("{}, to convert the part of the model before it", Option("keep_outputs"))
    for node in model.graph.walk():
        if gap := target.gap(node):
            why = f"{target.name} does not support {node.op.label} {gap.text}".rstrip()
            yield Problem(why, node.place, hint)
        elif not target.dynamic_shapes and node.resizes:
            why = f"{target.name} lets no tensor change shape, as {node.output.type} does"
            yield Problem(why, node.place, Option("lstm", "unrolled"))
