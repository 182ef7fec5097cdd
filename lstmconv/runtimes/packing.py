"""Packs buffers into one block by their lifetimes, as TFLite Micro's greedy planner does."""

from collections.abc import Sequence

import numpy as np


def pack(buffers: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Return each buffer's offset, and the block's size. A buffer is (size, first use, last use).

    From the largest on, each goes into the first gap among those that live beside it.
    """
    sizes, firsts, lasts = np.array(buffers, np.int64).reshape(-1, 3).T
    offsets, is_placed = np.zeros_like(sizes), np.zeros(len(sizes), bool)
    for k in np.argsort(-sizes, kind="stable"):
        beside = is_placed & (firsts <= lasts[k]) & (lasts >= firsts[k])
        for start, taken in sorted(zip(offsets[beside].tolist(), sizes[beside].tolist())):
            if start - offsets[k] >= sizes[k]:
                break
            offsets[k] = max(offsets[k], start + taken)
        is_placed[k] = True
    return offsets.tolist(), int((offsets + sizes).max(initial=0))
