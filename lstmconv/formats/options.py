"""What the user asks of an importer and of an exporter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lstmconv.choices import Assumption, Form, ProfileName
from lstmconv.errors import UsageError
from lstmconv.ir import Array
from lstmconv.passes.axes.resize import Shapes as Shapes

VERBATIM = "_verbatim"
"""A test model has this annotation, so that it is written with just what it has."""
SAMPLE_CALLS = "_sample_calls"
"""This annotation holds `SampleCalls`, for a file that can test itself."""


@dataclass(frozen=True)
class SampleCalls:
    inputs: Sequence[Sequence[Array]] = ()
    """The calls take these in turn, over and over."""
    warm_up: int = 0
    """This many calls fill the state, before there is a checked call for each of `inputs`."""


@dataclass(frozen=True)
class ReadOptions:
    shapes: Shapes = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    signature: str | None = None
    keep_outputs: Sequence[str] = ()
    """Only these outputs or inner tensors are wanted, if any are named."""
    cut_inputs: Sequence[str] = ()
    """These inner tensors become inputs."""
    assume: Mapping[str, Assumption] = field(default_factory=dict)
    """This says, for a number at each of these nodes, whether it changes with a resized axis."""

    def __post_init__(self) -> None:
        for name, shape in self.shapes.items():
            if not all(map(_is_size, shape)):
                why = f"the sizes {list(shape)} are not all positive integers, names or -1"
                raise UsageError(why, at=name)
        vars(self).update(
            shapes={
                name: tuple(size if isinstance(size, str) else int(size) for size in shape)
                for name, shape in self.shapes.items()
            },
            constants=dict(self.constants),
            assume=dict(self.assume),
            keep_outputs=_names(self.keep_outputs),
            cut_inputs=_names(self.cut_inputs),
        )

    def __or__(self, later: "ReadOptions") -> "ReadOptions":
        return ReadOptions(
            {**self.shapes, **later.shapes},
            {**self.constants, **later.constants},
            later.signature or self.signature,
            later.keep_outputs or self.keep_outputs,
            (*self.cut_inputs, *later.cut_inputs),
            {**self.assume, **later.assume},
        )

    @property
    def cuts(self) -> bool:
        return bool(self.keep_outputs or self.cut_inputs)


def _is_size(size: object) -> bool:
    if isinstance(size, str):
        return size.isidentifier()
    return isinstance(size, int | np.integer) and bool(size > 0 or size == -1)


def _names(given: Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


@dataclass(frozen=True)
class ExportOptions:
    lstm: Form = "auto"
    profile: ProfileName = "litert"
    opset: int | None = None
    without_ops: Sequence[str] = ()
    """The runtime lacks these operators."""
    single_file: bool = False
    """Nothing may be written beside the model."""

    def __post_init__(self) -> None:
        vars(self).update(without_ops=tuple(dict.fromkeys(_names(self.without_ops))))
