"""Where a model comes from: a file, bytes, or arrays."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

from lstmconv.errors import titled
from lstmconv.formats.catalog import Format, SignatureInfo
from lstmconv.formats.files import Source
from lstmconv.formats.sniff import HEAD_BYTES, source_format
from lstmconv.ir import Model
from lstmconv.passes.footprint import Footprint


class Written(NamedTuple):
    """A file that can be run, and not read."""

    format: Format
    path: Path
    footprint: Footprint | None


@dataclass(frozen=True)
class ModelSource:
    name: str
    """Messages call the model this."""
    file: Source | None = None
    built: Model | None = None
    """A model that was made from arrays has no file, and neither has one that is only written."""
    written: Written | None = None

    @classmethod
    def open(cls, path: Path) -> Self:
        with titled(f"cannot read {path}"):
            return cls(str(path), Source.open(path))

    @property
    def format(self) -> Format | None:
        file = self.file
        return source_format(bytes(file.data[:HEAD_BYTES]), file.path) if file else None

    @property
    def signatures(self) -> Mapping[str, SignatureInfo]:
        return self.format.signatures(self.file) if self.format and self.file else {}

    @property
    def paths(self) -> list[Path]:
        """List the files that have been read, with the model's own first."""
        return self.file.files() if self.file else []
