"""Products with a constant matrix, whose weights are laid out for the kernels."""

from collections.abc import Iterator

import numpy as np

from lstmconv.formats.c.lowering.primitives import MatrixProduct
from lstmconv.formats.c.rules.elementwise import rescale_template
from lstmconv.formats.c.tensors import Formula, Tensor, View
from lstmconv.formats.c.writer import Writer, writes
from lstmconv.ir import I32, Array, Dim, Node

_TILE = 512
"""Sums that are narrowed afterwards are kept for this many rows at a time. Blocks divide it."""


@writes(MatrixProduct)
def write_product(
    node: Node[MatrixProduct], w: Writer, x: Tensor, start: Tensor, *_: object
) -> Tensor:
    op, (_x, bias, weights, *factors) = node.op, node.operands
    assert weights.data is not None
    rows, is_integer = len(weights.data), x.dtype.kind != "f"
    tile = _TILE if op.finish else rows
    layout = _in_blocks_of_4 if is_integer else _in_blocks_of_8
    parts = [
        (columns, w.table(layout(weights.data[:, columns]), "weights"))
        for columns in op.column_groups(weights.data.shape[1], x.dtype)
    ]
    listed = (np.asarray(each.data) for each in factors)
    scales = [w.table(_padded(each) if is_integer else each, "scales") for each in listed]
    kernel = "integers" if is_integer else "floats_by_int8" if factors else "floats"
    if bias.data is not None and bias.rank == 1:
        y, first = w.result(node), w.table(bias.data, "bias")
    else:
        assert not op.finish
        y, first = w.copy(start.broadcast(node.output.type.static_shape), "sums"), None

    def multiply(sums: View, row: Dim, inputs: View) -> None:
        before = first.narrowed(0, row, sums.size) if first else sums
        for columns, matrix in parts:
            count = columns.stop - columns.start
            arrays = [sums, before, matrix.narrowed(0, row * count, sums.size * count)]
            arrays += [*(each.narrowed(0, row, sums.size) for each in scales)]
            arrays += [inputs.narrowed(0, columns.start, count)]
            slots = "".join(f"{{{k}}}, " for k in range(len(arrays)))
            w.line(f"multiply_{kernel}({slots}{sums.size}, {count});", *arrays, writes=[sums])
            before = sums

    with w.positions(y.shape[:-1]) as at:
        inputs = w.contiguous(x.at(*at))
        for row, count in _tiles(w, rows, tile):
            result = y.at(*at).narrowed(0, row, count)
            sums = w.scratch((count,), I32, "sums") if op.finish else result
            multiply(sums, row, inputs)
            if op.finish:
                w.assign(result, Formula((count,), y.dtype, rescale_template(op.finish), (sums,)))
    return y


def _tiles(w: Writer, rows: int, tile: int) -> Iterator[tuple[Dim, int]]:
    """Yield the first row and the size of the whole tiles, inside a loop, and then of the rest."""
    whole, rest = divmod(rows, tile)
    if whole:
        with w.repeat(whole) as k:
            yield k * tile, tile
    if rest:
        yield whole * tile, rest


def _in_blocks_of_8(matrix: Array) -> Array:
    whole = len(matrix) // 8 * 8
    blocks = matrix[:whole].reshape(-1, 8, matrix.shape[1]).swapaxes(1, 2)
    return np.concatenate([blocks, matrix[whole:]], axis=None)


def _in_blocks_of_4(matrix: Array) -> Array:
    blocks = _padded(matrix).reshape(-1, 4, matrix.shape[1])
    count, paired = len(blocks), matrix.shape[1] // 2 * 2
    pairs = blocks[..., :paired].reshape(count, 2, 2, paired // 2, 2).transpose(0, 3, 1, 4, 2)
    odd = blocks[..., paired:].reshape(count, 4 * (matrix.shape[1] - paired))
    return np.concatenate([pairs.reshape(count, 4 * paired), odd], axis=1).ravel()


def _padded(rows: Array) -> Array:
    return np.pad(rows, [(0, -len(rows) % 4), *[(0, 0)] * (rows.ndim - 1)])
