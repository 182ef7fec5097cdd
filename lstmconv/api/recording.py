"""Writing the source of the NNAPI recorder."""

from pathlib import Path

from lstmconv.errors import UsageError
from lstmconv.formats.arrays import PathLike
from lstmconv.formats.files import make_folder, publish, staging
from lstmconv.formats.nnapi.recorder import recorder_sources


def write_recorder(folder: PathLike) -> tuple[Path, ...]:
    """Write a C library that stands in for Android's NNAPI, and saves the models it is given.

    It computes nothing. The folder is made if need be, and no other file in it is replaced.
    """
    files = {Path(folder, name): text.encode() for name, text in recorder_sources().items()}
    for path, content in files.items():
        if path.is_file() and path.read_bytes() != content:
            why = "a different file of this name is there already"
            raise UsageError(why, at=str(path), hint="name a new folder")
    for path, content in files.items():
        make_folder(path.parent)
        with staging(path) as staged:
            (staged / path.name).write_bytes(content)
            publish(staged / path.name, path)
    return tuple(files)
