"""Reduces a model to the nodes that a target supports, or refuses it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import wraps
from typing import Any

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import InvalidModelError, Problem, UnsupportedError
from lstmconv.hints import Hint, Option
from lstmconv.ir import I64, AsSize, Model, Node, Op, Replacement, Sizes, Uses, Value, rule
from lstmconv.ir.graph import ancestors, next_serial
from lstmconv.ir.rewrite import Rule
from lstmconv.ops import Opaque
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.kernels import Unsupported
from lstmconv.passes.legalize import decompositions, element_types, idioms, structure  # noqa: F401 (importing the decompositions registers them)
from lstmconv.passes.legalize.decompositions.registry import DECOMPOSITIONS
from lstmconv.passes.legalize.narrowing import fit_to_int32, without_int64_kernel
from lstmconv.passes.legalize.non_finite import keep_non_finite, undefined_tests
from lstmconv.passes.legalize.ranks import with_axes_merged
from lstmconv.passes.plan import Plan
from lstmconv.passes.quantize import fuse_qdq
from lstmconv.passes.quantize.expansion import expand_unsupported
from lstmconv.passes.recurrent import lower, placement
from lstmconv.passes.retype import retype, uses_dtype
from lstmconv.passes.simplify import simplify
from lstmconv.passes.target import Target

Check = Callable[[Node[Any]], bool]


def legalize(model: Model, target: Target, plan: Plan, diagnostics: Diagnostics) -> Model:
    """A refusal lists the operators that could not be read, with every other cause that shows."""
    opaque = model.graph.find(Opaque)
    unread = [p for node in opaque if not target.supports(node) for p in node.op.problems]
    problems = [*unread, *structure.obstacles(model, target), *undefined_tests(model)]
    try:
        plan.raise_if_refused()
        if len(problems) == len(unread):
            model = _legalized(model, target.for_plan(plan), plan, diagnostics)
    except UnsupportedError as error:
        problems += error.problems
    except InvalidModelError:
        if not opaque:  # or else it may come of a type that the file declares wrongly
            raise
        problems += (problem for node in opaque for problem in node.op.problems)
    if problems:
        raise UnsupportedError.of(problems)
    for node in opaque:
        diagnostics.note(
            "operator-kept", f"{node.op.kind} is unknown to lstmconv, and is kept as it is"
        )
    return model


def _legalized(model: Model, target: Target, plan: Plan, diagnostics: Diagnostics) -> Model:
    model = _with_substitutes(model, target, diagnostics)
    model = expand_unsupported(model, target, plan)
    for prepare in target.preparations:
        model = prepare(model, diagnostics)
    model = placement.place_layers(model, target, plan)
    model = simplify(lower.unroll_counted(model) if plan.unrolls_loops else model, placement.RULES)
    if problems := list(structure.changing_sizes(model, target)):
        raise UnsupportedError.of(problems)

    # Integer ops are floats between Dequantize and Quantize by now, so float rules serve them too.
    def can_wait(node: Node[Any]) -> bool:
        return _is_quantized(node) or target.supports(node)

    tidying = [_vetoed(each, can_wait) for each in placement.RULES]
    lowerings = [_vetoed(each, lambda node: not target.lacks(node)) for each in target.lowerings]
    model = simplify(model, [*tidying, _decomposer(can_wait, target), *lowerings])
    if any(map(_is_quantized, model.graph.walk())):
        if Quantized in target.kernels:
            model = model.with_graph(fuse_qdq(model.graph, target.supports))
        model = simplify(model, target.integer_lowerings)
        model = simplify(model, [_decomposer(target.supports, target)])
    if (mended := keep_non_finite(model, target)) is not model:
        model = simplify(mended, [_decomposer(target.supports, target)])
    if problems := list(_problems(model, target)):
        raise UnsupportedError.of(problems)
    if any(idiom in target.kernels for idiom in idioms.OPS):
        model = idioms.find_splits(model, target)
        model = simplify(model, [_vetoed(each, target.supports) for each in idioms.RULES])
    return model


def _with_substitutes(model: Model, target: Target, diagnostics: Diagnostics) -> Model:
    for old, new in target.substitutes.items():
        why = f"{target.name} has no {old} arithmetic"
        if not uses_dtype(model, old):
            continue
        if new is None:
            raise UnsupportedError(why, hint=Option("quantize", "float32"))
        model = fit_to_int32(model, target, diagnostics) if old == I64 else model
        model = retype(model, old, new, diagnostics, why)
    return model


def _is_quantized(node: Node[Any]) -> bool:
    return node.op.rounds or any(v.type.quantization for v in (*node.operands, *node.outputs))


def _vetoed(inner: Rule, is_legal: Check) -> Rule:
    """Limit a rule to where it makes no illegal node, so that it undoes no decomposition."""

    @wraps(inner.function)
    def function(node: Node[Any], uses: Uses) -> Replacement:
        mark = next_serial()
        result = inner.function(node, uses)
        outputs = (result,) if isinstance(result, Value) else result or ()
        made = ancestors(outputs, lambda value: value.serial < mark)
        return result if all(map(is_legal, made)) else None

    return replace(inner, function=function)


def _decomposer(is_legal: Check, target: Target) -> Rule:
    @rule(Op)
    def decompose(node: Node[Any], uses: Uses) -> Replacement:
        unsupported = None if is_legal(node) else target.unsupported(node)
        return (
            next(filter(None, _remedies(node, unsupported, target)), None) if unsupported else None
        )

    return decompose


def _remedies(node: Node[Any], unsupported: Unsupported, target: Target) -> Iterator[Replacement]:
    """Yield the replacements for an unsupported node, from the best to the last resort."""
    if unsupported.condition:
        yield unsupported.condition.remedy(node)
    elif unsupported.kind == "rank":
        yield with_axes_merged(node)
    elif unsupported.kind == "operands" and (most := unsupported.kernel.operands):
        groups = (node.operands[k : k + most] for k in range(0, len(node.operands), most))
        yield node.op(*(node.op(*group) for group in groups))
    else:
        yield element_types.widened(node) if unsupported.kind == "type" else None
        yield from (decompose(node, target) for decompose in DECOMPOSITIONS.matches(node.op))
        if unsupported.kind == "type":
            yield element_types.as_last_resort(node) or without_int64_kernel(node, target)


def _problems(model: Model, target: Target) -> Iterable[Problem]:
    for node in model.graph.walk():
        if isinstance(node.op, Sizes | AsSize) and not target.supports(node):
            yield Problem(f"{target.name} cannot compute a position at run time", node.place)
        elif (unsupported := target.unsupported(node)) and not isinstance(node.op, Opaque):
            why = f"{target.name} does not support {node.op.label} {unsupported.text}".rstrip()
            is_lacked = unsupported.kind == "lacked"
            yield (
                lacking(unsupported.text, node.op.label, target, node.place)
                if is_lacked
                else Problem(why, node.place)
            )


def lacking(name: str, user: str, target: Target, at: str = "the written file") -> Problem:
    why = f"lstmconv has no way to write {user} for {target.name} that does not need {name}"
    hint = Hint("add {} to the runtime, and leave out {}", name, Option("without_ops", [name]))
    return Problem(why, at, hint)
