"""Mapping files to read them, and replacing files so that a failure loses nothing."""

import mmap
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from lstmconv.errors import InvalidModelError, UsageError, WriteError

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class Source:
    """A model's bytes. Weights stay views of them."""

    data: memoryview
    path: Path | None = None
    _sidecars: dict[str, memoryview] = field(default_factory=dict)
    _parsed: dict[object, Any] = field(default_factory=dict)

    def parsed(self, parse: Callable[[memoryview], Parsed]) -> Parsed:
        """A model may be read several times, and is parsed only once. Do not change the result."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self.data)
        return self._parsed[parse]  # type: ignore[no-any-return]

    def sidecar(self, name: str) -> memoryview:
        """The bytes of a file that the model names. It must lie in the model's folder."""
        if name not in self._sidecars:
            self._sidecars[name] = map_sidecar(self.path, name)
        return self._sidecars[name]

    def size(self) -> int:
        """Of the model, and of the files beside it that have been read so far."""
        return len(self.data) + sum(map(len, self._sidecars.values()))


def map_file(path: Path) -> memoryview:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InvalidModelError("this is not a file", at=str(path), hint="name a model file")
        if not status.st_size:
            return memoryview(b"")
        with path.open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or str(error)
        raise InvalidModelError(why.lower(), at=str(path), hint="check the path") from error


def map_sidecar(model: Path | None, name: str) -> memoryview:
    if model is None:
        raise InvalidModelError(
            f"the model's weights are in the file {name!r}", hint="load it by path, not as bytes"
        )
    folder = model.parent
    if "\0" in name or not Path(os.path.realpath(folder / name)).is_relative_to(folder.resolve()):
        raise InvalidModelError(
            f"the weights file {name!r} is outside the model's folder",
            hint="put the file itself, not a link to it, beside the model",
        )
    return map_file(folder / name)


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError) as error:
        raise UsageError("a file is in the way of this folder", at=str(folder)) from error
    except OSError as error:
        raise WriteError(error.strerror or str(error), at=str(folder)) from error


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """An empty folder beside `target`, which is removed afterwards. See `publish`."""
    if not target.parent.is_dir() or target.is_dir():
        why = "this is a folder" if target.is_dir() else "there is no such folder"
        raise UsageError(why, at=str(target), hint="name a file in a folder that exists")
    try:
        folder = Path(tempfile.mkdtemp(prefix=".lstmconv-", dir=target.parent))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        hint = "check the free space and the permissions of the folder"
        raise WriteError(error.strerror or str(error), at=str(target), hint=hint) from error


def publish(staged: Path, target: Path) -> list[Path]:
    """Move `staged` to `target`, and the files beside it likewise: all of them, or none."""
    sidecars = sorted(set(staged.parent.iterdir()) - {staged})
    moves = [(file, target.parent / file.name) for file in sidecars]
    backups = Path(tempfile.mkdtemp(dir=staged.parent))
    try:
        for new, place in moves:
            if place.is_file() or place.is_symlink():
                place.replace(backups / new.name)
            new.replace(place)
        staged.replace(target)
    except BaseException:
        if staged.exists():
            _restore(moves, backups)
        raise
    return [target, *(place for _, place in moves)]


def _restore(moves: list[tuple[Path, Path]], backups: Path) -> None:
    for new, place in moves:
        if os.path.lexists(backups / new.name):
            (backups / new.name).replace(place)
        elif not new.exists():
            place.unlink()
