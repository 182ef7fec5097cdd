"""Keep variables of dynamic size from overrunning their memory.

LiteRT sizes its variables once for each `AllocateTensors`, having prepared only the operators up
to the first whose output shape it cannot foresee. A variable that a later operator resizes
overruns its memory. So variables are sized first, if need be by an operator of their own.
"""

from dataclasses import replace
from typing import Any

from lstmconv import ops
from lstmconv.formats.tflite.document import Operator
from lstmconv.formats.tflite.operators import has_dynamic_output
from lstmconv.formats.tflite.writer import Writer
from lstmconv.ir import TensorType, constant


def allocate_variables_first(w: Writer, variables: dict[int, TensorType]) -> None:
    graph = w.graph
    others = (op for op in graph.operators if not variables.keys() & op.outputs)
    at_risk = any(has_dynamic_output(graph, op) for op in others)
    first: list[Operator] = []
    for variable, type_ in variables.items():
        writer = w.makers[variable]
        if writer.name == "BROADCAST_TO" and graph.tensors[writer.inputs[0]].data is not None:
            first += _with_ancestors(w, writer)
        elif at_risk:
            if writer.name == "QUANTIZE":  # it only copies, and a delegate might do so too late
                writer.name = "CAST"
            _wait_for(w, variable, writer.inputs[0])
            zero = ops.zeros((), type_.dtype, type_.quantization)
            fill = w.emit("BROADCAST_TO", [zero, w.vector(type_.shape)], [variable])
            first += _with_ancestors(w, fill)
    hoisted = {id(op): op for op in first}
    graph.operators = [*hoisted.values(), *(op for op in graph.operators if id(op) not in hoisted)]


def _with_ancestors(w: Writer, op: Operator) -> list[Operator]:
    makers = (w.makers[index] for index in op.inputs if index in w.makers)
    return [*(each for maker in makers for each in _with_ancestors(w, maker)), op]


def _wait_for(w: Writer, variable: int, start: int) -> None:
    """Tie the recurrent operator's input to `start`.

    The variable gets two writers, and a delegate's partitioner would wait only for the first.
    """
    tensors, operators = w.graph.tensors, w.graph.operators
    place = next(k for k, op in enumerate(operators) if variable in op.inputs)
    reader, known = operators[place], len(operators)
    x, rank = reader.inputs[0], len(tensors[start].shape)

    def temporary(like: int, **changes: Any) -> int:
        tensors.append(replace(tensors[like], name=f"wait_{len(tensors)}", **changes))
        return len(tensors) - 1

    corner = temporary(start, shape=(), signature=(), data=None)
    reader.inputs[0] = temporary(x, data=None)
    bounds = [w.vector([n] * rank) for n in (0, 1, 1)]
    w.emit("STRIDED_SLICE", [start, *bounds], [corner], ShrinkAxisMask=(1 << rank) - 1)
    if tensors[corner].type != tensors[x].type:
        convert = "QUANTIZE" if tensors[x].quantization else "CAST"
        corner = w.emit(convert, [corner], [temporary(x, shape=(), signature=())]).outputs[0]
    w.emit("SELECT_V2", [constant(True), x, corner], [reader.inputs[0]])
    operators[place:] = operators[known:] + operators[place:known]
