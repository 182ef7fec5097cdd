"""What NNAPI supports, and Android's kernels compute rightly."""

from dataclasses import replace

from lstmconv import ops
from lstmconv.formats.nnapi import lowering, positions
from lstmconv.formats.nnapi.kernels import KERNELS, LOSES_INFINITY, LOSES_NAN
from lstmconv.formats.options import ExportOptions
from lstmconv.formats.profile import Profile
from lstmconv.ir import F64, I8, I16, I32, I64, DType, Node, Replacement, Uses, Value, rule
from lstmconv.ops import Lstm, Operands, Recurrent, Rnn, operands_of
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.ops.recurrent.base import present
from lstmconv.ops.recurrent.features import Feature, features
from lstmconv.passes.legalize.decompositions.indexing import rank_by_counting
from lstmconv.passes.quantize.fusion import quantizer_of
from lstmconv.passes.target import Integers

_SHARED = frozenset({Feature.BATCH_MAJOR, Feature.RELU, Feature.RELU6, Feature.SIGMOID})
_LSTM = _SHARED | {
    Feature.CIFG,
    Feature.PEEPHOLE,
    Feature.PROJECTION,
    Feature.LAYER_NORM,
    Feature.CELL_CLIP,
    Feature.PROJECTION_CLIP,
}
_INTEGER_LSTM = frozenset(
    {Feature.BATCH_MAJOR, Feature.CIFG, Feature.PROJECTION, Feature.LAYER_NORM, Feature.CELL_CLIP}
)


def _unsupported_reason(op: Lstm, o: Operands[Value], dtype: DType) -> str:
    if dtype == I16:
        return "NNAPI has no LSTM with 16-bit activations"
    if dtype != I8:
        return ""
    if not o.has("norm") and not all(map(ops.is_zero, present(o.bias))):
        return "Android's QUANTIZED_LSTM drops the biases unless there is layer norm"
    if isinstance(op, IntegerLstm) and not o.projection and (op.product or op.hidden).zero_point:
        return "Android's QUANTIZED_LSTM gives the output's zero point the wrong sign"
    return ""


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


@rule(ops.TopK)
def _keep_order_of_ties(node: Node[ops.TopK], uses: Uses) -> Replacement:
    """TOPK_V2 leaves it open, which shows only in the indices."""
    if not uses[node.outputs[1]]:
        return None
    if node.input.type.quantization:
        values, indices = node.op.apply(ops.dequantize(node.input))
        return quantizer_of(node.input)(values), indices
    return rank_by_counting(node, _PROFILE)


_PROFILE = Profile(
    name="NNAPI",
    runtime=None,
    cells={Lstm: _LSTM, Rnn: _SHARED | {Feature.IDENTITY}, IntegerLstm: _INTEGER_LSTM},
    kernels=KERNELS,
    loses_nan=LOSES_NAN,
    loses_infinity=LOSES_INFINITY,
    substitutes={F64: None, I64: I32},
    preparations=(lowering.without_int16, lowering.with_float32_rnns, lowering.with_scaled_softmax),
    lowerings=(
        lowering.last_step_for_final_state,
        lowering.wrap_bytes_round,
        _keep_order_of_ties,
        *positions.RULES,
    ),
    integer_lowerings=(lowering.one_step_each,),
    integers=Integers(
        unsupported_reason=_unsupported_reason,
        int16=False,
        per_channel=False,
        symmetric_output=True,
    ),
    pairs=_pairs,
    loops=False,
    whiles=True,
    dynamic_shapes=False,
)


def profile(options: ExportOptions) -> Profile:
    return _PROFILE
