"""Sequences of tensors. Elements of one type are stacked along the first axis of a tensor."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from lstmconv import ops
from lstmconv.errors import Problem, UnsupportedError, require
from lstmconv.formats.onnx.reader import Scope, SourceNode, reads
from lstmconv.formats.onnx.tensors import text
from lstmconv.ir import I64, Op, TensorType, Value, dims, sizes
from lstmconv.ops import Gather, Loop
from lstmconv.passes.legalize.decompositions.control import join_rows

EMPTY = ops.zeros([0], I64)
_TAKE_RAGGED = {
    "SequenceAt",
    "SequenceLength",
    "ConcatFromSequence",
    "SequenceInsert",
    "SequenceErase",
}


@dataclass(frozen=True)
class _Ragged(Op):
    """Holds elements that differ in shape, until the rules below take them out again."""

    folds = False

    def infer(self, *elements: TensorType) -> TensorType:
        return elements[0].with_shape([len(elements)])


def _sequence(node: SourceNode, elements: Sequence[Value]) -> Value:
    if len({element.type for element in elements}) < 2:
        return ops.stack(elements) if elements else EMPTY
    if not _TAKE_RAGGED.issuperset(node.readers):
        why = "a sequence whose elements differ in shape cannot be passed on whole"
        raise UnsupportedError(why)
    return _Ragged()(*elements)


def _elements(sequence: Value) -> list[Value]:
    if ragged := sequence.made_by(_Ragged):
        return ragged.operands
    require(sequence.rank, f"{sequence.type} is not a sequence")
    if not isinstance(count := sequence.shape[0], int):
        raise UnsupportedError("this needs a sequence of a fixed length")
    return [ops.pick(sequence, 0, k) for k in range(count)]


def refuse_as_outputs(graph: onnx.GraphProto, scope: Scope) -> None:
    for info in graph.output:
        kind = info.type.WhichOneof("value") or "tensor_type"
        if kind != "tensor_type" and info.name in scope.context.name_graph.outputs.values():
            why = f"an output must be a tensor, and this is a {kind.removesuffix('_type')}"
            at = f"output {text(info.name)!r}"
            scope.context.problems.append(Problem(why, at, "export it stacked"))
            scope.names[info.name] = None


@reads("SequenceEmpty")
def read_empty_sequence(node: SourceNode) -> Value:
    return EMPTY


@reads("SequenceConstruct")
def read_sequence(node: SourceNode) -> Value:
    return _sequence(node, node.inputs)


@reads("SequenceInsert")
def read_insertion(node: SourceNode) -> Value:
    sequence, element = node.input(0), node.input(1)
    pairs = zip(sequence.shape[1:], element.shape)
    agree = all(a == b or not dims.is_static((a, b)) for a, b in pairs)
    alike = sequence.rank == element.rank + 1 and agree
    if alike and not node.optional(2) and not sequence.made_by(_Ragged) and sequence is not EMPTY:
        return ops.concat([sequence, ops.unsqueeze(element, 0)], 0)
    elements = _elements(sequence)
    elements.insert(node.integer_at(2) if node.optional(2) else len(elements), element)
    return _sequence(node, elements)


@reads("SequenceErase")
def read_erasure(node: SourceNode) -> Value:
    elements = _elements(node.input())
    del elements[ops.axis_of(node.integer_at(1) if node.optional(1) else -1, len(elements))]
    return _sequence(node, elements)


@reads("SplitToSequence")
def read_split_to_sequence(node: SourceNode) -> Value:
    x, parts = node.input(), node.optional(1)
    axis = node.axis(x.rank, 0)
    if not parts or ops.uniform_value(parts) == 1:
        steps = ops.move_axis(x, axis, 0)
        return ops.unsqueeze(steps, axis + 1) if parts or node.integer("keepdims", 1) else steps
    if parts.rank:
        return _sequence(node, ops.split(x, axis, node.sizes(1)))
    size, extent = node.integer_at(1), x.shape[axis]
    require(size > 0, f"{size} is not a size")
    if not isinstance(extent, int):
        hint = node.context.hint_to_fix(sizes(extent))
        raise UnsupportedError("the number of parts is known only at run time", hint=hint)
    counts = [min(size, extent - at) for at in range(0, extent, size)]
    return _sequence(node, ops.split(x, axis, counts))


@reads("SequenceAt")
def read_element(node: SourceNode) -> Value:
    if ragged := node.input().made_by(_Ragged):
        return ragged.operands[ops.axis_of(node.integer_at(1), len(ragged.operands))]
    return Gather(0, wraps=True)(node.input(0), ops.reshape(node.input(1), ()))


@reads("SequenceLength")
def read_length(node: SourceNode) -> Value:
    return sizes(node.input().shape[ops.axis_of(0, node.input().rank)])


@reads("ConcatFromSequence")
def read_joined_sequence(node: SourceNode) -> Value:
    sequence, stacks = node.input(), node.integer("new_axis", 0)
    if ragged := sequence.made_by(_Ragged):
        return (ops.stack if stacks else ops.concat)(ragged.operands, node.integer("axis"))
    axis, loop = node.axis(sequence.rank - (not stacks)), sequence.made_by(Loop)
    if loop and not stacks and [s.definition.axis for s in sequence.defines][-1:] == [axis + 1]:
        return join_rows(loop, {sequence: axis})[loop.outputs.index(sequence)]
    x = ops.move_axis(sequence, 0, axis)
    return x if stacks else ops.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))
