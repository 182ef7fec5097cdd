"""Large files are mapped, and unmapped again as soon as nothing needs them.

Windows neither moves nor removes a mapped file. A map lasts as long as any view of it, and views
linger in two places: graphs, which are cycles that wait for the collector, and tracebacks.
"""

import functools
import gc
import mmap
import os
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from typing import ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from lstmconv.errors import Error

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

MAPPED_BYTES = 1 << 24
"""A smaller file is read instead, which costs less than the collection that would unmap it."""
_maps: WeakKeyDictionary[mmap.mmap, Path] = WeakKeyDictionary()


def contents(path: Path) -> memoryview:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size < MAPPED_BYTES:
            return memoryview(file.read())
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    _maps[mapped] = path.resolve()
    return memoryview(mapped)


def is_mapped(paths: Collection[Path]) -> bool:
    """Say whether any of these files is mapped. The paths are resolved ones."""
    return any(path in paths for path in _maps.copy().values())


def release(paths: Collection[Path]) -> None:
    """Unmap those of these files that only garbage still has views of."""
    if is_mapped(paths):
        gc.collect()


def releasing(call: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """However `call` ends, it leaves nothing mapped that its result does not need."""

    @functools.wraps(call)
    def released(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        before, callers = _maps.copy(), sys.exception()

        def has_mapped() -> bool:
            return any(each not in before for each in _maps.copy())

        try:
            return call(*arguments, **keywords)
        except BaseException as error:
            if has_mapped():
                _drop_frames(error, callers)
            raise
        finally:
            if has_mapped():
                gc.collect()

    return released


def _drop_frames(error: BaseException | None, callers: BaseException | None) -> None:
    """What is not one of our own errors keeps its traceback, as text."""
    while error is not None and error is not callers:
        if not isinstance(error, Error):
            error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        error = error.with_traceback(None).__context__
