"""Copy the operations that lstmconv does not know from NNAPI to NNAPI unchanged."""

from dataclasses import dataclass

import numpy as np

from lstmconv.formats.nnapi.document import Operand, Operation
from lstmconv.formats.nnapi.writer import Writer, writes
from lstmconv.ir import Node
from lstmconv.ops import Opaque


@dataclass(frozen=True, kw_only=True)
class NnapiOperation(Opaque):
    operands: tuple[Operand | None, ...]
    """This holds its constants, and None in the place of each of the node's inputs."""

    @property
    def settings(self) -> object:
        return self.kind, [each and np.asarray(each.data).tolist() for each in self.operands]


@writes(NnapiOperation)
def write_unchanged(node: Node[NnapiOperation], w: Writer) -> None:
    computed = map(w.tensor, node.operands)
    inputs = [operand or next(computed) for operand in node.op.operands]
    outputs = list(map(w.result, node.outputs))
    w.builder.operations.append(Operation(node.op.kind, inputs, outputs, node.place))
