"""Writes the source of the NNAPI recorder."""

from pathlib import Path

from lstmconv.formats.arrays import PathLike
from lstmconv.formats.nnapi.recorder import recorder_sources
from lstmconv.formats.publishing import make_folder, publish, refuse_foreign, staging


def write_recorder(folder: PathLike) -> tuple[Path, ...]:
    """Write a C library that stands in for Android's NNAPI, and saves the models it is given.

    It computes nothing. The folder is made if need be, and no other file in it is replaced.
    """
    files = {Path(folder, name): text.encode() for name, text in recorder_sources().items()}
    for path, content in files.items():
        refuse_foreign(path, content)
    for path, content in files.items():
        make_folder(path.parent)
        with staging(path) as staged:
            (staged / path.name).write_bytes(content)
            publish(staged / path.name, path)
    return tuple(files)
