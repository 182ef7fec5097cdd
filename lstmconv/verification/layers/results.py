"""Record inner values on the executor, and measure the error between two layers' results."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from lstmconv.executor import real
from lstmconv.ir import Array, Model, Node, Value
from lstmconv.runtimes.protocol import CallSequence
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.compare.signal import Signal
from lstmconv.verification.runner import Outputs, execute

Watched = dict[Value, list[Array]]
"""Maps a value to its real numbers on each call. Loops and branches are not entered."""


def watch(
    model: Model, sequence: CallSequence, values: Collection[Value]
) -> tuple[Outputs | str, Watched]:
    seen: Watched = defaultdict(list)

    def observe(node: Node[Any], arrays: Sequence[Any], results: Sequence[Array]) -> None:
        for value, array in zip((*node.inputs, *node.outputs), (*arrays, *results)):
            if value and value in values and (value.producer is node or not value.producer):
                seen[value].append(real(array, value.type))

    return execute(model, sequence, observe), seen


def error_of(ours: Sequence[Array], theirs: Sequence[Array]) -> tuple[float, float] | None:
    """Return the largest error and the SNR, in whichever order of their axes fits best."""
    if not ours or len(ours) != len(theirs) or len({each.shape for each in ours}) > 1:
        return None
    a = np.stack(ours).astype(float)
    if any(each.shape != theirs[0].shape or not 0 < each.size == ours[0].size for each in theirs):
        return None
    b = np.stack([each.squeeze() for each in theirs])
    orders = itertools.permutations(range(1, b.ndim)) if b.ndim < 6 else [range(1, b.ndim)]
    transposed = [b.transpose(0, *order) for order in orders]
    fitting = [each for each in transposed if each.shape[1:] == ours[0].squeeze().shape] or [b]
    error = min((distance(a, each.reshape(a.shape)) for each in fitting), key=np.sum)
    channels = a.reshape(-1, *a.shape[1:][-1:])
    signal = Signal.of([channels], (None, *channels.shape[1:]))
    return float(error.max()), signal.snr_db([error])
