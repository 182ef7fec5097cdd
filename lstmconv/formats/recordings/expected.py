"""Lines up a table or audio of expected outputs with the calls that the inputs make."""

import math
from collections.abc import Sequence

import numpy as np

from lstmconv.errors import UsageError
from lstmconv.formats.recordings.windows import Cut
from lstmconv.ir import Array

Sizes = tuple[int, ...]


def by_call(values: Array, shapes: Sequence[Sizes]) -> list[Array]:
    """The rows hold the outputs of one call after another, which have these shapes."""
    sizes = [*map(math.prod, shapes)]
    if values.size != sum(sizes):
        raise _misfit(values, f"the inputs make {len(sizes):,} calls", shapes[0])
    parts = np.split(values.ravel(), np.cumsum(sizes)[:-1])
    return [_shaped(x[None], shape, values.shape[1]) for x, shape in zip(parts, shapes)]


def by_window(
    values: Array, cuts: Sequence[Cut], shapes: Sequence[Sizes], batch_size: int
) -> list[Array]:
    """The rows hold one window's outputs after another's, or stand beside the inputs' rows.

    In the second case, a window's outputs end on its last row. Each cut has one of the shapes.
    """
    width, sizes = values.shape[1], [math.prod(shape) // batch_size for shape in shapes]
    totals = [each.count * size for each, size in zip(cuts, sizes)]
    rows = [each.recording.rows for each in cuts]
    fits_rows = all(not size % width and size <= c.length * width for c, size in zip(cuts, sizes))
    if values.size == sum(totals):
        parts = np.split(values.ravel(), np.cumsum(totals)[:-1])
        windows = [part.reshape(each.count, -1) for each, part in zip(cuts, parts)]
    elif len(values) == sum(rows) and fits_rows:
        parts = np.split(values, np.cumsum(rows)[:-1])
        windows = [c.windows(x)[:, -size // width :] for c, x, size in zip(cuts, parts, sizes)]
    else:
        count = sum(each.count for each in cuts)
        raise _misfit(values, f"the inputs' {sum(rows):,} rows make {count:,} windows", shapes[0])
    runs = [(x[run], s) for each, x, s in zip(cuts, windows, shapes) for run in each.runs]
    if batch_size > 1:  # a call may take windows of several files
        runs = [(np.concatenate([x for x, _ in runs]), shapes[0])]
    return [_shaped(x, shape, width) for x, shape in runs]


def used_windows(cuts: Sequence[Cut]) -> Array:
    """Return the positions of the windows that are used, among those of all the files."""
    starts = np.cumsum([0, *(each.count for each in cuts)])
    return np.concatenate([start + run for each, start in zip(cuts, starts) for run in each.runs])


def _shaped(values: Array, shape: Sizes, width: int) -> Array:
    """An output may have its columns before its steps."""
    long = [size for size in shape if size != 1]
    if len(long) == 2 and long[0] == width != long[1]:
        values = values.reshape(-1, long[1], width).swapaxes(1, 2)
    return values.reshape(-1, *shape)


def _misfit(values: Array, inputs: str, shape: Sizes) -> UsageError:
    rows, width = values.shape
    why = f"it has {rows:,} rows of {width}, and {inputs}, whose output has shape {list(shape)}"
    return UsageError(why, hint="a row for each window, or for each row of the inputs")
