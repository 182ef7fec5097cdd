"""Starting the real runtimes while the rest of lstmconv is still being imported."""

from contextlib import suppress
from pathlib import Path

from lstmconv.errors import Error
from lstmconv.formats.sniff import HEAD_BYTES, SUFFIXES, source_format, target_suffix
from lstmconv.runtimes.processes import preload


def preload_for(source: Path, target: Path, profile: str) -> None:
    with suppress(OSError, Error):  # the conversion itself reports these
        preload(SUFFIXES[target_suffix(target)], profile)
        if source.is_file():
            with source.open("rb") as file:
                preload(source_format(file.read(HEAD_BYTES)))
