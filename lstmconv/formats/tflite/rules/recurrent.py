"""The LSTM and RNN operators.

They require variable tensors for their state. A stateless model writes each variable with an
ordinary operator first, and a final state is read back by another one afterwards.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.tflite.document import ABSENT
from lstmconv.formats.tflite.reader import SourceNode, reads
from lstmconv.formats.tflite.rules import quantized_cells
from lstmconv.formats.tflite.rules.cells import LAYOUTS, Layout
from lstmconv.formats.tflite.rules.elementwise import ACTIVATIONS, read_activation
from lstmconv.formats.tflite.writer import Operand, Writer, writes
from lstmconv.ir import Node, Op, Replacement, TensorType, Uses, Value, constant, dims, rule
from lstmconv.ir.graph import next_serial
from lstmconv.ops import Bidirectional, Lstm, Operands, Recurrent, Rnn, operands_of
from lstmconv.ops.quantized import HybridRnn, IntegerLstm
from lstmconv.ops.recurrent import present
from lstmconv.ops.recurrent.features import Feature, features
from lstmconv.passes.legalize.idioms import Pick


def miscomputed(form: str, hint: str) -> UnsupportedError:
    why = f"LiteRT miscomputes {form}, so this file's results are not those of its equations"
    return UnsupportedError(why, hint=f"export the model again {hint}")


@reads(*LAYOUTS, stored=True)
def read_recurrent(node: SourceNode) -> Sequence[Value]:
    if node.kind == "LSTM" and node.option("KernelType") == quantized_cells.BASIC_KERNEL:
        return _read_basic(node)
    layout, op = LAYOUTS[node.kind], _read_options(node, LAYOUTS[node.kind])
    halves = [_read_operands(node, layout, places) for places in layout.halves]
    if len(halves) == 2 and halves[0].aux and not halves[0].has("aux_weights"):
        halves = [replace(halves[0], aux=None), replace(halves[1], x=halves[0].aux, aux=None)]
    if len(halves) == 2:
        _check_bidirectional(node, op, *halves)
    sequences = [
        _run(node, replace(op, reverse=bool(direction)), o, places)[0]
        for direction, (o, places) in enumerate(zip(halves, layout.halves))
    ]
    if layout.single_step:
        return [ops.squeeze(sequences[0], 0)]
    return [ops.concat(sequences, 2)] if node.option("MergeOutputs") else sequences


def _read_options(node: SourceNode, layout: Layout) -> Recurrent:
    activation = read_activation(node)
    common: dict[str, Any] = {
        "time_major": layout.single_step or bool(node.option("TimeMajor")),
        "single_step": layout.single_step,
        "partner": next_serial() if len(layout.halves) == 2 else None,
        "candidate": activation,
    }
    if layout.op is Rnn:
        return Rnn(**common)
    if activation == ops.IDENTITY:
        raise miscomputed("an LSTM with no activation", "with tanh or a ReLU")
    cell, projection = node.option("CellClip") or None, node.option("ProjClip") or None
    return Lstm(**common, output=activation, cell_clip=cell, projection_clip=projection)


def _read_operands(node: SourceNode, layout: Layout, places: Operands[int]) -> Operands[Value]:
    def given(position: int | None) -> Value | None:
        value = None if position in (None, places.h, places.c) else node.optional(position or 0)
        return value if value and value.type.size != 0 else None

    x = node.input()
    require(x.rank == 3 - layout.single_step, f"the input has the wrong rank: {x.type}")
    o = Operands.from_flat([given(position) for position in places.flat()], len(places.weights))
    return replace(o, x=ops.unsqueeze(x, 0) if layout.single_step else x)


def _check_bidirectional(
    node: SourceNode, op: Recurrent, forward: Operands[Value], backward: Operands[Value]
) -> None:
    if isinstance(op, Lstm):
        if node.option("MergeOutputs") and not op.time_major and forward.x.shape[0] != 1:
            form = "a merged, batch-major bidirectional LSTM with a batch above 1"
            raise miscomputed(form, "unmerged")
    elif any(weights.type.quantization for weights in present(forward.weights)) and (
        op.time_major or forward.aux
    ):
        raise miscomputed("this hybrid bidirectional RNN", "in float")
    elif backward.x is not forward.x and not op.time_major:
        raise miscomputed("a batch-major bidirectional RNN with parallel linking", "time major")
    elif forward.aux and op.time_major and forward.aux.shape != forward.x.shape:
        form = "a time-major bidirectional RNN with another auxiliary width"
        raise miscomputed(form, "batch major")


def _run(
    node: SourceNode, op: Recurrent, o: Operands[Value], places: Operands[int]
) -> Sequence[Value]:
    """Apply the op to its variables, and leave the final states in them."""
    matrices = [*present(o.weights)[:1], *present((o.projection,))]
    are_matrices = o.has("weights") and all(each.rank == 2 for each in matrices)
    require(are_matrices, "the weights must be matrices")
    n, indexes = op.extents(o), [node.index(k) for k in present((places.h, places.c))]
    require(ABSENT not in indexes, "a state input is missing")
    shapes = [(n.batch, n.outputs), (n.batch, n.units)]
    states: dict[str, Any] = dict(zip(op.states, map(node.scope.value, indexes, shapes)))
    outputs = quantized_cells.read_cell(node, op, replace(o, **states))
    for index, final in zip(indexes, outputs[1:]):
        if node.tensor(index).is_variable:
            node.scope.assign(index, final)
    return outputs


def _read_basic(node: SourceNode) -> Sequence[Value]:
    x, weights, bias = node.input(0), node.input(2), node.input(3)
    require(x.rank == weights.rank == 2, "the input and the weights must be matrices")
    if read_activation(node) != ops.TANH or node.option("CellClip"):
        text = "as on LiteRT, the basic LSTM's activation and cell clip are ignored"
        node.context.diagnostics.note("kernel-quirk", text)

    def gates(packed: Value) -> tuple[Value, ...]:
        parts = ops.split(packed, 0, 4)
        return tuple(parts[k] for k in quantized_cells.BASIC_GATE_ORDER)

    halves = ops.split(weights, 1, [x.shape[1], weights.shape[1] - x.shape[1]])
    o = Operands(ops.unsqueeze(x, 0), gates(halves[0]), gates(halves[1]), gates(bias))
    return _run(node, Lstm(single_step=True), o, Operands(0, (), (), h=1, c=4))[1:]


@dataclass(frozen=True)
class OneStep(Op):
    """A recurrent op on an input without a time axis. It returns only the states."""

    cell: Recurrent

    folds = False

    @property
    def label(self) -> str:
        return self.cell.label

    def infer(self, x: TensorType, *rest: TensorType | None) -> tuple[TensorType, ...]:
        return self.cell.infer(x.with_shape((1, *x.shape)), *rest)[1:]


@rule(Recurrent)
def use_step_operator(node: Node[Recurrent], uses: Uses) -> Replacement:
    op, o = node.op, operands_of(node)
    if not op.single_step or op.extents(o).steps != 1 or Feature.DIAGONAL in features(node):
        return None
    step = OneStep(replace(op, time_major=True))
    h, *rest = step.apply(ops.squeeze(o.x, op.time_axis), *node.inputs[1:])
    return ops.unsqueeze(h, op.time_axis), h, *rest


def can_pair(forward: Node[Recurrent], backward: Node[Recurrent]) -> bool:
    def shared(node: Node[Recurrent]) -> tuple[object, ...]:
        return replace(node.op, reverse=False, partner=None), node.op.extents(operands_of(node))

    if isinstance(forward.op, IntegerLstm | HybridRnn):
        return False  # the first has no kernel, and the second a faulty one
    used = features(forward) | features(backward)
    if isinstance(forward.op, Rnn) and (Feature.AUX in used or forward.input is not backward.input):
        return False  # the kernel has faults in both kinds of linking
    linked_twice = Feature.AUX in used and forward.input is not backward.input
    is_unsupported = used & {Feature.LAYER_NORM, Feature.DIAGONAL} or linked_twice
    return shared(forward) == shared(backward) and not is_unsupported


def can_merge(forward: Node[Recurrent], backward: Node[Recurrent]) -> bool:
    return forward.op.time_major or forward.input.shape[0] == 1


def _halves(node: Node[Any]) -> list[tuple[Recurrent, Operands[Value], Sequence[Value]]]:
    """Return each direction's op, its operands and its final states."""
    op = node.op
    if isinstance(op, Bidirectional):
        count = len(op.forward.states)
        finals = node.outputs[-2 * count : -count], node.outputs[-count:]
        return list(zip((op.forward, op.backward), op.halves(node.inputs), finals))
    cell = op.cell if isinstance(op, OneStep) else op
    if not isinstance(cell, Recurrent):
        return []
    return [(cell, cell.name(node.inputs), node.outputs[-len(cell.states) :])]


