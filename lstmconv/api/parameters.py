"""A recurrent layer's parameters, as real numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from lstmconv import ops
from lstmconv.ir import Array, Node, Value
from lstmconv.ops import Operands, Recurrent
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.ops.recurrent import PER_GATE
from lstmconv.passes.quantize.qdq import real_operands


@dataclass(frozen=True, kw_only=True, eq=False)
class Parameters:
    """Read-only arrays, named and shaped as in `Cell`. Each mapping has the gates that exist.

    An LSTM's gates are input, forget, cell and output, a GRU's are update, reset and candidate,
    and an RNN's is named only.
    """

    weights: Mapping[str, Array]
    recurrent: Mapping[str, Array]
    bias: Mapping[str, Array]
    peephole: Mapping[str, Array]
    norm: Mapping[str, Array]
    aux_weights: Mapping[str, Array]
    projection: Array | None
    projection_bias: Array | None
    reset_bias: Array | None
    """This is the part of a GRU's candidate bias that the reset gate multiplies."""


@dataclass(frozen=True)
class StoredParameters:
    """Holds a layer's parameters as the file has them, with no tie to the rest of the graph."""

    op: Recurrent
    operands: Operands[Value]

    @classmethod
    def of(cls, node: Node[Recurrent]) -> "StoredParameters | None":
        """Return None if any parameter is computed at run time."""
        o = replace(ops.operands_of(node), aux=None, h=None, c=None, lengths=None)
        if not all(ops.is_constant(value) for value in o.flat()[1:] if value):
            return None
        # Only the input's scale is needed, and its sizes may refer to the graph.
        return cls(node.op, replace(o, x=Value(replace(o.x.type, shape=()))))

    def read(self) -> Parameters:
        op, o = self.op, self.operands
        real = real_operands(op, o) if isinstance(op, IntegerLstm) else o

        def named(name: str) -> Any:
            given = getattr(real, name)
            if name not in PER_GATE:
                return given and _read_only(given)
            return {gate: _read_only(value) for gate, value in zip(op.gates, given) if value}

        return Parameters(**{each.name: named(each.name) for each in fields(Parameters)})


def _read_only(value: Value) -> Array:
    data = ops.known_data(value)
    assert data is not None
    view = data.view()
    view.flags.writeable = False
    return view
