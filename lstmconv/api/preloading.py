"""Starting the real runtimes while the rest of lstmconv is still being imported."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from lstmconv.errors import Error
from lstmconv.formats.catalog import target_format
from lstmconv.formats.sniff import HEAD_BYTES, source_format
from lstmconv.runtimes.processes import preload

if TYPE_CHECKING:
    from lstmconv.formats.options import Profile


def preload_for(source: Path, target: Path, profile: "Profile") -> None:
    with suppress(OSError, Error):  # the conversion itself reports these
        preload(target_format(target)[0].runtime_for(profile))
        if source.is_file():
            with source.open("rb") as file:
                preload(source_format(file.read(HEAD_BYTES)).runtime_for("litert"))
