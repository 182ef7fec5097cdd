"""Check that a recurrent operation's optional operands are present in valid combinations."""

from collections.abc import Callable, Iterator

from lstmconv.errors import Problem
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.signatures import GATES

SEQUENCE_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_ACTIVATIONS = {0: "none", 1: "ReLU", 3: "ReLU6", 4: "tanh", 6: "sigmoid"}


def is_lstm(call: Call) -> bool:
    return call.type.endswith("LSTM")


def sides(call: Call) -> tuple[str, ...]:
    """Return the prefix of each direction's operand names."""
    return ("fw_", "bw_") if call.type.startswith("BIDIRECTIONAL") else ("",)


def is_cross_linked(call: Call) -> bool:
    return any("w_aux_" in slot.name and call.has(slot.name) for slot in call.overload.inputs)


def is_parallel_linked(call: Call) -> bool:
    return call.has("aux_input") and not is_cross_linked(call)


def activations(call: Call) -> dict[int, str]:
    """Return the valid activation codes. The LSTM kernel also runs one that the API omits."""
    return _ACTIVATIONS | ({2: "ReLU1"} if is_lstm(call) and call.known("activation") == 2 else {})


def same_axes(call: Call) -> Callable[[str], str]:
    """Return a function that renames axes for this operation's layout, projection and linking."""
    same = {"i": "A" if is_parallel_linked(call) else "I"} if len(sides(call)) > 1 else {}
    for side, (outputs, units) in zip(sides(call), [("O", "U"), ("o", "u")]):
        if is_lstm(call) and not call.has(f"{side}projection_weights"):
            same[outputs] = units
    table = str.maketrans(same)
    sequence = {True: "TB", False: "BT", None: "12"}[call.known("time_major")]
    return lambda axes: axes.replace("TB", sequence).translate(table)


def presence_violations(call: Call) -> Iterator[Problem]:
    if is_lstm(call):
        for side in sides(call):
            yield from _cell_violations(call, side)
        for clip in ("cell_clip", "projection_clip"):
            # The unidirectional kernel takes a negative clip as none.
            if call.type != SEQUENCE_LSTM and not (call.known(clip) or 0) >= 0:
                yield call.problem(clip, "a clip cannot be negative", "0 for no clip")
    if len(sides(call)) > 1:
        yield from _link_violations(call)


def _require(call: Call, wanted: dict[str, bool], reason: str) -> Iterator[Problem]:
    for name, present in wanted.items():
        if call.has(name) != present:
            yield call.problem(name, f"expected {'a value' if present else 'NO_VALUE'}: {reason}")


def _gate_group(call: Call, pattern: str, cifg: bool, reason: str) -> Iterator[Problem]:
    """Require a per-gate operand to be present for all gates, or for none."""
    names = [name for name in map(pattern.format, GATES) if name in call.overload.positions]
    if any(map(call.has, names)):
        yield from _require(call, dict.fromkeys(names[cifg:], True), reason)


def _cell_violations(call: Call, side: str) -> Iterator[Problem]:
    names = ["input_to_input_weights", "recurrent_to_input_weights", "input_gate_bias"]
    input_gate = [side + name for name in names]
    cifg = sum(map(call.has, input_gate)) < 2
    reason = "the input gate has its two matrices and its bias, or none of them (CIFG)"
    yield from _require(call, dict.fromkeys(input_gate, not cifg), reason)
    reason = "with peepholes, every gate has one, except the input gate under CIFG"
    yield from _gate_group(call, f"{side}cell_to_{{}}_weights", cifg, reason)
    reason = "with layer norm, every gate has weights, except the input gate under CIFG"
    yield from _gate_group(call, f"{side}{{}}_layer_norm_weights", cifg, reason)
    if cifg:
        absent = [f"{side}input_layer_norm_weights", f"{side}aux_input_to_input_weights"]
        yield from _require(call, dict.fromkeys(absent, False), "CIFG has no input gate")
    if call.has(f"{side}projection_bias") and call.type != SEQUENCE_LSTM:
        yield from _require(call, {f"{side}projection_weights": True}, "there is a projection bias")


def _link_violations(call: Call) -> Iterator[Problem]:
    if is_cross_linked(call):
        wanted = {
            slot.name: True
            for slot in call.overload.inputs
            if "aux_" in slot.name
            and ("to_input" not in slot.name or call.has(slot.name.replace("aux_", "")))
        }
        reason = "cross linking needs the auxiliary input, and weights for it in both directions"
        yield from _require(call, wanted, reason)
    merged = call.known("merge_outputs")
    if merged is not None and merged != (call.overload.outputs[0].name == "output"):
        sequences = "one merged sequence" if merged else "a sequence for each direction"
        why = f"this asks for {sequences}, which {len(call.overload.outputs)} outputs do not fit"
        yield call.problem("merge_outputs", why)
