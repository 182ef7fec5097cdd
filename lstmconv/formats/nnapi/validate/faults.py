"""Forms that the API allows, and that Android's reference kernel refuses or gets wrong.

Such a form is read with a note, and is never written.
"""

from collections.abc import Iterator

from lstmconv.errors import Problem
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.document import Document
from lstmconv.formats.nnapi.signatures import GATES
from lstmconv.formats.nnapi.validate.recurrent import is_cross_linked, sides

_FLOAT_LSTMS = ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM")
_SWITCHES = (
    "input_to_input_weights",
    "cell_to_forget_weights",
    "projection_weights",
    "projection_bias",
    "forget_layer_norm_weights",
)
Faults = Iterator[tuple[str, str]]


def kernel_faults(document: Document) -> Iterator[Problem]:
    for operation in document.operations():
        if operation.type in (*_FLOAT_LSTMS, "QUANTIZED_LSTM"):
            call = Call.of(operation)
            faults = _float_faults if operation.type in _FLOAT_LSTMS else _quantized_faults
            yield from (call.problem(name, f"Android's kernel {why}") for name, why in faults(call))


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