def initial_and_final_states(node: Node[Any]) -> list[tuple[Value | None, Value]]:
    """Return the initial and the final value of each of a recurrent operator's variables."""
    return [ends for _, o, finals in _halves(node) for ends in zip((o.h, o.c), finals)]


@writes(Recurrent, Bidirectional, OneStep)
def write_recurrent(node: Node[Any], w: Writer) -> None:
    halves = _halves(node)
    op = halves[0][0]
    prefixes = {Bidirectional: "BIDIRECTIONAL_SEQUENCE_", OneStep: ""}
    prefix = prefixes.get(type(node.op), "UNIDIRECTIONAL_SEQUENCE_")
    name = prefix + ("LSTM" if isinstance(op, Lstm) else "RNN")
    layout = LAYOUTS[name]
    inputs: list[Operand] = [None] * layout.input_count
    variables: dict[Value, int] = {}
    stored = quantized_cells.stored_operands([half[:2] for half in halves])
    for (*_, finals), o, places in reversed(list(zip(halves, stored, layout.halves))):
        for position, value in zip(places.flat(), o.flat()):
            if position is not None:
                inputs[position] = value
        for position, start, final in zip(present((places.h, places.c)), (o.h, o.c), finals):
            inputs[position] = variables[final] = _variable(w, start, final.type)
    if halves[-1][1].x is not node.input:
        inputs[layout.halves[0].aux or 0] = halves[-1][1].x
    sequences = node.outputs[:1] if layout.single_step else node.outputs[: -len(variables)]
    operator = w.emit(name, inputs, sequences, **_options(node, name))
    if isinstance(op, Lstm) and len(halves) == 1:
        types = quantized_cells.intermediates(op, stored[0])
        operator.intermediates = [w.tensor(type_, "intermediate") for type_ in types]
    for direction, (cell, _, finals) in enumerate(halves):
        _read_back(w, cell, sequences[direction % len(sequences)], finals, variables)


