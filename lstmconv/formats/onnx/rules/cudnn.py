"""TensorFlow's cuDNN operators, which Keras leaves in an ONNX file if it sees a GPU.

Their one vector of parameters has the input matrices, the recurrent matrices, the input biases and
the recurrent biases, each gate by gate. Keras builds it in `_standardize_cudnn_weights`, and the
exporter folds that into one constant, so the file does not show in which order the gates went in.
"""

from collections.abc import Sequence
from dataclasses import replace

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.rules.recurrent import read_lengths, unpacked, with_biases
from lstmconv.ir import Dim, Value, dims

_MODES: dict[str, ops.Recurrent] = {
    "lstm": ops.Lstm(),
    "rnn_tanh": ops.Rnn(candidate=ops.TANH),
    "rnn_relu": ops.Rnn(candidate=ops.RELU),
}
"""cuDNN has the gates of these in the IR's order."""
_HINT = "export the model with use_cudnn=False on its layers, or with no GPU visible"


@reads("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3")
def read_cudnn(node: SourceNode) -> Sequence[Value]:
    if (mode := node.choice("rnn_mode", *_MODES, "gru")) == "gru":
        why = (
            "Keras swaps a GRU's update and reset gates only if TensorFlow was built for CUDA, and "
            f"a {node.kind} does not show whether it was"
        )
        raise UnsupportedError(why, hint=_HINT)
    op = replace(_MODES[mode], time_major=node.flag("time_major", True))
    order = tuple(range(len(op.gates)))
    x, parameters, axis = node.input(0), ops.expanded(node.input(3)), op.time_axis
    states = [node.input(1 + k) for k in range(len(op.states))]
    require({x.rank, *(each.rank for each in states)} == {3}, "x and the states must have rank 3")
    _refuse_other_layouts(node, states[0].shape[axis])
    count, units, inputs = len(order), states[0].shape[2], x.shape[2]
    rows, widths = count * units, (inputs, units, 2)
    why = f"{parameters.type} does not hold the weights of {units} units with {inputs} inputs"
    require(parameters.rank == 1, why)
    dims.unify(parameters.shape[0], rows * sum(widths), why)
    weights, recurrent, biases = (
        ops.narrow(parameters, 0, rows * sum(widths[:k]), rows * width)
        for k, width in enumerate(widths)
    )
    h, c, *_ = *(ops.squeeze(state, axis) for state in states), None
    operands = ops.Operands(
        x,
        unpacked(ops.reshape(weights, (rows, inputs)), order, count),
        unpacked(ops.reshape(recurrent, (rows, units)), order, count),
        h=h,
        c=c,
        lengths=read_lengths(node, op),
    )
    if mode == "lstm":
        text = f"{node.kind} is read with cuDNN's order of gates; if it is from ROCm, {_HINT}"
        node.context.diagnostics.note("kernel-quirk", text)
    y, *finals = op.on(with_biases(op, operands, biases, order))
    return y, *(ops.unsqueeze(final, axis) for final in finals)


def _refuse_other_layouts(node: SourceNode, layers: Dim) -> None:
    """TensorFlow leaves the layout of these parameters to cuDNN, and Keras never writes them."""
    input_mode = node.choice("input_mode", "linear_input", "skip_input", "auto_select")
    unknown = {
        "both directions": node.choice("direction", "unidirectional", "bidirectional")
        == "bidirectional",
        "several layers": isinstance(layers, int) and layers != 1,
        "a projection": node.integer("num_proj", 0) != 0,
        f"the input mode {input_mode}": input_mode != "linear_input",
    }
    if feature := next(filter(unknown.get, unknown), None):
        why = f"the layout of the weights is not documented for one {node.kind} with {feature}"
        raise UnsupportedError(why, hint=_HINT)
