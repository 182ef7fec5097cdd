"""Applies any mask to a recurrent op: kept steps move to the front, and the results move back."""

from lstmconv import ops
from lstmconv.ir import I32, Value, sizes
from lstmconv.ops.indexing import positions


class Packing:
    def __init__(self, kept: Value) -> None:
        """`kept` has a flag for each step and row. Sequences are time major."""
        self._kept = kept
        self._counts = ops.cumsum(ops.cast(kept, I32), 0, exclusive=False, backwards=False)
        self.lengths = ops.pick(self._counts, 0, kept.shape[0] - 1)

    def packed(self, x: Value) -> Value:
        """Reorder each row so that its kept steps come first."""
        steps = positions(self._kept.shape, 0)
        behind = ops.add(ops.sub(steps, self._counts), self.lengths)
        places = ops.where(self._kept, ops.sub(self._counts, 1), behind)
        sources, targets = (ops.reshape(self._rows(each), [-1]) for each in (steps, places))
        order = ops.Scatter()(sources, targets, sources)
        return _rows_at(x, ops.reshape(order, self._kept.shape))

    def forward_filled(self, y: Value, initial: Value) -> Value:
        """Give each step the result of the last kept step, or `initial` before the first."""
        return _rows_at(ops.concat([ops.unsqueeze(initial, 0), y], 0), self._rows(self._counts))

    def unpacked(self, y: Value) -> Value:
        """Move the results back to their own steps, with zeros on the skipped steps."""
        earlier = ops.maximum(ops.sub(self._counts, 1), 0)
        return ops.where(ops.unsqueeze(self._kept, 2), _rows_at(y, self._rows(earlier)), 0)

    def _rows(self, steps: Value) -> Value:
        """Return the index of these steps of each row, once steps and rows are one axis."""
        shape = self._kept.shape
        return ops.add(ops.mul(steps, sizes(shape[1], I32)), positions(shape, 1))


def _rows_at(x: Value, rows: Value) -> Value:
    return ops.Gather(0)(ops.reshape(x, (x.shape[0] * x.shape[1], x.shape[2])), rows)
