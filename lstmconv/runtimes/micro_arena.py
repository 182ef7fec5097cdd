"""Works out the arena in which TFLite Micro can allocate a file, by following its allocator.

What stays in use is less than that. The arena's tail holds what lasts. Its head holds the
kernels' temporary tensors while they prepare, then the planner's tables, and at last the tensors.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tflite

from lstmconv.runtimes.packing import pack

_MARGIN = 1.04
"""This leaves room for other releases and compilers."""
_ITEM_BYTES = {
    getattr(tflite.TensorType, name.upper()): np.dtype(name).itemsize
    for name in ("bool", "int8", "uint8", "int16", "uint16", "float16", "int64", "float64")
}
_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
# An operator's options and its kernel's own record take this much, on a Cortex-M and on the host.
_RECORD_BYTES = {name: sizes for sizes, names in {
    (8, 12): """ARG_MAX ARG_MIN BROADCAST_TO CAST CEIL COS CUMSUM DYNAMIC_UPDATE_SLICE EXP
        EXPAND_DIMS FLOOR FLOOR_DIV FLOOR_MOD LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR MAXIMUM MINIMUM
        NEG PACK READ_VARIABLE REVERSE_V2 ROUND SIN SLICE SPLIT SQRT TRANSPOSE UNPACK""",
    (32, 32): """ASSIGN_VARIABLE CALL_ONCE DEQUANTIZE HARD_SWISH IF LOGISTIC LOG_SOFTMAX PRELU RELU
        RELU6 SELECT_V2 TANH VAR_HANDLE WHILE""",
    (44, 44): """DIV EQUAL GATHER LEAKY_RELU LESS LESS_EQUAL MIRROR_PAD NOT_EQUAL QUANTIZE RESHAPE
        SQUEEZE""",
    (64, 72): "ABS ADD MEAN MUL REDUCE_MAX REDUCE_MIN RSQRT SUB SUM",
    (96, 112): """AVERAGE_POOL_2D CONCATENATION FULLY_CONNECTED MAX_POOL_2D PAD PADV2 SOFTMAX""",
    (128, 136): "BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D STRIDED_SLICE",
    (288, 288): "ELU",
    (944, 720): _LSTM,
}.items() for name in names.split()}  # fmt: skip
_OTHER_RECORD_BYTES = (256, 256)


class Machine(NamedTuple):
    pointer: int
    own_bytes: int
    """The allocator and the planner take this much themselves."""
    cmsis_nn: bool = False
    helium: bool = False


HOST, CORTEX_M, HELIUM = Machine(8, 480), Machine(4, 160, True), Machine(4, 160, True, True)


@dataclass(eq=False)
class _Tensor:
    shape: tuple[int, ...]
    item_bytes: int
    scales: int = 0
    is_constant: bool = False
    is_variable: bool = False

    @property
    def bytes(self) -> int:
        return _aligned(math.prod(self.shape) * self.item_bytes)


@dataclass
class _Operator:
    name: str
    inputs: list[_Tensor]
    outputs: list[_Tensor]
    calls: list[int] = field(default_factory=list)
    variable: bytes | None = None


class _Graph(NamedTuple):
    tensors: list[_Tensor]
    operators: list[_Operator]
    inputs: list[_Tensor]
    outputs: list[_Tensor]


class Arena:
    def __init__(self, data: bytes) -> None:
        model = tflite.Model.GetRootAs(data)
        self.graphs = [_graph(model, each) for each in _listed(model, "Subgraphs")]
        self.operators = [op for graph in self.graphs for op in graph.operators]
        self.tensors = [tensor for graph in self.graphs for tensor in graph.tensors]
        names = {op.outputs[0]: op.variable for op in self.operators if op.name == "VAR_HANDLE"}
        assigned = (op.inputs for op in self.operators if op.name == "ASSIGN_VARIABLE")
        self.variables = dict.fromkeys(names.values(), 0)
        """Maps each resource variable to its bytes."""
        self.variables.update((names.get(handle), value.bytes) for handle, value in assigned)

    def size(self, *machines: Machine) -> int:
        """Return the bytes that are enough on each of these machines."""
        least = max(tail + max(head) for tail, head in map(self.parts, machines))
        return _aligned(math.ceil(_MARGIN * least))

    def parts(self, machine: Machine) -> tuple[int, list[int]]:
        """Return the tail's bytes, and the head's in each of its three uses."""
        word, main = machine.pointer, self.graphs[0]
        lives = self._lifetimes(machine)
        scratch = sum(len(_scratch(op, machine)) for op in self.operators)
        tail = (
            machine.own_bytes
            + (4 * len(self.graphs) + 3 * len(self.tensors) + scratch) * word
            + sum(8 * word + _lasting(op, machine) for op in self.operators)
            + sum(each.bytes for each in self.tensors if each.is_variable)
            + sum(6 * word + size for size in self.variables.values())
        )
        requests = (scratch + 12) * (word + 8)
        preparing = max((_temporary(op, word) for op in self.operators), default=0)
        planning = (len(self.tensors) + scratch) * (2 * word + 16) + 40 * len(lives) + 32
        ports = sum(_described(each, word) + 16 for each in (*main.inputs, *main.outputs))
        _, tensors = pack(lives[::-1])  # of equal buffers, its planner places the last one first
        return tail, [requests + preparing, requests + planning, tensors + ports]

    def _lifetimes(self, machine: Machine) -> list[tuple[int, int, int]]:
        """List each buffer's bytes and its first and last moment, in the planner's order."""
        spans: dict[_Tensor, tuple[int, int]] = {}
        scratch: dict[int, list[tuple[int, int, int]]] = {}

        def touch(tensors: list[_Tensor], now: int) -> None:
            spans.update((each, (spans.get(each, (now,))[0], now)) for each in tensors)

        def walk(graph: _Graph, now: int) -> int:
            touch(graph.inputs, now)
            for op in graph.operators:
                touch(op.outputs, now := now + 1)
                scratch[id(op)] = [(_aligned(size), now, now) for size in _scratch(op, machine)]
                for number in op.calls:
                    now = walk(self.graphs[number], now + 1)
                touch(op.inputs + op.outputs, now)
            touch(graph.outputs, now)
            return now

        walk(self.graphs[0], 0)
        planned = (t for t in self.tensors if t.bytes and not (t.is_constant or t.is_variable))
        return [
            *((each.bytes, *spans.get(each, (-1, -1))) for each in planned),
            *(each for op in self.operators for each in scratch.get(id(op), ())),
        ]


def _lasting(op: _Operator, machine: Machine) -> int:
    """Return the bytes that an operator keeps in the tail."""
    size = _RECORD_BYTES.get(op.name, _OTHER_RECORD_BYTES)[machine.pointer == 8]
    if not op.inputs or not op.outputs:
        return size
    item, rows = op.inputs[0].item_bytes, _aligned(4 * (op.outputs[0].shape or (1,))[-1])
    if op.name == _LSTM and item < 4 and machine.cmsis_nn:
        size += 8 * item * rows  # a sum of each row of each matrix
    elif op.name in _CONVOLUTIONS and (item < 4 or machine == HOST):
        size += 2 * rows  # a multiplier and a shift for each channel
    elif op.name == "FULLY_CONNECTED":
        size += rows * (2 * (op.inputs[1].scales > 1) + (item == 1 and machine.helium))
    elif op.name == "BATCH_MATMUL":
        size += op.inputs[1].bytes  # a transposed copy
    elif op.name == "SOFTMAX" and item == 2:
        size += 2 * _aligned(513 * 2)  # two tables
    return size


def _scratch(op: _Operator, machine: Machine) -> list[int]:
    """List the buffers that an operator needs while it runs."""
    if not op.inputs or not op.outputs:
        return []
    x, y = op.inputs[0], op.outputs[0]
    is_optimized = machine.cmsis_nn and x.item_bytes < 4
    if op.name == _LSTM:
        return [op.inputs[-1].bytes] * (3 if is_optimized else 4)
    if op.name in _REDUCTIONS:
        return [16, 16, *[4 * math.prod(y.shape)] * (x.item_bytes < 4)]
    if op.name == "MIRROR_PAD":
        return [4 * len(x.shape)] * 2
    if is_optimized and op.name in _CONVOLUTIONS:
        taps, channels = math.prod(op.inputs[1].shape[1:3]), max(x.shape[-1], y.shape[-1])
        if op.name == "CONV_2D":
            return [4 * _aligned(taps * x.shape[-1]) * (x.item_bytes if machine.helium else 1)]
        return [taps * (max(496, 8 * channels) if machine.helium else 2 * channels) + 8]
    if is_optimized and op.name in ("AVERAGE_POOL_2D", *["BATCH_MATMUL"] * machine.helium):
        return [4 * y.shape[-1]]
    return []


def _temporary(op: _Operator, word: int) -> int:
    """A kernel describes its tensors while it prepares, and most do so up to twice."""
    size = sum(_described(each, word) for each in (*op.inputs, *op.outputs))
    return size if op.name == _LSTM else 2 * size


def _described(tensor: _Tensor, word: int) -> int:
    return 8 * word + (tensor.scales and 4 * word + 4 * tensor.scales + 4)


def _aligned(size: int) -> int:
    return -(-size // 16) * 16


def _listed(table: Any, name: str) -> Iterator[Any]:
    read: Callable[[int], Any] = getattr(table, name)
    return map(read, range(getattr(table, f"{name}Length")()))


def _graph(model: Any, graph: Any) -> _Graph:
    tensors = [
        _Tensor(
            tuple(_listed(each, "Shape")),
            _ITEM_BYTES.get(each.Type(), 4),
            each.Quantization().ScaleLength() if each.Quantization() else 0,
            bool(model.Buffers(each.Buffer()).DataLength()),
            each.IsVariable(),
        )
        for each in _listed(graph, "Tensors")
    ]

    def ends(table: Any) -> Iterator[list[_Tensor]]:
        return ([tensors[k] for k in _listed(table, s) if k >= 0] for s in ("Inputs", "Outputs"))

    def operator(stored: Any) -> _Operator:
        def options(kind: Any) -> Any:
            (table := kind()).Init(stored.BuiltinOptions().Bytes, stored.BuiltinOptions().Pos)
            return table

        code, (inputs, outputs) = model.OperatorCodes(stored.OpcodeIndex()), ends(stored)
        op = _Operator(tflite.BUILTIN_OPCODE2NAME.get(code.BuiltinCode(), ""), inputs, outputs)
        if op.name in ("WHILE", "IF", "CALL_ONCE"):
            table = options(getattr(tflite, op.name.title().replace("_", "") + "Options"))
            roles = (f"{role}SubgraphIndex" for role in ("Cond", "Body", "Then", "Else", "Init"))
            op.calls = [getattr(table, role)() for role in roles if hasattr(table, role)]
        elif op.name == "VAR_HANDLE":
            op.variable = options(tflite.VarHandleOptions).SharedName()
        return op

    return _Graph(tensors, [*map(operator, _listed(graph, "Operators"))], *ends(graph))
