"""What becomes of each layer. `planner` decides it, and the passes carry it out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lstmconv.choices import Precision
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.ir import I8, I16, Node

LayerForm = Literal["fused", "loop", "unrolled", "refused", "operator", "ports"]
Precisions = Mapping[str, Precision]
"""The keys are the names of layers, and `INPUTS` and `OUTPUTS`. Any other layer is in float32."""
INTEGERS = {"int8": I8, "int16x8": I16}
"""These are the types of the activations."""
INTEGER_PRECISIONS = ("int8", "uint8", "int16x8")


@dataclass(frozen=True, kw_only=True)
class LayerPlan:
    """The form and the precision in which one layer is written."""

    layer: str
    form: LayerForm
    precision: str
    """This is one of the precisions of `quantize`, or `weight-only`, `uint8` or `float64`."""
    why: str
    hint: str = ""
    """This says what to try for a better form, if anything helps."""
    extra_bytes: int = 0
    """Its weights and results take this much more room than in the precision asked for."""


@dataclass(frozen=True)
class Plan:
    layers: tuple[LayerPlan, ...] = ()
    """These are the recurrent layers."""
    others: tuple[LayerPlan, ...] = ()
    """These are the other layers of a model that is quantized."""
    precisions: Precisions = field(default_factory=dict)
    unrolls_loops: bool = False
    """Every loop with a fixed number of trips is unrolled, whether or not it is a layer."""
    keeps_single_trips: bool = False
    """A loop of one trip stays a loop."""

    def __getitem__(self, node: Node[Any]) -> LayerPlan:
        return next(each for each in self.layers if each.layer == node.origin.layer)

    def in_integers(self, node: Node[Any]) -> bool:
        return self[node].precision in INTEGER_PRECISIONS

    def raise_if_refused(self) -> None:
        if refused := [each for each in self.layers if each.form == "refused"]:
            raise UnsupportedError.of(Problem(each.why, each.layer, each.hint) for each in refused)
