"""Draw a layer and its inputs from a seed."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any, get_args

import numpy as np

from lstmconv import limits
from lstmconv.errors import UsageError
from lstmconv.hints import Option
from lstmconv.ir import F32, I8, U8, Array, DType, Model
from lstmconv.maker.choices import ActivationName, FeatureName, Gate, Kind
from lstmconv.maker.integers import in_integers
from lstmconv.maker.layer import Cell, Layer, layer_model, parameters

# These clips are low enough to take effect with these weights, and exact in float16.
_CLIPS = {"cell_clip": 0.25, "projection_clip": 0.125, "gate_clip": 0.5}
_NEEDS_PROJECTION = frozenset({"projection", "projection-bias", "projection-clip"})
_STATES = frozenset({"h-input", "c-input", "state-outputs", "no-bias"})
INTEGERS: dict[FeatureName, tuple[DType, frozenset[str]]] = {
    "int8": (I8, _STATES | {"cifg", "projection", "projection-bias", "layer-norm", "cell-clip"}),
    "uint8": (U8, _STATES),
}
"""NNAPI's integer operations, each with the features that Android computes correctly."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    kind: Kind
    features: frozenset[FeatureName]
    activation: ActivationName
    batch: int
    steps: int
    inputs: int
    units: int
    outputs: int
    seed: int

    def __post_init__(self) -> None:
        for what, given, known in [
            ("kind", {self.kind}, Kind),
            ("feature", self.features, FeatureName),
        ]:
            for name in sorted(set(given) - set(get_args(known))):
                raise UsageError(f"there is no {what} {name!r}", hint=", ".join(get_args(known)))
        if min(self.batch, self.steps, self.inputs, self.units, self.outputs) < 1 or self.seed < 0:
            raise UsageError("sizes must be positive, and the seed cannot be negative")
        if "cross-linking" in self.features and self.kind != "bidirectional":
            raise UsageError(
                "cross-linking needs two directions", hint=Option("kind", "bidirectional")
            )
        widest = max(self.inputs, self.units, self.outputs)
        limits.check(self.units * widest * F32.itemsize, limits.TENSOR_BYTES, "a matrix's size")
        if self.integer:
            self._check_integer(self.integer)

    def _check_integer(self, name: FeatureName) -> None:
        taken = INTEGERS[name][1]
        if self.kind != "step":
            raise UsageError(f"the {name} LSTM runs a single step", hint=Option("kind", "step"))
        if self.activation != "tanh":
            raise UsageError(f"the {name} LSTM has only tanh", hint=Option("activation", "tanh"))
        for other in sorted(self.features - taken - {name}):
            why = f"the {name} LSTM cannot have {other}"
            raise UsageError(why, hint=f"any of {', '.join(sorted(taken))}")
        if name == "int8" and self.features.isdisjoint({"layer-norm", "no-bias"}):
            why = "Android's int8 LSTM drops the biases unless there is layer norm"
            raise UsageError(why, hint="add the feature layer-norm or no-bias")

    @property
    def integer(self) -> FeatureName | None:
        return next((name for name in INTEGERS if name in self.features), None)

    @property
    def listed(self) -> list[FeatureName]:
        return [name for name in get_args(FeatureName) if name in self.features]

    def plus(self, *features: FeatureName) -> "Recipe":
        return replace(self, features=self.features.union(features))

    def build(self) -> tuple[Model, dict[str, Array]]:
        """Return the model, and an array for each of its inputs."""
        rng = np.random.default_rng(self.seed)
        switches = {name.replace("-", "_") for name in self.features}
        options: dict[str, Any] = {
            each.name: _CLIPS.get(each.name, True)
            for each in fields(Layer)
            if each.name in switches
        }
        layer = Layer(
            forward=self._cell(rng),
            backward=self._cell(rng) if self.kind == "bidirectional" else None,
            steps=None if self.kind == "step" else self.steps,
            batch=self.batch,
            activation=self.activation,
            **options,
        )
        model, given = layer_model(layer), parameters(layer)
        given["lengths"] = np.linspace(self.steps, (self.steps + 1) // 2, self.batch)
        feeds = {}
        for port, value in zip(model.inputs, model.input_values):
            drawn = given.get(port.name, rng.uniform(-1, 1, value.type.static_shape))
            feeds[port.name] = np.asarray(drawn).astype(value.dtype)
        if self.integer:
            return in_integers(model, feeds, INTEGERS[self.integer][0])
        return model, feeds

    def _cell(self, rng: np.random.Generator) -> Cell:
        has, units = self.features.__contains__, self.units
        projects = bool(self.features & _NEEDS_PROJECTION)
        outputs = self.outputs if projects else units

        def drawn(*shape: int) -> Array:
            """Draw weights that keep each gate's argument near 1, so that it does not saturate."""
            bound = math.sqrt(3 / shape[1] if shape[1:] else 0.5)
            return (2 * rng.random(shape, np.float32) - 1) * bound

        def by_gate(wanted: bool, *shape: int) -> dict[Gate, Array]:
            gates = get_args(Gate)[has("cifg") :] if wanted else ()
            return {gate: drawn(*shape) for gate in gates}

        return Cell(
            weights=by_gate(True, units, self.inputs),
            recurrent=by_gate(True, units, outputs),
            bias=by_gate(not has("no-bias"), units),
            peephole={g: p for g, p in by_gate(has("peephole"), units).items() if g != "cell"},
            norm={g: 1 + n for g, n in by_gate(has("layer-norm"), units).items()},
            aux_weights=by_gate(has("cross-linking"), units, self.inputs),
            projection=drawn(outputs, units) if projects else None,
            projection_bias=drawn(outputs) / 4 if has("projection-bias") else None,
        )
