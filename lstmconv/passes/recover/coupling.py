"""Recovers coupled gates that were written as four gates, for a format that has no CIFG."""

from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Node, Value
from lstmconv.ops.recurrent import FORGET, INPUT, PER_GATE
from lstmconv.passes.recover.substitution import Fusion, recovered


def couple_gates(node: Node[Any]) -> Fusion | None:
    """Drop an input gate that negates the forget gate, since sigmoid(-z) is 1 - sigmoid(z)."""
    if type(node.op) is not ops.Lstm or not node.op.gate.is_symmetric:
        return None
    o = ops.operands_of(node)
    groups: dict[str, Any] = {name: getattr(o, name) for name in PER_GATE if o.has(name)}
    for name, gates in groups.items():
        if not _is_multiple(gates[INPUT], gates[FORGET], 1 if name == "norm" else -1):
            return None
    if ops.is_zero(ops.expanded(groups["weights"][FORGET])):
        return None  # zeros negate one another by chance
    groups = {name: (None, *gates[FORGET:]) for name, gates in groups.items()}
    text = "the input gate is 1 minus the forget gate, so the two are coupled"
    note = recovered(node.place, text)
    return Fusion(dict(zip(node.outputs, node.op.on(replace(o, **groups)))), [note])


def _is_multiple(a: Value | None, b: Value | None, factor: int) -> bool:
    first, second = (ops.known_data(value) if value else None for value in (a, b))
    return first is not None and second is not None and np.array_equal(first, factor * second)
