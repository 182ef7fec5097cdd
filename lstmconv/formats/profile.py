"""A profile is all that lstmconv knows of one runtime that files are written for."""

from dataclasses import dataclass

from lstmconv.ir import Model
from lstmconv.passes.target import Target
from lstmconv.runtimes.catalog import Runtime


@dataclass(frozen=True, kw_only=True)
class Profile(Target):
    runtime: Runtime | None
    """Files are verified on this. Without one, the executor stands in."""
    signatures: bool = False
    """A file may have several entry points."""
    has_self_test: bool = False
    """A file holds a few calls and their results."""

    def runtime_for(self, model: Model) -> Runtime | None:
        return self.runtime
