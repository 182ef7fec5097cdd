"""Chooses the range of an LSTM's 16-bit cell state, where some of its cells grow large.

A wide range loses the small steps of all cells, and a narrow one the past of the large ones. So the
state is followed in each range, beside the true one.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, Array, Model, Node

_LIMITS = 2.0 ** np.arange(4, 13, dtype=F32)
_STEPS = (_LIMITS / 2**15)[:, None, None]
_LARGE = _LIMITS[0] / 2
"""Up to this size, the least range holds a cell with room to spare."""


def saturable_cells(model: Model) -> list[Node[ops.Lstm]]:
    """List the LSTMs whose cell state shows only through tanh, in this call and in the next."""
    graph = model.graph
    state = model.state_pairs.values()
    results = {value for k, value in enumerate(model.output_values) if k not in state}

    def is_unread(node: Node[Any]) -> bool:
        if node not in graph.nodes:
            return not graph.nested_uses[node.outputs[2]]
        start = ops.operands_of(node).c
        while start and (reshape := start.made_by(ops.Reshape)):
            start = reshape.input
        values = [node.outputs[2], *([start] if start and start.data is None else [])]
        for user in (user for value in values for user in graph.users.get(value, [])):
            if user.op.moves_only:
                values += user.outputs
            elif user is not node:
                return False
        return results.isdisjoint(values)

    cells = (node for node in graph.find(ops.Lstm) if node.op.output.kind == "tanh")
    return [n for n in cells if not ops.operands_of(n).has("peephole") and is_unread(n)]


class CellRanges:
    def __init__(self) -> None:
        self._errors = np.zeros(len(_LIMITS))
        self._last: Array | None = None
        self._rounded: Array | None = None
        """This is the state in each range. It is followed from when a cell first grows large."""

    def follow(self, start: Array | None, cells: Sequence[Array], kept: Sequence[Array]) -> None:
        """Take each step's true cell state, and the share of the one before that it kept."""
        last = self._last
        before = np.zeros_like(cells[0]) if start is None else start
        if last is None or last.shape != before.shape or not np.allclose(last, before, 1e-3, 1e-3):
            self._rounded = None
        self._last = cells[-1]
        if self._rounded is None and np.abs(cells).max(initial=0) <= _LARGE:
            return
        rounded = before if self._rounded is None else self._rounded
        for c, share in zip(cells, kept):
            steps = np.round((c + share * (rounded - before)) / _STEPS)
            rounded, before = np.clip(steps, -(2**15), 2**15) * _STEPS, c
            self._errors += np.square(np.tanh(rounded) - np.tanh(c)).sum((1, 2))
        self._rounded = rounded

    def best_limit(self, room: float) -> float:
        """Return the best size to saturate at, or infinity if a range of `room` is as good."""
        whole = min(int(np.searchsorted(_LIMITS, room)), len(_LIMITS) - 1)
        best = int(self._errors[: whole + 1].argmin())
        is_better = 2 * self._errors[best] < self._errors[whole] or room > _LIMITS[-1]
        return float(_LIMITS[best]) if is_better else math.inf
