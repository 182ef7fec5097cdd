"""Define how far two correct models may differ. docs/verification.md states these rules."""

import math
from dataclasses import dataclass

import numpy as np

from lstmconv.ir import F16, Array, Graph
from lstmconv.verification.compare.pairing import Pairing
from lstmconv.verification.models import VerifyOptions

QUANTIZED_SNR_DB = 20
RANDOM_INPUTS_SNR_DB = 15
"""Trained models lose more on noise than on the data that they were made for."""
FLOAT16_SNR_DB = 30
SAME_PRECISION_SNR_DB = 40
"""This applies if the source was already quantized, and lost no further precision."""
NOISE_MARGIN_DB = 9
FLOOR_SNR_DB = 10
"""lstmconv never chooses a lower bound than this by itself."""
COLUMN_SNR_DB = 3
"""Each output column must reach this, or a large column would hide the loss of a small one."""
ROUNDING_STEPS = 2
IGNORED_CALL_SHARE = 0.2
"""In a coarse integer model, one different rounding can change a whole call's result."""
_MAX_ROUNDED_STEPS = 1024


@dataclass(frozen=True)
class Tolerance:
    """How far one element may be off, before drift is added."""

    atol: float
    rtol: float
    rounding: float = 0
    """This is the relative error of one operation."""
    perturbation: float = 0
    """The relative noise that measures drift. With none, no drift is allowed."""
    max_drift_share: float = 0
    """An element is not compared if its drift exceeds this share of the output's peak."""
    underflow: float = 0

    def allowed(self, expected: Array, steps: int, variation: Array | float = math.inf) -> Array:
        """Return the allowed error, which shrinks with `variation` down to the rounding error."""
        magnitude = np.abs(np.nan_to_num(expected, posinf=0, neginf=0))
        span = 2 * variation if self.rounding else math.inf
        relative = self.rtol + min(steps, _MAX_ROUNDED_STEPS) * self.rounding
        signal = self.atol * np.minimum(span, 1) + relative * np.minimum(span, magnitude)
        return np.asarray(signal + 2 * self.rounding * magnitude + self.underflow)

    def __str__(self) -> str:
        scaled = ", scaled to the output's variation" if self.rounding else ""
        drift = ", plus rounding drift" if self.perturbation else ""
        return f"atol {self.atol:g}, rtol {self.rtol:g}{scaled}{drift}"


FLOAT32 = Tolerance(
    atol=1e-5,
    rtol=1e-4,
    rounding=2**-23,
    perturbation=2**-17,
    max_drift_share=0.02,
    underflow=2**-120,
)
FLOAT16 = Tolerance(
    atol=4e-3,
    rtol=4e-3,
    rounding=2**-11,
    perturbation=2**-8,
    max_drift_share=0.25,
    underflow=2**-23,
)


def default_tolerance(pairing: Pairing) -> Tolerance:
    models = pairing.reference, pairing.other
    computed = (v for model in models for node in model.graph.walk() for v in node.outputs)
    ports = (value for model in models for value in model.input_values)
    return FLOAT16 if any(value.dtype == F16 for value in (*computed, *ports)) else FLOAT32


def required_snr_db(pairing: Pairing, options: VerifyOptions) -> float:
    losses = precision_losses(pairing)
    if losses - {"float16"}:
        return RANDOM_INPUTS_SNR_DB if options.inputs is None else QUANTIZED_SNR_DB
    return FLOAT16_SNR_DB if losses else SAME_PRECISION_SNR_DB


def precision_losses(pairing: Pairing) -> set[str]:
    """Return the kinds of reduced precision that only the other model uses."""
    return _reduced_precisions(pairing.other.graph) - _reduced_precisions(pairing.reference.graph)


def _reduced_precisions(graph: Graph) -> set[str]:
    values = {value for node in graph.walk() for value in (*node.operands, *node.outputs)}
    forms = {"rounding"} if graph.rounds else set()
    for value in values:
        if value.dtype == F16:
            forms.add("float16")
        elif value.type.quantization and value.dtype.itemsize == 1:
            forms.add("8-bit weights" if value.data is not None else "8-bit values")
    return forms
