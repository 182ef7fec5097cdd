"""What a target supports natively, as data. Legalization, `inspect` and the docs all read this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from lstmconv.ir import DType, Node, Value
from lstmconv.ops.recurrent import (
    Lstm,
    Operands,
    Recurrent,
)
from lstmconv.ops.recurrent.features import Feature

Form = Literal["auto", "fused", "loop", "unrolled", "fastest"]


Pair = Callable[[Node[Recurrent], Node[Recurrent]], bool]


@dataclass(frozen=True, kw_only=True)
class Integers:
    """How a target computes in integers."""

    objection: Callable[[Lstm, Operands[Value], DType], str] = lambda op, o, dtype: ""
    """Why its integer LSTM operator cannot run a layer, although it has the layer's features."""
    int16: bool = True
    hybrid: bool = False
    """Dense layers and convolutions can round a float input as it arrives."""
    per_channel: bool = True
    """Each row of a dense layer's weights may have its own scale."""
    unrolls: bool = False
    """A cell with no integer operator is better unrolled than left in floats."""


@dataclass(frozen=True, kw_only=True)
class Target:
    name: str
    cells: Mapping[type[Recurrent], frozenset[Feature]]
    """The ops that have an operator here, and the features that each operator takes."""
    pairs: Pair = lambda forward, backward: False
    """Whether one operator can run these two directions, with their auxiliary input."""
    merges: Pair = lambda forward, backward: True
    """Whether that operator can also join the two output sequences."""
    loops: bool = True
    whiles: bool = False
    """Even without `loops`, a loop that ends on a condition is kept."""
    branches: bool = True
    dynamic_shapes: bool = True
    hidden_state: bool = False
    float16_weights: bool = True
    integers: Integers = field(default_factory=Integers)
    absorbs_projection: bool = False
    """Multiply a projection into the other weights, which is exact but cannot be undone."""
