"""The recurrent layers that Android's kernels compute rightly."""

from dataclasses import replace

from lstmconv.formats.nnapi.fitting import quantized
from lstmconv.ir import Node
from lstmconv.ops import Lstm, Recurrent, Rnn, operands_of
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.ops.recurrent.features import Feature, features
from lstmconv.passes.target import Target

_SHARED = frozenset({Feature.BATCH_MAJOR, Feature.RELU, Feature.RELU6, Feature.SIGMOID})
_LSTM = _SHARED | {
    Feature.CIFG,
    Feature.PEEPHOLE,
    Feature.PROJECTION,
    Feature.LAYER_NORM,
    Feature.CELL_CLIP,
    Feature.PROJECTION_CLIP,
}


def _pairs(forward: Node[Recurrent], backward: Node[Recurrent]) -> bool:
    """The kernel has one set of options, and takes the backward cell's optional inputs for both."""
    first, second = operands_of(forward), operands_of(backward)
    plain = [
        replace(node.op, reverse=False, partner=None, single_step=False)
        for node in (forward, backward)
    ]
    if type(forward.op) not in (Lstm, Rnn) or plain[0] != plain[1]:
        return False
    same_features = features(forward) | {Feature.REVERSE} == features(backward)
    if not same_features or first.has("projection_bias") != second.has("projection_bias"):
        return False
    if not first.aux:
        return True
    alike = first.x is second.x and first.aux.shape == first.x.shape
    return alike and Feature.CIFG not in features(forward)


TARGET = Target(
    name="NNAPI",
    cells={Lstm: _LSTM, Rnn: _SHARED | {Feature.IDENTITY}, IntegerLstm: quantized.FEATURES},
    integers=quantized.INTEGERS,
    pairs=_pairs,
    loops=False,
    whiles=True,
    dynamic_shapes=False,
)
