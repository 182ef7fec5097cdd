"""Holds the outputs of many calls in little memory."""

import bisect
import itertools
import pickle
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import Any

import numpy as np

from lstmconv.errors import WriteError
from lstmconv.ir import Array

_BLOCK_ELEMENTS = 1 << 16
_BYTES_IN_MEMORY = 1 << 20


def _close(file: SpooledTemporaryFile[bytes]) -> None:
    with suppress(OSError):  # a full disk has been reported already
        file.close()


class Outputs(Sequence[list[Array]]):
    """Calls with equal shapes are stacked into blocks, and a temporary file takes all but a few."""

    def __init__(self, calls: Iterable[Sequence[Array]] = ()) -> None:
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, _close, self._file)
        self._offsets: list[int] = []
        self.starts = [0]
        """These are the numbers of each block's first call, and then the number of all calls."""
        block: list[Sequence[Array]] = []
        for call in calls:
            is_full = len(block) * sum(array.size for array in call) >= _BLOCK_ELEMENTS
            if block and (is_full or any(a.shape != b.shape for a, b in zip(call, block[0]))):
                self._store(block)
            block.append(call)
        if block:
            self._store(block)

    def _store(self, block: list[Sequence[Array]]) -> None:
        self._offsets.append(self._file.tell())
        self.starts.append(self.starts[-1] + len(block))
        stacks = [np.array(each) for each in zip(*block)]
        try:
            pickle.dump(stacks, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            why = f"the results of verification do not fit in a temporary file: {error.strerror}"
            raise WriteError(why, hint="free space, or set TMPDIR") from error
        block.clear()

    def _block(self, index: int) -> list[Array]:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)  # type: ignore[no-any-return]

    def blocks(self, output: int) -> Iterator[Array]:
        """Yield one output, with the calls of each block stacked on a new first axis."""
        return (self._block(index)[output] for index in range(len(self._offsets)))

    def __len__(self) -> int:
        return self.starts[-1]

    def __iter__(self) -> Iterator[list[Array]]:
        for index, (start, end) in enumerate(zip(self.starts, self.starts[1:])):
            block = self._block(index)
            yield from ([stack[k, ...] for stack in block] for k in range(end - start))

    def __getitem__(self, call: Any) -> Any:
        if isinstance(call, slice):
            return Outputs(itertools.islice(self, *call.indices(len(self))))
        index = bisect.bisect(self.starts, call := range(len(self))[call]) - 1
        return [stack[call - self.starts[index], ...] for stack in self._block(index)]
