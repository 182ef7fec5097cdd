"""What an ONNX runtime loses with each operator that it lacks."""

from collections.abc import Iterator

import onnx

from lstmconv import ops
from lstmconv.formats.exclusion import OperatorNames
from lstmconv.formats.onnx import wire
from lstmconv.formats.onnx.reader import READERS
from lstmconv.formats.onnx.rules import elementwise
from lstmconv.ops import Binary, Unary
from lstmconv.passes.legalize.idioms import Split


def _in_graph(graph: onnx.GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        yield from (name for each in node.attribute for name in _in_graph(each.g))


NAMES = OperatorNames(
    known={
        *(schema.name for schema in onnx.defs.get_all_schemas()),
        *(name.rpartition(".")[2] for name in READERS),
    },
    in_file=lambda source: _in_graph(wire.parse(source.data)[0].graph),
    ops={
        **{
            name: (Unary if kind in ops.elementwise.UNARY else Binary).variants(kind)
            for kind, name in elementwise.NAMES.items()
        },
        **{f"Reduce{kind.title()}": ops.Reduce.variants(kind) for kind in ops.reduction.REDUCTIONS},
        "Gelu": Unary.variants("gelu gelu_tanh"),
        "LeakyRelu": Binary.variants("prelu"),
        "Clip": [ops.Clip],
        "Relu": [ops.Clip],
        "Where": [ops.Where],
        "Pad": ops.Pad.variants("constant reflect edge"),
        "Tile": [ops.Tile],
        "Split": Split.variants("split"),
        "Range": [ops.Iota],
        "TopK": [ops.TopK],
        "CumSum": [ops.CumSum],
        "Resize": [ops.Resize],
        "GridSample": [ops.GridSample],
        "LayerNormalization": [ops.LayerNorm],
        "Gemm": [ops.Dense],
        "MatMul": [ops.MatMul],
        "ConvTranspose": [ops.ConvTranspose],
        "MaxPool": ops.Pool.variants("max"),
        "AveragePool": ops.Pool.variants("average"),
        "LSTM": [ops.Lstm],
        "GRU": [ops.Gru],
        "RNN": [ops.Rnn],
    },
    only_if={"Clip": lambda node: node.op != ops.relu, "Relu": lambda node: node.op == ops.relu},
    fields={"Loop": {"loops": False}, "If": {"branches": False}},
)
