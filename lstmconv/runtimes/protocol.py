"""Define the messages between lstmconv and a runtime's process. They are pickled plain data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MAX_RESULT_SIZE = 1 << 24
"""An output with more elements is compared on a sample of them."""


class CallSequence(TypedDict):
    """Calls to make in order, each with an array for every input."""

    calls: Sequence[Sequence[Array]]
    feedback: Mapping[int, int]
    """After the first call, these inputs take these outputs of the call before."""
    resets: int
    """Hidden state is reset before this many of the first calls."""


class File(TypedDict):
    """A model file, with what lstmconv read of its inputs and outputs."""

    path: str
    folder: str
    """The folder that holds the model's external weight files."""
    signature: str | None
    inputs: Sequence[str]
    outputs: Sequence[str]
    output_types: NotRequired[Sequence[tuple[str, Sequence[int]]]]
    """The element type and the shape of each output, if all sizes are fixed."""
    max_output_sizes: Sequence[int]
    """The most elements that each output will have, if the data decides that, and otherwise 0."""
    constants: Mapping[str, Any]
    """Values for the file's inputs that are not in `inputs`."""
    precise: NotRequired[bool]
    """The runtime must use its slower integer kernels, as the usual ones are noisy."""


class Request(TypedDict):
    file: File
    sequences: Sequence[CallSequence]
    timed: bool
    deadline: float


class Reply(TypedDict):
    """This comes last. Before it, each call of each sequence has a message with its outputs.

    A text ends each sequence. It says why the runtime failed, or is empty.
    """

    refusal: str
    """Why the file did not load, if it did not."""
    arena_bytes: NotRequired[int | None]
    seconds: NotRequired[float]


class BaseSession:
    """A file, loaded on one runtime."""

    def __init__(self, file: File) -> None:
        self.file = file

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        raise NotImplementedError

    def arena_bytes(self, take_log: Callable[[], str]) -> int | None:
        """Return the memory reserved for tensors, if the runtime reports it."""
        return None


def run_calls(
    sequence: CallSequence,
    session: Callable[[Sequence[Array]], Sequence[Array]],
    reset: Callable[[], object],
) -> Iterator[list[Array]]:
    last: Sequence[Array] = ()
    for number, given in enumerate(sequence["calls"]):
        if number < sequence["resets"]:
            reset()
        arrays = list(given)
        for place, output in sequence["feedback"].items() if number else ():
            arrays[place] = last[output].reshape(arrays[place].shape)
        last = session(arrays)
        yield list(map(_subsampled, last))


def _subsampled(array: Array) -> Array:
    """Subsample a huge array evenly along its longest axis, always keeping the last position."""
    if array.size <= MAX_RESULT_SIZE:
        return array
    axis, stride = int(np.argmax(array.shape)), -(-array.size // MAX_RESULT_SIZE)
    return np.take(array, range(array.shape[axis] - 1, -1, -stride)[::-1], axis)


def constant_input(value: Any, dtype: Any, shape: Sequence[Any]) -> Array:
    """Shape a constant for an input. Any size that is not a positive number is dynamic."""
    array = np.asarray(value, dtype)
    sizes = [int(n) if isinstance(n, int | np.integer) and n > 0 else -1 for n in shape]
    if array.size == 1:
        return np.full([abs(n) for n in sizes], array.item(), dtype)
    return array if array.ndim == len(sizes) else array.reshape(sizes)
