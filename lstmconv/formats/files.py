"""Reads a model's files."""

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from lstmconv.errors import InvalidModelError
from lstmconv.formats import mapping

Parsed = TypeVar("Parsed")

END_MARK = b"written by lstmconv"
"""Files of weights and of arrays end in this, so that a later command may replace them."""
# On Windows, 0o700 shuts other users out of the folder's files, wherever they are moved later.
_FOLDER_MODE = 0o777 if os.name == "nt" else 0o700


@dataclass(frozen=True)
class Source:
    """A model's bytes. Weights stay views of them."""

    data: memoryview
    path: Path | None = None
    _stamps: dict[Path, object] = field(default_factory=dict)
    """These tell whether each file has changed since it was read. The keys are real paths."""
    _sidecars: dict[str, memoryview] = field(default_factory=dict)
    _parsed: dict[object, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(_read(path), path, {real_path(path): _stamp(path)})

    def parsed(self, parse: Callable[[memoryview], Parsed]) -> Parsed:
        """A model may be read several times, and is parsed only once. Do not change the result."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self.data)
        return self._parsed[parse]  # type: ignore[no-any-return]

    def sidecar(self, name: str) -> memoryview:
        """Read a file that the model names. It must lie in the model's folder."""
        if name not in self._sidecars:
            path = _sidecar_path(self.path, name)
            self._sidecars[name] = _read(path)
            self._stamps[real_path(path)] = _stamp(path)
        return self._sidecars[name]

    def size(self) -> int:
        """Count the bytes of the model, and of the files beside it that have been read so far."""
        return len(self.data) + sum(map(len, self._sidecars.values()))

    def files(self) -> list[Path]:
        """List the real paths of the files that have been read so far."""
        return list(self._stamps)

    def in_memory(self) -> Self:
        """Return a copy that has no view of any file."""
        sidecars = {name: memoryview(bytes(data)) for name, data in self._sidecars.items()}
        return type(self)(memoryview(bytes(self.data)), self.path, dict(self._stamps), sidecars)

    def on_disk(self, scratch: Path, suffix: str) -> Path:
        """Give a runtime a file with this model: its own if that will do, or a copy in `scratch`.

        A loaded model may outlive its files, and onnxruntime refuses weights behind some links.
        """
        if self.path:
            beside = [self.path.parent / name for name in self._sidecars]
            same = all(
                _stamp(p) == self._stamps.get(real_path(p), ()) for p in (self.path, *beside)
            )
            if same and all(_is_inside(path, self.path.parent) for path in beside):
                return self.path
        copy = new_folder(scratch) / (self.path.name if self.path else f"model{suffix}")
        for name, data in {copy.name: self.data, **self._sidecars}.items():
            if _is_inside(path := copy.parent / name, copy.parent):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
        return copy


def _read(path: Path) -> memoryview:
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InvalidModelError("this is not a file", at=str(path), hint="name a model file")
        return mapping.contents(path)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or str(error)
        raise InvalidModelError(why.lower(), at=str(path), hint="check the path") from error


def _stamp(path: Path) -> object:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it takes a loop of links


def _is_inside(path: Path, folder: Path) -> bool:
    return real_path(path).is_relative_to(real_path(folder))


def belongs_to(model: Path, path: Path) -> bool:
    """Say whether a file is in the model's folder, or both link into one, as in a cache."""
    linked_alike = path.is_symlink() and real_path(path).parent == real_path(model).parent
    return _is_inside(path.parent if linked_alike else path, model.parent)


def _sidecar_path(model: Path | None, name: str) -> Path:
    if model is None:
        raise InvalidModelError(
            f"the model's weights are in the file {name!r}", hint="load it by path, not as bytes"
        )
    if "\0" in name or not belongs_to(model, model.parent / name):
        raise InvalidModelError(
            f"the weights file {name!r} is outside the model's folder",
            hint="put the file itself, not a link to it, beside the model",
        )
    return model.parent / name


def new_folder(parent: Path, prefix: str = "") -> Path:
    folder = parent / f"{prefix}{os.urandom(5).hex()}"
    folder.mkdir(_FOLDER_MODE)
    return folder
