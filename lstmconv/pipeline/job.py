"""One model on its way through the stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.catalog import Format
from lstmconv.formats.files import Source
from lstmconv.formats.options import ReadOptions, Shapes
from lstmconv.formats.reading import ImportContext
from lstmconv.formats.samples import Batch
from lstmconv.formats.sniff import HEAD_BYTES, source_format
from lstmconv.ir import Model
from lstmconv.passes.stream.driver import Streamed
from lstmconv.passes.target import Target
from lstmconv.pipeline.options import Options
from lstmconv.verification.result import Verification

Stage: TypeAlias = Callable[["Job"], Model | None]
"""It takes `job.model`, and gives the next one, or None if it makes no other."""


@dataclass(frozen=True)
class Destination:
    format: Format
    path: Path
    folder: Path
    """Files are staged here, and removed with it."""


@dataclass(eq=False)
class Job:
    name: str
    """What messages call the model."""
    options: Options = field(default_factory=Options)
    """A stage that settles an `auto` puts new options here."""
    source: Source | None = None
    built: Model | None = None
    """A model that was made from arrays, and so has no source."""
    destination: Destination | None = None
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    after: dict[Stage, Model] = field(default_factory=dict)
    """The model as each finished stage left it."""

    # What stages leave for later ones.
    signature: str | None = None
    """The one of the source's that is read."""
    context: ImportContext | None = None
    """What the importer found."""
    others: list[Job] = field(default_factory=list)
    """A job for each further signature that goes into the same file."""
    pending_shapes: Shapes = field(default_factory=dict)
    """Sizes that the file's own graph does not take, and that it is resized to instead."""
    streamed: Streamed | None = None
    calibrated_on: Sequence[Batch] = ()
    held_out: Sequence[Batch] | None = None
    """The samples that calibration left for verification."""
    staged: Path | None = None
    min_runtime_version: str | None = None
    verification: Verification = field(default_factory=Verification)

    @property
    def model(self) -> Model:
        return next(reversed(self.after.values()))

    @property
    def format(self) -> Format | None:
        """Of the source."""
        source = self.source
        return source_format(bytes(source.data[:HEAD_BYTES]), source.path) if source else None

    @property
    def to(self) -> Destination:
        assert self.destination
        return self.destination

    @property
    def target(self) -> Target:
        return self.to.format.target(self.options.export)

    def run(self, stages: Iterable[Stage]) -> Model:
        """Run those of these stages that are still to do, and give the last one's model."""
        for stage in stages:
            if stage not in self.after:
                self.after[stage] = stage(self) or self.model
        return self.after[stage]

    def fork(self, **changes: Any) -> Job:
        """A job that goes on from here, and leaves this one as it is."""
        own: dict[str, Any] = {
            "diagnostics": Diagnostics(self.diagnostics),
            "after": dict(self.after),
            "others": [],
        }
        return replace(self, **own | changes)

    def in_memory(self) -> Job:
        """A job that reads the same model again, from a copy that leaves its files free."""
        return Job(self.name, self.options, self.source and self.source.in_memory(), self.built)

    def unstreamed(self, read: ReadOptions) -> Job:
        """As `restarted`, but the model is read as it is, and not with its time made dynamic."""
        return Job(
            self.name, replace(self.options, read=read, stream=None), self.source, self.built
        )

    def restarted(self, read: ReadOptions) -> Job:
        """A job that reads the same model again, with these options."""
        return Job(self.name, replace(self.options, read=read), self.source, self.built)
