"""The ways in which a recurrent layer can depart from the plain one."""

from enum import Enum

from lstmconv.ir import Node, Value
from lstmconv.ops.activation import IDENTITY, RELU, RELU1, RELU6, SIGMOID, TANH
from lstmconv.ops.recurrent.base import Operands, Recurrent, operands_of, present
from lstmconv.ops.recurrent.lstm import FORGET, INPUT, Lstm
from lstmconv.ops.recurrent.simple import Gru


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
