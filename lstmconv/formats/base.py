"""What every format is given, and what it provides."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from lstmconv.formats.files import map_sidecar
from lstmconv.formats.reading import Reading
from lstmconv.ir import Model
from lstmconv.passes.target import Form, Target

Profile = Literal["litert", "compiled", "micro", "ethos-u"]
MICRO_PROFILES = ("micro", "ethos-u")


@dataclass(frozen=True)
class Source:
    """A model's bytes. Weights stay views of them."""

    data: memoryview
    path: Path | None = None
    _sidecars: dict[str, memoryview] = field(default_factory=dict)

    def sidecar(self, name: str) -> memoryview:
        """The bytes of a file that the model names. It must lie in the model's folder."""
        if name not in self._sidecars:
            self._sidecars[name] = map_sidecar(self.path, name)
        return self._sidecars[name]

    def size(self) -> int:
        """Of the model, and of the files beside it that have been read so far."""
        return len(self.data) + sum(map(len, self._sidecars.values()))


@dataclass(frozen=True)
class ExportOptions:
    lstm: Form = "auto"
    profile: Profile = "litert"
    opset: int | None = None


class Format(Protocol):
    """The functions of a format's package."""

    def read(self, source: Source, reading: Reading) -> Model:
        """Build the IR. `reading` makes the inputs, and gathers notes and problems."""

    def target(self, options: ExportOptions) -> Target:
        """What the format supports natively."""

    def legalize(self, model: Model, options: ExportOptions, notes: list[str]) -> Model:
        """Reduce a simplified model to what `write` takes, or raise `UnsupportedError`."""

    def write(self, model: Model, path: Path, options: ExportOptions, notes: list[str]) -> None:
        """Write `path`, and any further files beside it. The folder is empty and temporary."""
