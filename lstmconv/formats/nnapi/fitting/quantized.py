"""The integer arithmetic that Android's kernels compute rightly."""

from dataclasses import replace

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Problem, UnsupportedError
from lstmconv.hints import Hint, Option
from lstmconv.ir import I8, I16, DType, Model, Node, Replacement, Uses, Value, rewrite, rule
from lstmconv.ops import Dequantize, Lstm, Operands, Quantize, operands_of
from lstmconv.ops.quantized import IntegerLstm, Quantized
from lstmconv.ops.recurrent import present
from lstmconv.ops.recurrent.features import Feature
from lstmconv.passes.quantize import fuse_qdq
from lstmconv.passes.quantize.qdq import on_reals
from lstmconv.passes.target import Integers

FEATURES = frozenset(
    {Feature.BATCH_MAJOR, Feature.CIFG, Feature.PROJECTION, Feature.LAYER_NORM, Feature.CELL_CLIP}
)


def _objection(op: Lstm, o: Operands[Value], dtype: DType) -> str:
    if dtype == I16:
        return "NNAPI has no LSTM with 16-bit activations"
    if dtype != I8:
        return ""
    if not o.has("norm") and not all(map(ops.is_zero, present(o.bias))):
        return "Android's QUANTIZED_LSTM drops the biases unless there is layer norm"
    if isinstance(op, IntegerLstm) and not o.projection and (op.product or op.hidden).zero_point:
        return "Android's QUANTIZED_LSTM gives the output's zero point the wrong sign"
    return ""


INTEGERS = Integers(objection=_objection, int16=False, per_channel=False)


def without_int16(model: Model, diagnostics: Diagnostics) -> Model:
    """Only the integer LSTMs take 16-bit tensors. Between other operations they become floats."""
    graph = rewrite(model.graph, [_skip_rounding]) if model.graph.find(Dequantize) else model.graph
    if len(graph.find(Quantize)) < len(model.graph.find(Quantize)):
        diagnostics.note(
            "type-changed", "16-bit tensors became float32, as NNAPI's operations take none"
        )
    model = model.with_graph(graph)
    problems = [
        Problem(
            "NNAPI has no operation that computes with this 16-bit tensor",
            f"{kind} {port.name!r}",
            Hint(
                "{}, or {} if it is state", Option("quantize", "float32"), Option("state", "reset")
            ),
        )
        for kind, ports, values in (
            ("input", model.inputs, model.input_values),
            ("output", model.outputs, model.output_values),
        )
        for port, value in zip(ports, values)
        for neighbours in [[*graph.users.get(value, []), *filter(None, [value.producer])]]
        if value.dtype == I16 and any(not isinstance(n.op, IntegerLstm) for n in neighbours)
    ]
    if problems:
        raise UnsupportedError.of(problems)
    return model


@rule(Dequantize)
def _skip_rounding(node: Node[Dequantize], uses: Uses) -> Replacement:
    before = node.input.producer
    if node.input.dtype != I16 or not before:
        return None
    if isinstance(before.op, Quantize):
        return before.input
    if not before.op.moves_only:
        return None
    reals = (ops.dequantize(v) if v.dtype == I16 else v for v in before.operands)
    return on_reals(before)(*reals)


def with_integer_operations(model: Model) -> Model:
    graph = fuse_qdq(model.graph, _takes)
    return model.with_graph(rewrite(graph, [_one_step_each]) if graph.find(IntegerLstm) else graph)


def _takes(node: Node[Quantized]) -> bool:
    op, x = node.op.inner, node.input
    if op is None:
        return True
    if isinstance(op, ops.Dense):
        q = node.operands[1].type.quantization
        return bool(q and q.axis is None)
    if isinstance(op, ops.Clip) or op.label == "reduce_mean":
        return x.type.quantization == node.output.type.quantization
    return op.label not in ("reduce_sum", "prelu") and not getattr(op, "log", False)


@rule(IntegerLstm)
def _one_step_each(node: Node[IntegerLstm], uses: Uses) -> Replacement:
    op, o = node.op, operands_of(node)
    steps = o.x.type.static_shape[op.time_axis]
    if steps == 1:
        return None
    rows = []
    for x in ops.split(o.x, op.time_axis, steps):
        y, h, c = op.on(replace(o, x=x))
        o = replace(o, h=h, c=c)
        rows.append(y)
    return ops.concat(rows, op.time_axis), h, c
