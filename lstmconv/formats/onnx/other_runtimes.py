"""Warn about standard ONNX that tract 0.23 or OpenCV 5.1 loads, and silently miscomputes."""

from collections.abc import Callable, Iterator
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.onnx.rules import hybrid
from lstmconv.formats.onnx.rules.recurrent import LENGTHS_INPUT, STRIDES_OPSET, Packed
from lstmconv.hints import Hint, Option
from lstmconv.ir import Graph, Model, Node, OpTable

_LOOP = Hint("; {} avoids that", Option("lstm", "loop"))


def _recurrent_fault(node: Node[Packed], graph: Graph) -> str | None:
    if node.op.is_hybrid:
        standard = Option("without_ops", [hybrid.LSTM])
        return f"{hybrid.LSTM} is its own operator; {standard} gives the standard's"
    if node.op.halves[0].gate_clip:
        return f"tract and OpenCV ignore the clip of {node.op.label}{_LOOP}"
    if node.inputs[LENGTHS_INPUT] and any(graph.uses[state] for state in node.outputs[1:]):
        return f"OpenCV ignores sequence_lens for the final state of {node.op.label}{_LOOP}"
    return None


def _quantized_fault(reader: str) -> Callable[[Node[Any], Graph], str | None]:
    def fault(node: Node[Any], graph: Graph) -> str | None:
        readers = graph.users.get(node.output, [])
        rounded = any(isinstance(each.op, ops.Quantize) for each in readers)
        if rounded and any(value.made_by(ops.Dequantize) for value in node.operands):
            return f"{reader} miscomputes a quantized {node.op.label}"
        return None

    return fault


def _mean_fault(node: Node[ops.Reduce], graph: Graph) -> str | None:
    return None if node.input.type.is_float else "OpenCV rounds a mean of integers wrongly"


def _cast_fault(node: Node[ops.Cast], graph: Graph) -> str | None:
    before, after = node.input.dtype, node.output.dtype
    narrows = {before.kind, after.kind} <= {"i", "u"} and after.itemsize < min(before.itemsize, 4)
    return f"OpenCV saturates a cast to {after} that should wrap around" if narrows else None


_FAULTS = OpTable[Callable[[Node[Any], Graph], str | None]].of(
    ([Packed], _recurrent_fault),
    ([ops.Softmax], _quantized_fault("tract")),
    (ops.Binary.variants("sub div pow maximum minimum prelu"), _quantized_fault("OpenCV")),
    (ops.Reduce.variants("mean"), _mean_fault),
    ([ops.Cast], _cast_fault),
)


def _faults(graph: Graph, opset: int) -> Iterator[str]:
    for node in graph.nodes:
        if (find := _FAULTS.find(node.op)) and (fault := find(node, graph)):
            yield fault
        if opset < STRIDES_OPSET and isinstance(node.op, Packed) and node.op.halves[0].reverse:
            newer = Option("opset", STRIDES_OPSET)
            yield f"tract runs a backward {node.op.label} forwards; {newer} avoids that"


def note_faults(model: Model, opset: int, diagnostics: Diagnostics) -> None:
    for graph in model.graph.with_nested():
        for fault in _faults(graph, opset):
            diagnostics.note("runtime-needed", f"onnxruntime runs this file, but {fault}")
