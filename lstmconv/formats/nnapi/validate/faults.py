"""Forms that the API allows, and that Android's reference kernel refuses or gets wrong.

Such a form is read with a note, and is never written.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lstmconv.errors import Problem
from lstmconv.formats.nnapi.arithmetic import SCALE_LIMITS
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.codes import Lifetime
from lstmconv.formats.nnapi.document import Document, Operand, Operation
from lstmconv.formats.nnapi.signatures import F16, GATES
from lstmconv.formats.nnapi.validate.recurrent import is_cross_linked, sides

ACCUMULATORS = (
    *("BATCH_MATMUL", "LOG_SOFTMAX", "REDUCE_PROD", "REDUCE_SUM"),
    *("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"),
)
"""These kernels accumulate in the tensors' own type. The others widen float16 first."""
_SWITCHES = (
    "input_to_input_weights",
    "cell_to_forget_weights",
    "projection_weights",
    "projection_bias",
    "forget_layer_norm_weights",
)
_REFERENCES = {"IF": ("then", "otherwise"), "WHILE": ("test", "body")}
Faults = Iterator[tuple[str, str]]


def kernel_faults(document: Document) -> Iterator[Problem]:
    for operation in document.operations():
        if faults := _FAULTS.get(operation.type):
            call = Call.of(operation)
            yield from (call.problem(name, f"Android's kernel {why}") for name, why in faults(call))
        for name in _REFERENCES.get(operation.type, ()):
            graph = document.subgraph((call := Call.of(operation))[name])
            if all(set(graph.inputs).isdisjoint(each.inputs) for each in graph.operations):
                why = "Android cannot compile a graph that reads only constants for a named device"
                yield call.problem(name, why)
    for graph in document.subgraphs.values():
        for operation, result in reread_results(graph.operations):
            position = len(operation.inputs) + operation.outputs.index(result)
            why = "Android's runtime aborts on a result that is an output and is also read"
            yield Call.of(operation).problem(position, why)


def reread_results(operations: Sequence[Operation]) -> list[tuple[Operation, Operand]]:
    """Return the results of IF and WHILE that are graph outputs, and are also read."""
    read = {operand for each in operations for operand in each.inputs}
    return [
        (each, result)
        for each in operations
        if each.type in ("IF", "WHILE")
        for result in each.outputs
        if result.lifetime is Lifetime.SUBGRAPH_OUTPUT and result in read
    ]


def _float_faults(call: Call) -> Faults:
    if call.known("activation") == 0:
        yield "activation", "miscomputes an LSTM with no activation"
    if call.known("activation") == 2:
        yield "activation", "runs code 2 as ReLU1, though the API does not list it"
    for side in sides(call):
        if call.has(f"{side}cell_to_input_weights") and not call.has(f"{side}input_gate_bias"):
            yield f"{side}cell_to_input_weights", "ignores this peephole under CIFG"
        if call.has(f"{side}projection_bias") and not call.has(f"{side}projection_weights"):
            yield f"{side}projection_bias", "ignores a projection bias that has no weights"
    for name in _SWITCHES:
        if call.has(f"fw_{name}") != call.has(f"bw_{name}"):
            yield f"fw_{name}", "goes wrong unless both directions have this operand, or neither"
    if is_cross_linked(call):
        if not (call.has("fw_input_gate_bias") and call.has("bw_input_gate_bias")):
            yield "aux_input", "refuses cross linking with CIFG"
        widths = {call[f"fw_{aux}input_to_cell_weights"].dimensions[1:] for aux in ("", "aux_")}
        if len(widths) > 1:
            yield "aux_input", "refuses cross linking with a width other than the input's"


def _quantized_faults(call: Call) -> Faults:
    if call.has("cell_to_forget_weights"):
        yield "cell_to_forget_weights", "gives quantized peepholes the wrong cell state"
    biases = [name for gate in GATES if call.has(name := f"{gate}_gate_bias")]
    if not call.has("forget_layer_norm_weights"):
        for name in [n for n in biases if (data := call[n].data) is None or data.any()][:1]:
            yield name, "drops the gate biases unless there is layer norm"
    if call.has("projection_weights"):
        if not call.has("projection_bias"):
            yield "projection_bias", "crashes on a quantized projection with no bias"
        if call.known("projection_clip"):
            yield "projection_clip", "quantizes this clip with the wrong scale"
    elif call.known("hidden_zero_point"):
        yield "hidden_zero_point", "gives this the wrong sign unless there is a projection"


def _float16_faults(call: Call) -> Faults:
    if call.data_type is F16:
        yield call.slots[0].name, "accumulates in float16, which loses digits with each term"


def _padding_faults(call: Call) -> Faults:
    if call.has("filter"):
        kernel = (*call["filter"].dimensions[1:3], 0, 0)[:2]
    else:
        kernel = call.known("filter_h"), call.known("filter_w")
    for size, axis, ends in zip(kernel, "hw", [("top", "bottom"), ("left", "right")]):
        gap = call.known(f"dilation_{axis}") if call.has(f"dilation_{axis}") else 1
        for name in ends if size and gap else ():
            if (call.known(name) or 0) > (size - 1) * gap:
                yield name, "fails on padding that is as wide as the window"


def _scale_faults(call: Call) -> Faults:
    limit, result = SCALE_LIMITS[call.type], call.operation.outputs[0]
    scales = [each.scale for each in call.operation.inputs if each.type.is_quantized]
    beta = [call.known("beta") or 1] * call.has("beta")
    if result.type.is_quantized and not limit.holds(scales + beta, result.scale):
        yield call.slots[0].name, f"fails unless {limit.text}"


def _index_faults(call: Call) -> Faults:
    if (indices := call["indices"].data) is not None and indices.min() < 0:
        yield "indices", "fails on a negative index"


def _shrink_faults(call: Call) -> Faults:
    spans: list[Any] = [call[name].data for name in ("begin", "end", "strides")]
    masks = [call.known(name) for name in ("begin_mask", "end_mask", "shrink_mask")]
    if any(each is None for each in spans + masks):
        return
    for axis, (size, *span) in enumerate(zip(call["input"].dimensions, *spans)):
        *bounds, stride = map(int, span)
        begin, end = (None if mask >> axis & 1 else at for at, mask in zip(bounds, masks))
        is_shrunk = size and masks[2] >> axis & 1
        if is_shrunk and (stride <= 0 or len(range(size)[begin:end:stride]) != 1):
            yield "end", "fails unless a shrunk axis runs forwards over exactly one element"


_KINDS: dict[Callable[[Call], Faults], str] = {
    _float_faults: "LSTM UNIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_LSTM",
    _quantized_faults: "QUANTIZED_LSTM",
    _float16_faults: " ".join(ACCUMULATORS),
    _padding_faults: """
        CONV_2D DEPTHWISE_CONV_2D GROUPED_CONV_2D AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D
    """,
    _scale_faults: " ".join(SCALE_LIMITS),
    _index_faults: "GATHER EMBEDDING_LOOKUP",
    _shrink_faults: "STRIDED_SLICE",
}
_FAULTS = {name: faults for faults, names in _KINDS.items() for name in names.split()}
