"""Find the lowest feature level at which Android accepts a valid model."""

from collections.abc import Iterator

from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.codes import OPERATION_LEVELS
from lstmconv.formats.nnapi.document import Document
from lstmconv.formats.nnapi.signatures import SIGNATURES, U8
from lstmconv.formats.nnapi.validate.recurrent import is_parallel_linked

_RANKS_BEFORE_LEVEL_3 = {"SOFTMAX": (2, 4), "L2_NORMALIZATION": (4,)}


def feature_level(document: Document) -> int:
    return max(
        2 if document.relaxed else 1,
        *(operand.type.level for operand in document.operands()),
        *(OPERATION_LEVELS[operation.type] for operation in document.operations()),
        *(max(_levels(Call.of(each))) for each in document.operations() if each.type in SIGNATURES),
    )


def _levels(call: Call) -> Iterator[int]:
    yield call.overload.level
    if call.data_type:
        yield call.signature.types[call.data_type]
    if is_parallel_linked(call):
        yield 4
    ranks = _RANKS_BEFORE_LEVEL_3.get(call.type)
    if ranks and len(call["input"].dimensions) not in ranks:
        yield 3
    if call.data_type is U8 and _needs_free_scales(call):
        yield 3


def _needs_free_scales(call: Call) -> bool:
    """Before level 3, rescaling could only shrink, and joining and padding could not rescale."""
    output = call.operation.outputs[0]
    if call.type == "CONCATENATION":
        return any(part.quantization != output.quantization for part in call.all("parts"))
    if call.type == "MUL":
        return output.scale <= call["a"].scale * call["b"].scale
    if call.has("bias"):
        return output.scale <= call["bias"].scale
    return call.type == "PAD" and output.zero_point != 0
