"""Builds a TFLite subgraph, handing each node to the rule for its op."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from lstmconv import ops
from lstmconv.errors import Problem
from lstmconv.formats.tflite import operators
from lstmconv.formats.tflite.document import ABSENT, Document, Operator, Subgraph, Tensor
from lstmconv.formats.tflite.profile import TfliteProfile
from lstmconv.formats.writing import GraphWriter
from lstmconv.ir import I32, Bindings, Graph, Node, OpTable, TensorType, Value, constant, dims

WriteRule = Callable[[Node[Any], "Writer"], None]
WRITERS = OpTable[WriteRule]()
writes = WRITERS.register
Operand = Value | int | None

_NEED_DISTINCT_INPUTS = ("FULLY_CONNECTED", "CONV_2D", "SELECT_V2")
"""The GPU accelerator aborts the process if one of these reads a tensor twice."""


@dataclass
class Context:
    """What all the subgraphs of one signature share."""

    profile: TfliteProfile
    default_sizes: Bindings
    """Each dynamic axis has this size until the caller resizes it."""
    resizes_state: bool = False
    """Some variable tensor has a dynamic size."""
    is_compiled: bool = False
    """CompiledModel loads the file. Its caller gives each output a buffer, which must stay."""
    document: Document = field(default_factory=Document)
    problems: list[Problem] = field(default_factory=list)
    writers: list[Writer] = field(default_factory=list)


class Writer(GraphWriter[int]):
    size_type = I32
    rules = WRITERS

    def __init__(self, context: Context, name: str) -> None:
        super().__init__(context.problems)
        self.context, self.graph = context, Subgraph(name)
        self.number = len(context.document.subgraphs)
        context.document.subgraphs.append(self.graph)
        context.writers.append(self)
        self.uses: Counter[Value] = Counter()
        self.carried: set[Value] = set()
        """These states live in a recurrent operator's own variables from call to call."""
        self.sized_first: set[Value] = set()
        self._filters: dict[Value, Value] = {}
        self.dynamic_variables: dict[int, TensorType] = {}
        self.makers: dict[int, Operator] = {}
        self.filled: set[dims.Dim] = set()
        """An operator that was written makes the call fail if one of these sizes is 0."""

    def tensor(self, type_: TensorType, stem: str, **fields: Any) -> int:
        shape = type_.shape
        sizes = dict.fromkeys(dims.symbols_in(shape), 1) | dict(self.context.default_sizes)
        self.graph.tensors.append(
            Tensor(
                f"{stem}_{len(self.graph.tensors)}",
                type_.dtype.name.upper(),
                tuple(max(dims.estimate(dim, sizes), 0) for dim in shape),
                () if type_.is_static else tuple(d if isinstance(d, int) else -1 for d in shape),
                quantization=type_.quantization,
                **fields,
            )
        )
        return len(self.graph.tensors) - 1

    def write_constant(self, value: Value) -> int:
        assert value.data is not None
        stem = "weight" if value.data.size > 8 else "constant"
        return self.tensor(value.type, stem, data=value.data if value.data.size else None)

    def declare(self, value: Value) -> int:
        stem = value.producer.op.label if value.producer else "value"
        return self.tensor(value.type, stem.lower().replace(" ", "_"))

    def emit(
        self, name: str, inputs: Sequence[Operand], outputs: Sequence[Value | int], **options: Any
    ) -> Operator:
        read: list[int] = []
        for v in inputs:
            index = ABSENT if v is None else v if isinstance(v, int) else self.ref(v)
            is_fatal = self.context.is_compiled and name in _NEED_DISTINCT_INPUTS and index in read
            if is_fatal and isinstance(v, Value):
                index = self.ref(ops.Reshape(v.shape).unfolded(v))
            read.append(index)
        made = [each if isinstance(each, int) else self.out(each) for each in outputs]
        operator = Operator(
            name, read, made, operators.options_table(name) if options else "", options
        )
        self.graph.operators.append(operator)
        self.makers.update(dict.fromkeys(made, operator))
        return operator

    def begin(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self.graph.inputs = [self.out(value) for value in inputs]
        self.sources = list(inputs)
        self.uses = Counter(Graph(tuple(inputs), tuple(outputs)).uses)

    def end(self, outputs: Sequence[Value | int], passes_inputs: bool = False) -> None:
        """Each output gets a tensor of its own, unless a loop may hand its input back in place."""
        graph = self.graph
        indices = [output if isinstance(output, int) else self.ref(output) for output in outputs]
        for position, (output, index) in enumerate(zip(outputs, indices)):
            in_place = passes_inputs and graph.inputs[position] == index
            # XNNPACK takes a dequantized constant for a weight, and then fails to output it.
            computed = index in self.makers and (
                isinstance(output, int) or not ops.is_constant(output)
            )
            if not in_place and (not computed or index in graph.outputs):
                assert isinstance(output, Value)
                copy = self.tensor(output.type, "copy")
                self.emit("RESHAPE", [index, self.reshape_target(output.shape)], [copy])
                index = copy
            if isinstance(output, Value) and self._needs_fixed_buffer(output, index):
                index = self.emit("CAST", [index], [self.tensor(output.type, "copy")]).outputs[0]
            graph.outputs.append(index)

    def _needs_fixed_buffer(self, output: Value, index: int) -> bool:
        """LiteRT's Python interface cannot return an empty tensor that an operator allocated."""
        if self is not self.context.writers[0]:
            return False
        if self.sizes_first(output):
            self.sized_first.add(output)
            return True  # a delegate would take the FILL for the maker, and let others read that
        is_needed = self.context.is_compiled or dims.may_be_zero(*output.shape)
        maker = self.makers.get(index)
        return bool(is_needed and maker and operators.has_dynamic_output(self.graph, maker))

    def sizes_first(self, output: Value) -> bool:
        """Say whether CompiledModel may learn this output's size too late, unless it is told."""
        may_be_late = self.context.is_compiled and not output.type.is_static
        graph = self.graph
        return may_be_late and any(
            operators.has_dynamic_output(graph, op) for op in graph.operators
        )

    def expands_in_rank_4(self, value: Value) -> bool:
        """The GPU accelerator misplaces integer weights that it dequantizes in rank 2 or 3."""
        stored = value.made_by(ops.Dequantize)
        is_weight = stored and stored.input.data is not None and stored.input.type.quantization
        return bool(self.context.is_compiled and is_weight and value.rank in (2, 3))

    def as_filters(self, weights: Value) -> Value:
        """Return such weights in rank 4, as one value for all their readers."""
        if weights not in self._filters and weights.producer:
            shape = (weights.shape[0], *[1] * (4 - weights.rank), *weights.shape[1:])
            self._filters[weights] = ops.dequantize(ops.reshape(weights.producer.input, shape))
        return self._filters[weights]

    def reshape_target(self, shape: dims.Shape) -> Value:
        one_dynamic = sum(not isinstance(dim, int) for dim in shape) == 1 and 0 not in shape
        return self.vector(-1 if one_dynamic and not isinstance(d, int) else d for d in shape)

    def size_parameters(self, symbols: Sequence[dims.Symbol]) -> list[Value]:
        """Make the scalar inputs that tell a nested graph these sizes."""
        parameters = [Value(TensorType(I32, ())) for _ in symbols]
        self.given_sizes.update(zip(symbols, parameters))
        return parameters


def int32s(numbers: Any) -> Value:
    return constant(numbers, I32)
