"""The canonical form of a model: simplified, with its layers recovered and its interface known."""

from dataclasses import replace
from typing import NamedTuple

from lstmconv import progress
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import Model
from lstmconv.passes.axes.roles import with_axis_roles
from lstmconv.passes.recover import recover
from lstmconv.passes.saturation import with_explicit_saturation
from lstmconv.passes.simplify import simplify
from lstmconv.passes.state.modes import with_states_named
from lstmconv.passes.state.pairs import with_found_pairs


class Canonical(NamedTuple):
    recovered: Model
    simplified: Model
    """This still has its loops. A masked one can be resized and streamed only in that form."""


def canonicalize(model: Model, diagnostics: Diagnostics) -> Canonical:
    with progress.step("Simplifying"):
        simplified = simplify(with_explicit_saturation(model))
    with progress.step("Recovering layers"):
        model = recover(simplified, diagnostics)
    model = with_axis_roles(with_found_pairs(model))
    return Canonical(
        with_states_named(model) if model.states else model,
        replace(simplified, interface=model.interface),
    )
