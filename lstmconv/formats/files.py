"""Reading a model's files, and replacing files so that a failure loses nothing."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

from lstmconv.errors import InvalidModelError, UsageError, WriteError
from lstmconv.formats import mapping

Parsed = TypeVar("Parsed")

# On Windows, 0o700 shuts other users out of the folder's files, wherever they are moved later.
_FOLDER_MODE = 0o777 if os.name == "nt" else 0o700


@dataclass(frozen=True)
class Source:
    """A model's bytes. Weights stay views of them."""

    data: memoryview
    path: Path | None = None
    _stamps: dict[Path, object] = field(default_factory=dict)
    """Each file as it was when it was read, by its real path."""
    _sidecars: dict[str, memoryview] = field(default_factory=dict)
    _parsed: dict[object, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(_read(path), path, {_real(path): _stamp(path)})

    def parsed(self, parse: Callable[[memoryview], Parsed]) -> Parsed:
        """A model may be read several times, and is parsed only once. Do not change the result."""
        if parse not in self._parsed:
            self._parsed[parse] = parse(self.data)
        return self._parsed[parse]  # type: ignore[no-any-return]

    def sidecar(self, name: str) -> memoryview:
        """The bytes of a file that the model names. It must lie in the model's folder."""
        if name not in self._sidecars:
            path = _sidecar_path(self.path, name)
            self._sidecars[name] = _read(path)
            self._stamps[_real(path)] = _stamp(path)
        return self._sidecars[name]

    def size(self) -> int:
        """Of the model, and of the files beside it that have been read so far."""
        return len(self.data) + sum(map(len, self._sidecars.values()))

    def files(self) -> list[Path]:
        """The real paths of those that have been read so far."""
        return list(self._stamps)

    def in_memory(self) -> Self:
        """A copy that has no view of any file."""
        sidecars = {name: memoryview(bytes(data)) for name, data in self._sidecars.items()}
        return type(self)(memoryview(bytes(self.data)), self.path, dict(self._stamps), sidecars)

    def on_disk(self, scratch: Path, suffix: str) -> Path:
        """A file with this model, for a runtime: its own if that will do, or a copy in `scratch`.

        A loaded model may outlive its files, and onnxruntime refuses weights behind some links.
        """
        if self.path:
            beside = [self.path.parent / name for name in self._sidecars]
            same = all(_stamp(p) == self._stamps.get(_real(p), ()) for p in (self.path, *beside))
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


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it takes a loop of links


def _is_inside(path: Path, folder: Path) -> bool:
    return _real(path).is_relative_to(_real(folder))


def _belongs_to(model: Path, path: Path) -> bool:
    """It is in the model's folder, or both are links into one folder, as in a download cache."""
    linked_alike = path.is_symlink() and _real(path).parent == _real(model).parent
    return _is_inside(path.parent if linked_alike else path, model.parent)


def _sidecar_path(model: Path | None, name: str) -> Path:
    if model is None:
        raise InvalidModelError(
            f"the model's weights are in the file {name!r}", hint="load it by path, not as bytes"
        )
    if "\0" in name or not _belongs_to(model, model.parent / name):
        raise InvalidModelError(
            f"the weights file {name!r} is outside the model's folder",
            hint="put the file itself, not a link to it, beside the model",
        )
    return model.parent / name


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError) as error:
        raise UsageError("a file is in the way of this folder", at=str(folder)) from error
    except OSError as error:
        raise WriteError(error.strerror or str(error), at=str(folder)) from error


def new_folder(parent: Path, prefix: str = "") -> Path:
    folder = parent / f"{prefix}{os.urandom(5).hex()}"
    folder.mkdir(_FOLDER_MODE)
    return folder


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """An empty folder beside `target`, which is removed afterwards. See `publish`."""
    place = _real(target)
    try:
        if not place.parent.is_dir() or (place.exists() and not place.is_file()):
            kind = "a folder" if place.is_dir() else "not a file"
            why = f"this is {kind}" if place.exists() else "there is no such folder"
            raise UsageError(why, at=str(target), hint="name a file in a folder that exists")
        with _scratch(place.parent) as folder:
            yield folder
    except OSError as error:
        hint = "check the free space and the permissions, and that no program has the file open"
        if isinstance(error, PermissionError) and mapping.is_mapped([place]):
            hint = (
                "delete the models, sessions and layers that came from this file, or name another"
            )
        raise WriteError(error.strerror or str(error), at=str(target), hint=hint) from error


@contextmanager
def _scratch(parent: Path) -> Iterator[Path]:
    folder = new_folder(parent, ".lstmconv-")
    try:
        yield folder
    finally:
        for file in folder.glob("*/*"):  # Windows removes no file that is read-only
            with suppress(OSError):
                if not file.is_symlink() and not os.access(file, os.W_OK):
                    file.chmod(stat.S_IWRITE)
        shutil.rmtree(folder, ignore_errors=True)


def publish(staged: Path, target: Path) -> list[Path]:
    """Move `staged` to `target`, and the files beside it likewise: all of them, or none.

    A file that is replaced keeps its mode, and a link to it stays a link.
    """
    sidecars, real = sorted(set(staged.parent.iterdir()) - {staged}), _real(target)
    # Opened without the link, the new model would otherwise find the old one's weights.
    homes = [real, target] if real.name == target.name else [target]
    files = {_place_beside(home, f.name): f for home in homes for f in sidecars} | {real: staged}
    last_places = {file: place for place, file in files.items()}
    mapping.release(files)
    with ExitStack() as stack:
        # A rename stays on one disk, and links may lead to several.
        parents = {place.parent for place in files}
        folders = {parent: stack.enter_context(_scratch(parent)) for parent in parents}
        moves = []
        for place, file in files.items():
            new = new_folder(folders[place.parent]) / "new"
            (shutil.move if place == last_places[file] else shutil.copy)(file, new)
            if place.is_file() and not place.is_symlink():
                shutil.copymode(place, new)
            moves.append((new, new.with_name("old"), place))
        _replace_all(moves)
    return [target, *(target.parent / file.name for file in sidecars)]


def _place_beside(target: Path, name: str) -> Path:
    """The user named only the target, so another link is followed only as far as a reader would."""
    path = target.parent / name
    return _real(path) if _belongs_to(target, path) else _real(path.parent) / name


def _replace_all(moves: list[tuple[Path, Path, Path]]) -> None:
    """Each move has a new file, a name for a backup, and a place. The last one decides."""
    *sidecars, (main, _, target) = moves
    try:
        for new, backup, place in sidecars:
            if place.is_file() or place.is_symlink():
                place.replace(backup)
            new.replace(place)
        main.replace(target)
    except BaseException:
        for new, backup, place in sidecars if main.exists() else ():
            if os.path.lexists(backup):
                backup.replace(place)
            elif not new.exists():
                place.unlink()
        raise
