"""What an NNAPI driver loses with each operation that it lacks."""

from lstmconv import ops
from lstmconv.formats.exclusion import OperatorNames
from lstmconv.formats.nnapi.codes import OPERATION_CODES
from lstmconv.formats.nnapi.json_reader import parse
from lstmconv.formats.nnapi.rules import elementwise, reduction
from lstmconv.ops import Binary, Lstm, Rnn, Unary
from lstmconv.ops.quantized import IntegerLstm

NAMES = OperatorNames(
    known=OPERATION_CODES,
    in_file=lambda source: (operation.type for operation in parse(source).operations()),
    ops={
        **{name: Unary.variants(kind) for name, kind in elementwise.UNARY.items()},
        **{name: Binary.variants(kind) for name, kind in elementwise.BINARY.items()},
        **{name: ops.Reduce.variants(kind) for name, kind in reduction.REDUCTIONS.items()},
        **{name: [ops.Clip] for name in ("RELU", "RELU1", "RELU6")},
        "ELU": Unary.variants("elu"),
        "SELECT": [ops.Where],
        "PAD": ops.Pad.variants("constant"),
        "PAD_V2": ops.Pad.variants("constant"),
        "MIRROR_PAD": ops.Pad.variants("reflect symmetric"),
        "TILE": [ops.Tile],
        "TOPK_V2": [ops.TopK],
        "BATCH_MATMUL": [ops.MatMul],
        "UNIDIRECTIONAL_SEQUENCE_LSTM": [Lstm],
        "UNIDIRECTIONAL_SEQUENCE_RNN": [Rnn],
        "LSTM": [Lstm],
        "RNN": [Rnn],
        "QUANTIZED_LSTM": [IntegerLstm],
    },
    pairs={"BIDIRECTIONAL_SEQUENCE_LSTM": Lstm, "BIDIRECTIONAL_SEQUENCE_RNN": Rnn},
    fields={"WHILE": {"whiles": False}, "IF": {"branches": False}},
)
