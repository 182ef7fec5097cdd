"""Puts written files in place. This holds the one rule on which files may be replaced."""

import filecmp
import os
import re
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lstmconv.errors import UsageError, WriteError
from lstmconv.formats import mapping
from lstmconv.formats.files import END_MARK, belongs_to, new_folder, real_path

_OUR_START = re.compile(
    rb"(//|/\*) (An?|The) [\w' ]+, written by lstmconv\."  # C and C++
    rb"|\x08.\x12\x08lstmconv"  # ONNX's producer
    rb'|\{\s+"format": "nnapi-graph",\s+"version": \d+,\s+"relax'
    rb'|\{\s+"schema": 1,\s+"cases"',  # the index of a suite
    re.DOTALL,
)
_START_BYTES = 256
_SAMPLES = ("*.[nN][pP][yYzZ]", "input_*.pb", "test_data_set_*/input_*.pb")
_SOURCE_CODE = (".c", ".h", ".cc")


def refuse_overwriting(written: Iterable[Path | None], read: Iterable[object]) -> None:
    """No command replaces a file that it reads. `read` has files, folders and data in memory."""
    given = [Path(each) for each in read if isinstance(each, str | os.PathLike)]
    in_folders = (file for each in given for pattern in _SAMPLES for file in each.glob(pattern))
    files = [*given, *in_folders]
    for path in filter(None, written):
        if any(is_same_entry(path, file) for file in files):
            why = "this file is read too, and writing it would destroy it"
            raise UsageError(why, at=str(path), hint="another name for what is written")


def is_same_entry(a: Path, b: Path) -> bool:
    """Say whether two paths name one file. Hard links do not, as replacing one spares the other."""
    a, b = real_path(a), real_path(b)
    with suppress(OSError):
        return a.name.lower() == b.name.lower() and a.samefile(b) and a.parent.samefile(b.parent)
    return False


def check_side_files(
    staged: Path, target: Path, read: Iterable[object] = (), replaced: Collection[Path] = ()
) -> None:
    """The user names only the target, so a file beside it is replaced only if lstmconv wrote it.

    `replaced` are the files of a source that is converted in place.
    """
    sides = {
        place: new
        for place, new in _places(staged, target).items()
        if new is not staged and place.exists()
        if not any(is_same_entry(place, each) for each in replaced)
    }
    refuse_overwriting(sides, read)
    for place, new in sides.items():
        refuse_foreign(place, new, neighbours=[target, *sides])


def refuse_foreign(place: Path, new: Path | bytes, neighbours: Iterable[Path] = ()) -> None:
    """Refuse to replace a file that the user did not name and lstmconv did not write.

    A file with no mark, as in a test suite, is ours if a neighbour of ours names it.
    """
    if not place.exists():
        return
    if place.is_file():
        if not place.stat().st_size or _is_marked(place) or _is_equal(place, new):
            return
        name = re.split(r"[^\w.-]", place.name, flags=re.ASCII)[-1].encode()  # others are escaped
        marked = (each for each in neighbours if each.is_file() and _is_marked(each))
        if place.suffix not in _SOURCE_CODE and any(name in each.read_bytes() for each in marked):
            return
    why = "this would be replaced too, and lstmconv did not write it"
    raise UsageError(why, at=str(place), hint="another name or folder, or move this away first")


def _is_equal(path: Path, new: Path | bytes) -> bool:
    return path.read_bytes() == new if isinstance(new, bytes) else filecmp.cmp(path, new, False)


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
        file.seek(max(path.stat().st_size - len(END_MARK), 0))
        return bool(_OUR_START.match(start)) or file.read() == END_MARK


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError) as error:
        raise UsageError("a file is in the way of this folder", at=str(folder)) from error
    except OSError as error:
        raise WriteError(error.strerror or str(error), at=str(folder)) from error


@contextmanager
def staging(target: Path) -> Iterator[Path]:
    """Make an empty folder beside `target`, and remove it afterwards. See `publish`."""
    place = real_path(target)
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


def publish(staged: Path, target: Path, replaced: Collection[Path] = ()) -> list[Path]:
    """Move `staged` to `target`, and the files beside it likewise: all of them, or none.

    A file that is replaced keeps its mode, and a link to it stays a link.
    """
    check_side_files(staged, target, replaced=replaced)
    files = _places(staged, target)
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
    return [target, *(target.parent / file.name for file in last_places if file is not staged)]


def _places(staged: Path, target: Path) -> dict[Path, Path]:
    """Map each place to the staged file that goes there. The target is the last."""
    sidecars, real = sorted(set(staged.parent.iterdir()) - {staged}), real_path(target)
    # Opened without the link, the new model would otherwise find the old one's weights.
    models = [real, target] if real.name == target.name else [target]
    return {_place_beside(each, f.name): f for each in models for f in sidecars} | {real: staged}


def _place_beside(target: Path, name: str) -> Path:
    """The user named only the target, so another link is followed only as far as a reader would."""
    path = target.parent / name
    return real_path(path) if belongs_to(target, path) else real_path(path.parent) / name


def _replace_all(moves: list[tuple[Path, Path, Path]]) -> None:
    """Each move has a new file, a name for a backup, and a place. The last one is the model.

    The old model leaves first and the new one arrives last, so that a process which is killed
    halfway leaves no graph beside the other's weights.
    """
    *sidecars, (main, _, target) = moves
    try:
        for _, backup, place in reversed(moves) if sidecars else ():
            if os.path.lexists(place):
                place.replace(backup)
        for new, _, place in sidecars:
            new.replace(place)
        main.replace(target)
    except BaseException:
        for new, backup, place in moves if main.exists() else ():
            if os.path.lexists(backup):
                backup.replace(place)
            elif not new.exists():
                place.unlink()
        raise
