"""The right answers for a user's samples."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from lstmconv.errors import UsageError
from lstmconv.ir import Array


@dataclass(frozen=True)
class Labels:
    batches: Sequence[Array]
    """Each has a label for each sample of its batch, or a single one for the batch's end."""
    classes: tuple[str, ...] = ()
    """The labels were text, and are now positions among these names."""
    by_row: bool = False
    """A sample has [rows, columns] of labels. The last row serves a model with one answer."""

    @classmethod
    def of(
        cls, batches: Sequence[Array], metadata: Mapping[str, str], by_row: bool = False
    ) -> "Labels":
        """Names are numbered as the model's metadata lists them, or else in sorted order."""
        if all(each.dtype.kind in "biuf" for each in batches):
            if not all(np.isfinite(each).all() for each in batches):
                raise UsageError("a label is not a finite number", hint="leave that sample out")
            return cls(batches, by_row=by_row)
        texts = [each.astype(str) for each in batches]
        names = sorted({str(name) for each in texts for name in np.unique(each)})
        if all(name.isdecimal() for name in names):
            return cls([each.astype(int) for each in texts], by_row=by_row)
        lists = (each for each in map(_listed, metadata.values()) if set(names) <= set(each))
        classes = next(lists, names)
        numbers = np.array([*map(classes.index, names)])
        return cls([numbers[np.searchsorted(names, x)] for x in texts], tuple(classes), by_row)


def _listed(text: str) -> list[str]:
    with suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(text), list):
            return [*map(str, items)]
    return [name.strip() for name in re.split("[,\n]", text.strip())]


def split_labels(labels: Array, counts: Sequence[int], carries: bool) -> list[Array]:
    """Share labels out among batches with so many samples each."""
    total = sum(counts)
    if labels.ndim == 0 or (total == 1 and len(labels) != 1):
        labels = labels[None]
    elif labels.ndim > 1 and len(labels) != total == len(labels) * labels.shape[1]:
        labels = labels.reshape(total, *labels.shape[2:])
    if len(labels) == total:
        return np.split(labels, np.cumsum(counts)[:-1])
    if carries and len(labels) == len(counts):
        return np.split(labels, len(counts))
    why = f"there are {len(labels):,} labels for {total:,} samples"
    raise UsageError(why, hint="a label for each sample, along the first axis")
