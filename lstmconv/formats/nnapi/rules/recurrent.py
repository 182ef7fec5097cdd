"""The float LSTMs and RNNs: one step, a sequence, and two directions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.formats.nnapi.reader import Reader, reads
from lstmconv.formats.nnapi.signatures import GATES
from lstmconv.formats.nnapi.validate.recurrent import is_lstm, is_parallel_linked
from lstmconv.formats.nnapi.writer import Writer, declared, writes
from lstmconv.ir import Node, Value
from lstmconv.ir.graph import next_serial
from lstmconv.ops import Bidirectional, Lstm, Operands, Recurrent, Rnn, operands_of
from lstmconv.ops.recurrent import INPUT, present

ACTIVATIONS = {
    0: ops.IDENTITY,
    1: ops.RELU,
    2: ops.RELU1,
    3: ops.RELU6,
    4: ops.TANH,
    6: ops.SIGMOID,
}
_CODES = {activation: code for code, activation in ACTIVATIONS.items()}


def _per_gate(pattern: str) -> tuple[str, ...]:
    return tuple(map(pattern.format, GATES))


LSTM_NAMES = Operands(
    x="input",
    weights=_per_gate("input_to_{}_weights"),
    recurrent=_per_gate("recurrent_to_{}_weights"),
    bias=_per_gate("{}_gate_bias"),
    peephole=("cell_to_input_weights", "cell_to_forget_weights", None, "cell_to_output_weights"),
    norm=_per_gate("{}_layer_norm_weights"),
    aux_weights=_per_gate("aux_input_to_{}_weights"),
    projection="projection_weights",
    projection_bias="projection_bias",
    h="output_state_in",
    c="cell_state_in",
)
"""This names each operand as signatures do. In two directions, it follows `fw_` or `bw_`."""
_RNN_NAMES = Operands(
    x="input",
    weights=("weights",),
    recurrent=("recurrent_weights",),
    bias=("bias",),
    aux_weights=("aux_weights",),
    h="output_state_in",
)


def read_operands(r: Reader, x: Value, side: str = "") -> Operands[Value]:
    """Return one direction's operands as stored, without those that the kernel ignores."""
    names = LSTM_NAMES if is_lstm(r.call) else _RNN_NAMES
    values = [r.optional(side + name) if name else None for name in names.flat()[1:]]
    o = Operands.from_flat([x, *values], len(names.weights))
    return replace(
        o,
        peephole=(o.weights[INPUT] and o.peephole[INPUT], *o.peephole[1:]),
        projection_bias=o.projection and o.projection_bias,
        aux=r.optional("aux_input") if o.has("aux_weights") else None,
    )


def clip(r: Reader, name: str) -> float | None:
    bound: float = r.number(name)
    return bound if bound > 0 else None


def _run(r: Reader, x: Value, side: str = "", **options: Any) -> tuple[Value, ...]:
    code = r.number("activation")
    require(code in ACTIVATIONS, f"there is no activation {code}")
    o = read_operands(r, x, side)
    options |= {"time_major": bool(r.number("time_major", True)), "candidate": ACTIVATIONS[code]}
    if not is_lstm(r.call):
        return Rnn(**options).on(o)
    options |= {"cell_clip": clip(r, "cell_clip"), "output": ACTIVATIONS[code]}
    projection_clip = clip(r, "projection_clip") if o.projection else None
    return Lstm(**options, projection_clip=projection_clip).on(o)


@reads("LSTM", "RNN")
def read_step(r: Reader) -> Sequence[Value]:
    y, *states = _run(r, ops.unsqueeze(r["input"], 0), single_step=True)
    outputs = [*states, ops.squeeze(y, 0)]
    if is_lstm(r.call):
        batch, units = states[1].shape
        gates = 3 + r.call.has("input_gate_bias")
        outputs.insert(0, ops.zeros((batch, gates * units), y.dtype))
    return outputs


@reads("UNIDIRECTIONAL_SEQUENCE_LSTM", "UNIDIRECTIONAL_SEQUENCE_RNN")
def read_sequence(r: Reader) -> Sequence[Value]:
    return _run(r, r["input"])


