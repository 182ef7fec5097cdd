"""Copy the operators that lstmconv does not know from TFLite to TFLite unchanged."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lstmconv.formats.reading import Declared
from lstmconv.formats.tflite.document import ABSENT, Operator
from lstmconv.formats.tflite.reader import SourceNode, declared_type
from lstmconv.formats.tflite.writer import Writer, writes
from lstmconv.ir import Node, Value
from lstmconv.ir.types import ELEMENT_NAMES
from lstmconv.ops import Opaque


@dataclass(frozen=True, kw_only=True)
class TfliteOperator(Opaque):
    operator: Operator = field(compare=False)

    @property
    def settings(self) -> object:
        given = self.operator.options | {"": self.operator.custom_options}
        return self.kind, {key: np.asarray(each).tolist() for key, each in given.items()}


class MainNode(SourceNode):
    def declared(self) -> list[Declared]:
        return [declared_type(self.tensor(index)) for index in self.operator.outputs]

    def opaque(self, op: Opaque) -> Sequence[Value] | None:
        operator = self.operator
        tensors = [self.tensor(index) for index in operator.inputs if index != ABSENT]
        is_plain = all(t.type.lower() in ELEMENT_NAMES and not t.is_variable for t in tensors)
        if not (operator.is_whole and is_plain) or operator.subgraphs or operator.intermediates:
            return None
        inputs = list(map(self.stored, range(self.input_count)))
        return TfliteOperator(**vars(op), operator=operator).on(inputs)


@writes(TfliteOperator)
def write_unchanged(node: Node[TfliteOperator], w: Writer) -> None:
    written = w.emit(node.op.kind, node.inputs, node.outputs)
    original = replace(node.op.operator, inputs=written.inputs, outputs=written.outputs)
    vars(written).update(vars(original))
