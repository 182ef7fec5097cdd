"""What a target can say natively, as data. Fitting, `inspect` and the docs all read this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Literal

from lstmconv.ir import DType, Node, Value
from lstmconv.ops import IDENTITY, RELU, RELU1, RELU6, SIGMOID, TANH
from lstmconv.ops.recurrent import (
    FORGET,
    INPUT,
    Gru,
    Lstm,
    Operands,
    Recurrent,
    operands_of,
    present,
)

Form = Literal["auto", "fused", "loop", "unrolled", "fastest"]


class Feature(Enum):
    """A way in which a layer departs from the plain one: forward, time major, tanh, biased."""

    CIFG = "CIFG"
    COUPLED_FORGET = "coupled forget gate"
    PEEPHOLE = "peephole"
    PROJECTION = "projection"
    LAYER_NORM = "layer norm"
    AUX = "auxiliary input"
    DIAGONAL = "diagonal recurrence"
    NO_BIAS = "no bias"
    LENGTHS = "sequence lengths"
    CELL_CLIP = "cell clip"
    PROJECTION_CLIP = "projection clip"
    GATE_CLIP = "gate clip"
    REVERSE = "reverse direction"
    BATCH_MAJOR = "batch major"
    RELU = "ReLU activation"
    RELU6 = "ReLU6 activation"
    RELU1 = "ReLU1 activation"
    SIGMOID = "sigmoid activation"
    IDENTITY = "no activation"
    OTHER_ACTIVATIONS = "other activations"


Pair = Callable[[Node[Recurrent], Node[Recurrent]], bool]


@dataclass(frozen=True, kw_only=True)
class Integers:
    """How a target computes in integers."""

    objection: Callable[[Lstm, Operands[Value], DType], str] = lambda op, o, dtype: ""
    """Why its integer LSTM operator cannot run a layer, although it has the layer's features."""
    int16: bool = True
    hybrid: bool = False
    """Dense layers and convolutions can round a float input as it arrives."""
    per_channel: bool = True
    """Each row of a dense layer's weights may have its own scale."""
    unrolls: bool = False
    """A cell with no integer operator is better unrolled than left in floats."""


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    cells: Mapping[type[Recurrent], frozenset[Feature]]
    """The ops that have an operator here, and the features that each operator takes."""
    pairs: Pair = lambda forward, backward: False
    """Whether one operator can run these two directions, with their auxiliary input."""
    merges: Pair = lambda forward, backward: True
    """Whether that operator can also join the two output sequences."""
    loops: bool = True
    whiles: bool = False
    """Even without `loops`, a loop that ends on a condition is kept."""
    branches: bool = True
    dynamic_shapes: bool = True
    hidden_state: bool = False
    float16_weights: bool = True
    integers: Integers = field(default_factory=Integers)
    absorbs_projection: bool = False
    """Multiply a projection into the other weights, which is exact but cannot be undone."""


_ACTIVATIONS = {
    RELU: Feature.RELU,
    RELU6: Feature.RELU6,
    RELU1: Feature.RELU1,
    SIGMOID: Feature.SIGMOID,
    IDENTITY: Feature.IDENTITY,
}


def features(node: Node[Recurrent]) -> set[Feature]:
    return features_of(node.op, operands_of(node))


def features_of(op: Recurrent, o: Operands[Value]) -> set[Feature]:
    lstm = op if isinstance(op, Lstm) else None
    found = {
        Feature.CIFG: lstm and o.weights[INPUT] is None,
        Feature.COUPLED_FORGET: lstm and o.weights[FORGET] is None,
        Feature.PEEPHOLE: o.has("peephole"),
        Feature.PROJECTION: o.has("projection"),
        Feature.LAYER_NORM: o.has("norm"),
        Feature.AUX: o.has("aux"),
        Feature.DIAGONAL: present(o.recurrent)[0].rank == 1,
        Feature.NO_BIAS: not o.has("bias"),
        Feature.LENGTHS: o.has("lengths"),
        Feature.CELL_CLIP: lstm and lstm.cell_clip,
        Feature.PROJECTION_CLIP: lstm and lstm.projection_clip and o.has("projection"),
        Feature.GATE_CLIP: op.gate_clip,
        Feature.REVERSE: op.reverse,
        Feature.BATCH_MAJOR: not op.time_major,
    }
    return {feature for feature, holds in found.items() if holds} | _activation_features(op)


def _activation_features(op: Recurrent) -> set[Feature]:
    gated = isinstance(op, Lstm | Gru)
    inner = set(op.activations[gated:])
    found = {_ACTIVATIONS.get(each, Feature.OTHER_ACTIVATIONS) for each in inner - {TANH}}
    if len(inner) > 1 or (gated and op.activations[0] != SIGMOID):
        found.add(Feature.OTHER_ACTIVATIONS)
    if gated and op.activations[0] in (RELU6, RELU1):
        found.add(_ACTIVATIONS[op.activations[0]])
    return found