@reads("BIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_RNN")
def read_bidirectional(r: Reader) -> Sequence[Value]:
    partner, merged = next_serial(), r.call.overload.outputs[0].name == "output"
    require(r.number("merge_outputs") == merged, "merge_outputs does not fit the outputs")
    second = r["aux_input" if is_parallel_linked(r.call) else "input"]
    forward_y, *first_states = _run(r, r["input"], "fw_", partner=partner)
    backward_y, *second_states = _run(r, second, "bw_", partner=partner, reverse=True)
    sequences = [ops.concat([forward_y, backward_y], 2)] if merged else [forward_y, backward_y]
    return [*sequences, *first_states, *second_states]


def named_operands(op: Recurrent, o: Operands[Value], side: str = "") -> dict[str, Any]:
    """Return one direction's operands except x, by name. Absent states become zeros."""
    n, names = op.extents(o), LSTM_NAMES if isinstance(op, Lstm) else _RNN_NAMES
    h, c = op.state_types(o.map(lambda value: value.type))
    o = replace(
        o,
        h=o.h or ops.zeros((n.batch, n.outputs), h.dtype, h.quantization),
        c=o.c or ops.zeros((n.batch, n.units), c.dtype, c.quantization),
    )
    pairs = zip(names.flat()[1:], o.flat()[1:])
    return {side + name: value for name, value in pairs if name and (side or "aux" not in name)}


def _options(op: Recurrent) -> dict[str, Any]:
    options: dict[str, Any] = {"activation": _CODES[op.activations[-1]]}
    if isinstance(op, Lstm):
        options |= {"cell_clip": op.cell_clip or 0, "projection_clip": op.projection_clip or 0}
    return options


def _cell_name(op: Recurrent) -> str:
    return "LSTM" if isinstance(op, Lstm) else "RNN"


@writes(Lstm, Rnn)
def write_recurrent(node: Node[Recurrent], w: Writer) -> None:
    op, o = node.op, operands_of(node)
    inputs = named_operands(op, o) | _options(op)
    if op.single_step and op.extents(o).steps == 1:
        _write_step(node, w, inputs)
        return
    outputs = node.outputs if w.is_used(*node.outputs[1:]) else node.outputs[:1]
    name = f"UNIDIRECTIONAL_SEQUENCE_{_cell_name(op)}"
    w.emit(name, *outputs, input=o.x, time_major=op.time_major, **inputs)


def _write_step(node: Node[Recurrent], w: Writer, inputs: dict[str, Any]) -> None:
    op, o = node.op, operands_of(node)
    n, (y, *states) = op.extents(o), node.outputs
    outputs = [*map(w.result, states), w.result(y, (n.batch, n.outputs))]
    w.equal_outputs |= {outputs[0]: outputs[-1], outputs[-1]: outputs[0]}
    if isinstance(op, Lstm):
        w.scratch.append(declared(y.type.with_shape((n.batch, len(present(o.weights)) * n.units))))
        outputs.insert(0, w.scratch[-1])
    if not o.has("norm"):
        inputs = {name: value for name, value in inputs.items() if name not in LSTM_NAMES.norm}
    w.emit(_cell_name(op), *outputs, input=w.tensor(o.x, (n.batch, n.inputs)), **inputs)


@writes(Bidirectional)
def write_bidirectional(node: Node[Bidirectional], w: Writer) -> None:
    op, (first, second) = node.op, node.op.halves(node.inputs)
    inputs = named_operands(op.forward, first, "fw_") | named_operands(op.backward, second, "bw_")
    inputs |= {"input": first.x, "aux_input": first.aux if second.x is first.x else second.x}
    inputs |= {"merge_outputs": op.merged, "time_major": op.forward.time_major}
    sequences = 1 if op.merged else 2
    outputs = node.outputs if w.is_used(*node.outputs[sequences:]) else node.outputs[:sequences]
    name = f"BIDIRECTIONAL_SEQUENCE_{_cell_name(op.forward)}"
    w.emit(name, *outputs, **inputs, **_options(op.forward))
