"""Run a file on TFLite Micro's reference kernels."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter

from lstmconv.runtimes.micro_arena import CORTEX_M, HOST, Arena
from lstmconv.runtimes.protocol import Array, BaseSession, File

_SPARE_ARENA_BYTES = 1 << 26


class Session(BaseSession):
    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.data = data = Path(file["path"]).read_bytes()
        arena = _SPARE_ARENA_BYTES + 10 * len(data)
        self.interpreter = Interpreter.from_bytes(data, arena_size=arena)
        self.outputs = range(len(file["outputs"]))

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        for index, array in enumerate(arrays):
            self.interpreter.set_input(array, index)
        self.interpreter.invoke()
        return [np.array(self.interpreter.get_output(index)) for index in self.outputs]

    def arena_bytes(self, take_log: Callable[[], str]) -> int | None:
        """An operator that lstmconv does not know may have used more than was worked out."""
        self.interpreter.print_allocations()
        total = re.search(r"allocation total (\d+)", take_log())
        return max(Arena(self.data).size(HOST, CORTEX_M), int(total[1]) if total else 0)
