"""What the user asks of an importer and of an exporter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from lstmconv.passes.axes.resize import Shapes as Shapes
from lstmconv.passes.target import Form

Profile = Literal["litert", "compiled", "micro", "ethos-u"]
MICRO_PROFILES = ("micro", "ethos-u")
VERBATIM = "_verbatim"
"""An annotation of a test model: its operators have just the inputs and options that it has."""


@dataclass(frozen=True)
class ReadOptions:
    shapes: Shapes = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    signature: str | None = None
    keep_outputs: Sequence[str] = ()
    """The outputs or inner tensors that are wanted, if not all the outputs."""
    cut_inputs: Sequence[str] = ()
    """Inner tensors that become inputs."""

    def __or__(self, later: "ReadOptions") -> "ReadOptions":
        return ReadOptions(
            {**self.shapes, **later.shapes},
            {**self.constants, **later.constants},
            later.signature or self.signature,
            later.keep_outputs or self.keep_outputs,
            (*self.cut_inputs, *later.cut_inputs),
        )


@dataclass(frozen=True)
class ExportOptions:
    lstm: Form = "auto"
    profile: Profile = "litert"
    opset: int | None = None
    single_file: bool = False
    """Nothing may be written beside the model."""