def _options(node: Node[Any], name: str) -> dict[str, Any]:
    op, o, _ = _halves(node)[0]
    options: dict[str, Any] = {"FusedActivationFunction": ACTIVATIONS.index(op.activations[-1])}
    if isinstance(op, Lstm):
        options |= {"CellClip": op.cell_clip, "ProjClip": op.projection_clip}
    if "SEQUENCE" in name:
        options["TimeMajor"] = op.time_major
    if isinstance(node.op, Bidirectional):
        options["MergeOutputs"] = node.op.merged
    if present(o.recurrent)[0].rank == 1:
        options["DiagonalRecurrentTensors"] = True
    return options | quantized_cells.options(op)


def _variable(w: Writer, start: Value | None, type_: TensorType) -> int:
    """Return a variable that holds `start` whenever the operator begins.

    CAST and BROADCAST_TO write it on every call; RESHAPE of a constant would do so only once.
    """
    if start in w.carried:
        return w.ref(start)
    variable = w.tensor(type_, "state", is_variable=True)
    if not type_.is_static:
        w.dynamic_variables[variable] = type_
    start = start or ops.zeros(type_.shape, type_.dtype, type_.quantization)
    if type_.quantization:
        quantized_cells.fill_state(w, start, variable)
    elif spread := start.made_by(ops.Broadcast):
        w.emit("BROADCAST_TO", [spread.input, w.vector(type_.shape)], [variable])
    else:
        w.emit("CAST", [start], [variable])
    return variable


def _read_back(
    w: Writer, op: Recurrent, y: Value, finals: Sequence[Value], variables: dict[Value, int]
) -> None:
    """Write the final states that are used: h from the output, and c from its variable."""
    h, *cells = finals
    if not any(w.uses[final] for final in finals):
        return
    if h is not y and dims.may_be_zero(y.shape[op.time_axis]):
        y = ops.pad_axis(y, op.time_axis, int(not op.reverse), int(op.reverse))
    if h is not y:
        index = 0 if op.reverse else y.shape[op.time_axis] - 1
        last = Pick((op.time_axis,), (index,))(y)
        first_column = last.shape[1] - h.shape[1] if op.reverse else 0
        w.refs[h] = w.ref(ops.narrow(last, 1, first_column, h.shape[1]))
    for c in cells:
        if w.uses[c] and c.type.quantization:
            quantized_cells.read_cell_state(w, variables[c], h, c)
        elif w.uses[c]:
            # Reading h as well keeps a delegate from running this before the LSTM.
            after = h if h.type == c.type else ops.narrow(h, 1, 0, 1)
            w.emit("SELECT_V2", [constant(True), variables[c], after], [c])
