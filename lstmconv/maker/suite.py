"""Enumerate the combinations of optional inputs that a format's own operators take."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import get_args

import numpy as np

from lstmconv.errors import UsageError
from lstmconv.maker.choices import ActivationName, FeatureName, Kind
from lstmconv.maker.recipe import Recipe
from lstmconv.maker.sensitivity import needs_every_operand
from lstmconv.ops import Lstm
from lstmconv.ops.recurrent.features import Feature, features
from lstmconv.passes.target import Target

Choice = tuple[FeatureName, ...]

# A recipe takes at most one choice from each line.
_INPUTS: list[list[Choice]] = [
    [("cifg",)],
    [("peephole",)],
    [("projection",), ("projection", "projection-bias")],
    [("layer-norm",)],
    [("no-bias",)],
    [("lengths",)],
]
_LINKING: list[Choice] = [("cross-linking",), ("parallel-linking",)]
_FORMAT_INPUTS: dict[str, list[list[Choice]]] = {
    "onnx": [[("h-input",)], [("c-input",)]],
    "tflite": [_LINKING],
    "nnapi": [_LINKING],
}
_OPTIONS: list[Choice] = [
    ("state-outputs",),
    ("weight-inputs",),
    ("cell-clip",),
    ("projection-clip",),
    ("gate-clip",),
    ("batch-major",),
    ("reverse",),
    ("merged",),
]
_CHANCE = 0.4
_DRAWS, _SEEDS = 4, 4
_COARSE: list[Choice] = [("float16",), ("relaxed",)]
"""The wide tolerance of these may hide an operand, so the last draws leave them out."""
_STATE_INPUTS: Choice = ("h-input", "c-input")
_FORMAT_OPTIONS: dict[str, list[Choice]] = {
    "onnx": [("float16",)],
    "tflite": [_STATE_INPUTS],
    "nnapi": [_STATE_INPUTS, *_COARSE],
}

_INTEGER_INPUTS: dict[str, list[list[list[Choice]]]] = {
    "nnapi": [
        [
            [("int8", "no-bias"), ("int8", "layer-norm")],
            [(), ("cifg",)],
            [(), ("projection", "projection-bias")],  # the kernel crashes with no bias
        ],
        [[("uint8",)]],
    ]
}
"""For each integer operation, a recipe takes exactly one choice from each line."""


def suite(base: Recipe, format_: str, target: Target) -> Iterator[tuple[list[FeatureName], Recipe]]:
    """Yield each combination of optional inputs, with a recipe that adds random options."""
    choices = ([(), *line] for line in _INPUTS + _FORMAT_INPUTS[format_])
    combinations = itertools.product(get_args(Kind), itertools.product(*choices))
    rng = np.random.default_rng(base.seed)
    is_native = cache(partial(_is_native, target=target))
    for kind, chosen in combinations:
        names = frozenset(itertools.chain(*chosen))
        if "cross-linking" in names and kind != "bidirectional":
            continue
        recipe = replace(base, kind=kind, features=names)
        singles = (replace(recipe, features=frozenset([name])) for name in names)
        if all(map(is_native, singles)) and is_native(recipe):
            options = _OPTIONS + _FORMAT_OPTIONS[format_]
            recipe = replace(recipe, seed=int(rng.integers(2**31)))
            precise = [each for each in options if each not in _COARSE]
            lines = [options] * _DRAWS + [precise] * _DRAWS
            draws = (_with_random_options(recipe, line, target, rng) for line in lines)
            yield recipe.listed, _most_telling(draws, rng) if format_ == "nnapi" else next(draws)
    for lines in _INTEGER_INPUTS.get(format_, []):
        for chosen in itertools.product(*lines):
            names = frozenset(itertools.chain(*chosen))
            recipe = replace(base, kind="step", features=names)
            clips = "int8" in names and rng.random() < _CHANCE
            extras: Choice = ("state-outputs", "cell-clip") if clips else ("state-outputs",)
            yield (
                recipe.listed,
                _most_telling([recipe.plus(*_STATE_INPUTS, *extras)] * 2 * _DRAWS, rng),
            )


def _most_telling(draws: Iterable[Recipe], rng: np.random.Generator) -> Recipe:
    """Try some seeds for each recipe, until a driver must use every operand to pass.

    At some sizes none can do that, as with one step from a zero state. The last is taken then.
    """
    for drawn in draws:
        for seed in rng.integers(2**31, size=_SEEDS):
            if needs_every_operand(recipe := replace(drawn, seed=int(seed))):
                return recipe
    return recipe


def _with_random_options(
    recipe: Recipe, options: list[Choice], target: Target, rng: np.random.Generator
) -> Recipe:
    for option in options:
        # A projection clip would add a projection, and `relaxed` means nothing in float16.
        clashes = option == ("projection-clip",) and "projection" not in recipe.features
        clashes |= option == ("relaxed",) and "float16" in recipe.features
        # From a zero state, one step would use neither its forget gate nor its recurrent weights.
        is_drawn = rng.random() < _CHANCE or (recipe.kind, option) == ("step", _STATE_INPUTS)
        if is_drawn and not clashes and _is_native(recipe.plus(*option), target):
            recipe = recipe.plus(*option)
    other = replace(recipe, activation=rng.choice([*get_args(ActivationName), "tanh"]).item())
    return other if _is_native(other, target) else recipe


def _is_native(recipe: Recipe, target: Target) -> bool:
    try:
        model, _ = replace(recipe, batch=2, steps=2, inputs=2, units=2, outputs=2).build()
    except UsageError:
        return False
    nodes = sorted(model.graph.find(Lstm), key=lambda node: node.op.reverse)
    if len(nodes) == 1:
        return features(nodes[0]) <= target.cells[Lstm]
    allowed = target.cells[Lstm] | {Feature.REVERSE, Feature.AUX}
    merges = "merged" not in recipe.features or target.merges(*nodes)
    return all(features(node) <= allowed for node in nodes) and target.pairs(*nodes) and merges
