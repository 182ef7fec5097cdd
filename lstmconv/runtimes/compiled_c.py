"""Build standalone C with this machine's compiler, and call it."""

import ctypes
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from lstmconv.runtimes.catalog import NO_COMPILER
from lstmconv.runtimes.protocol import Array, BaseSession, File

_FLAGS = ("-xc", "-std=c99", "-O1", "-fPIC", "-shared")
_ENTRY = """\
{header}
const unsigned long long context_bytes = sizeof({name}_context);
"""


def _build(compiler: Sequence[str], entry: str, *sources: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="lstmconv-", ignore_cleanup_errors=True) as folder:
        main, library = Path(folder, "entry.c"), Path(folder, "model.so")
        main.write_text(entry, "utf-8")
        command = [*compiler, *_FLAGS, *map(str, (main, *sources, "-lm", "-o", library))]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            raise ChildProcessError(
                f"{compiler[0]} failed: {done.stderr.decode(errors='replace')[:400]}"
            )
        return ctypes.CDLL(str(library))


@lru_cache(maxsize=1)
def _compiler() -> list[str]:
    """In a firmware build, $CC may make code for another machine, so each compiler is tried."""
    for command in filter(None, (os.environ.get("CC", "").strip(), "cc", "gcc", "clang")):
        with suppress(OSError, ValueError):
            _build(words := shlex.split(command, posix=os.name != "nt"), "#include <math.h>\n")
            return words
    raise OSError(NO_COMPILER)


@lru_cache(maxsize=1)
def _library(source: Path, modified: int) -> tuple[ctypes.CDLL, str]:
    """Return the built code and the prefix of its names. A file is built again once `modified`."""
    header = source.with_suffix(".h").read_text("utf-8")
    name = re.findall(r"^void (\w+)_reset\(", header, re.MULTILINE)[0]
    return _build(_compiler(), _ENTRY.format(header=header, name=name), source), name


class Session(BaseSession):
    def __init__(self, file: File) -> None:
        super().__init__(file)
        source = Path(file["path"])
        library, name = _library(source, source.stat().st_mtime_ns)
        size = ctypes.c_ulonglong.in_dll(library, "context_bytes").value
        # Code that read memory before writing it would find NaN here, and not zeros.
        self._context = np.full(size // 8 + 1, -1, np.int64)
        self._run = library[f"{name}_run"]
        library[f"{name}_reset"](_address(self._context))

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        inputs = [np.ascontiguousarray(array) for array in arrays]
        outputs = [np.zeros(shape, dtype) for dtype, shape in self.file["output_types"]]
        if self._run(*map(_address, (self._context, *inputs, *outputs))):
            raise ValueError("the call failed, as an index or a length is outside its range")
        return outputs


def _address(array: Array) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)
