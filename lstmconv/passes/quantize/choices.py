"""Chooses the precision of each layer, and says why and at what price."""

from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from lstmconv.choices import Precision
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError, UsageError
from lstmconv.hints import Hint, Option, Together
from lstmconv.ir import Model
from lstmconv.passes.naming import INPUTS, OUTPUTS, layers_of, parameters
from lstmconv.passes.plan import INTEGERS, LayerPlan, Plan
from lstmconv.passes.quantize.floats import before_poles, front_end, on_raw_units
from lstmconv.passes.target import Target

_BYTES: dict[str, tuple[int, int]] = {
    "int8": (1, 1),
    "int16x8": (1, 2),
    "dynamic": (1, 4),
    "float16": (2, 4),
    "float32": (4, 4),
}
"""These are the sizes of one weight and of one result."""


class Choice(NamedTuple):
    precision: Precision
    why: str
    is_fixed: bool = False
    """The user chose it for this layer, so no search may raise it."""


def choose(
    model: Model,
    target: Target,
    asked: Precision,
    patterns: Mapping[str, Precision],
    float_io: bool,
) -> dict[str, Choice]:
    """`patterns` match the names of layers, and a later one overrides an earlier one."""
    names = [*layers_of(model.graph), *[INPUTS, OUTPUTS] * (asked in INTEGERS)]
    choices = dict.fromkeys(names, Choice(asked, f"{Option('quantize', asked)} asks"))
    if asked in INTEGERS and target.integers.floats:
        why = "a result that rounds to 0 would be a divisor or a logarithm's argument"
        unrounded = Choice("dynamic" if target.integers.hybrid else "float32", why)
        choices |= {node.origin.layer: unrounded for node in before_poles(model.graph)}
    if float_io or asked == "dynamic":
        why = "it leads from the inputs to a logarithm or a root"
        choices |= {node.origin.layer: Choice("float32", why) for node in front_end(model.graph)}
    if asked == "dynamic":
        why = "its features differ too much in size to share a scale"
        choices |= {node.origin.layer: Choice("float32", why) for node in on_raw_units(model.graph)}
    for pattern, precision in patterns.items():
        option = Option("precision", {pattern: precision})
        if not (matches := [name for name in names if fnmatchcase(name, pattern)]):
            why = f"the model has no layer named {pattern!r}"
            raise UsageError(why, at=str(option), hint=f"one of {', '.join(names)}")
        if precision in INTEGERS and asked not in INTEGERS:
            why = f"{precision} needs calibration, which {Option('quantize', asked)} does not use"
            rest = Option("precision", {"*": "float32", pattern: precision})
            both = Together(Option("quantize", precision), rest)
            raise UsageError(
                why, at=str(option), hint=Hint("{}, with {}", both, Option("calibration"))
            )
        if float_io and pattern in (INPUTS, OUTPUTS) and precision != "float32":
            why = f"{Option('float_io', True)} keeps the {pattern} in float32"
            raise UsageError(why, at=str(option), hint="leave one of the two out")
        choices |= dict.fromkeys(matches, Choice(precision, f"{option} asks", True))
    if float_io:
        choices |= dict.fromkeys((INPUTS, OUTPUTS), Choice("float32", "", True))
    used = {choice.precision for choice in choices.values()}
    if "float16" in used and not target.float16_weights:
        options = Option("quantize", "dynamic"), Option("quantize", "int8"), Option("calibration")
        either = Hint("{}, or for less RAM and time {} with {}", *options)
        raise UnsupportedError(f"{target.name} reads no float16", hint=either)
    if "int16x8" in used and not target.integers.int16:
        hint = Option("quantize", "int8") if asked == "int16x8" else "float32 for that layer"
        raise UnsupportedError(f"{target.name} has no 16-bit operators", hint=hint)
    return choices


def extra_bytes(model: Model, layer: str, asked: Precision, precision: Precision) -> int:
    """Return the room that a layer's weights and results take beyond that in `asked`.

    A dynamic axis counts as 1.
    """
    if node := layers_of(model.graph).get(layer):
        weights = [value for value in parameters(node).values() if value.rank > 1]
        results = node.outputs[:1]
    else:
        weights, results = [], model.input_values if layer == INPUTS else model.output_values
    counts = (
        sum(v.type.min_bytes // v.dtype.itemsize for v in each) for each in (weights, results)
    )
    return sum(n * (new - old) for n, new, old in zip(counts, _BYTES[precision], _BYTES[asked]))


def with_choices(
    plan: Plan,
    model: Model,
    asked: Precision,
    choices: Mapping[str, Choice],
    diagnostics: Diagnostics,
) -> Plan:
    """Add the layers that are not recurrent to a plan, and explain each unusual precision."""
    recurrent, others = {each.layer: each for each in plan.layers}, []
    unusual: dict[Precision, list[LayerPlan]] = {}
    for name, (precision, why, _) in choices.items():
        is_port, is_usual = name in (INPUTS, OUTPUTS), precision == asked
        if is_port and (is_usual or not why):
            continue
        price = 0 if is_usual else extra_bytes(model, name, asked, precision)
        if own := recurrent.get(name):
            why = own.why if is_usual else f"{own.why}; it is in {precision}, as {why}"
            entry = recurrent[name] = replace(own, why=why, extra_bytes=price)
        else:
            form: Any = "ports" if is_port else "operator"
            entry = LayerPlan(
                layer=name, form=form, precision=precision, why=why, extra_bytes=price
            )
            others.append(entry)
        if not is_usual:
            unusual.setdefault(precision, []).append(entry)
    for precision, entries in unusual.items():
        names, price = [e.layer for e in entries], sum(e.extra_bytes for e in entries)
        cost = f"{abs(price):,} {'more' if price >= 0 else 'fewer'} bytes"
        text = f"these are in {precision} and not {asked}, which takes {cost}: {', '.join(names)}"
        diagnostics.note("mixed-precision", text)
    return replace(plan, layers=(*recurrent.values(),), others=tuple(others))
