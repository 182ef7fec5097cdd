"""An NNAPI model as the HAL describes it: what the JSON file and the C output both hold."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from lstmconv.formats.nnapi.codes import MAX_INLINE_BYTES, Lifetime, OperandType
from lstmconv.ir import Array, Quantization


@dataclass(frozen=True)
class ChannelQuant:
    axis: int
    scales: tuple[float, ...]


@dataclass(eq=False, slots=True)
class Operand:
    type: OperandType
    dimensions: tuple[int, ...] = ()
    """0 is an unknown extent. A tensor with none has an unknown rank."""
    lifetime: Lifetime = Lifetime.TEMPORARY_VARIABLE
    data: Array | None = None
    """These are a constant's elements, or for a subgraph its index among the referenced."""
    scale: float = 0
    zero_point: int = 0
    channels: ChannelQuant | None = None
    name: str = ""

    @property
    def is_omitted(self) -> bool:
        return self.lifetime is Lifetime.NO_VALUE

    @property
    def is_computed(self) -> bool:
        return self.lifetime in (Lifetime.TEMPORARY_VARIABLE, Lifetime.SUBGRAPH_OUTPUT)

    @property
    def is_pooled(self) -> bool:
        return self.data is not None and self.data.nbytes > MAX_INLINE_BYTES

    @property
    def has_shape(self) -> bool:
        return all(self.dimensions) and bool(self.dimensions) == self.type.is_tensor

    @property
    def index(self) -> int:
        """Return a subgraph's index among the referenced."""
        assert self.data is not None
        return int(self.data)

    @property
    def nbytes(self) -> int:
        return math.prod(self.dimensions) * self.type.dtype.itemsize

    @property
    def quantization(self) -> Quantization | None:
        if self.channels:
            return Quantization.of(self.channels.scales, 0, self.channels.axis)
        return Quantization.of(self.scale, self.zero_point) if self.scale else None

    def __str__(self) -> str:
        return f"{self.type} {list(self.dimensions)}" if self.type.is_tensor else str(self.type)


@dataclass(eq=False, slots=True)
class Operation:
    type: str
    inputs: list[Operand]
    outputs: list[Operand]
    place: str = ""
    """This is its place in the file that was read, or the source's node that it stands for."""

    @property
    def label(self) -> str:
        return f"{self.place} ({self.type})"


@dataclass(eq=False)
class Subgraph:
    """Operands are objects here, and become indexes into `operands` in a file."""

    operands: list[Operand]
    operations: list[Operation]
    inputs: list[Operand]
    outputs: list[Operand]

    def indexes(self) -> dict[Operand, int]:
        return {operand: index for index, operand in enumerate(self.operands)}


@dataclass(eq=False)
class Document:
    main: Subgraph
    referenced: list[Subgraph] = field(default_factory=list)
    relaxed: bool = False
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def subgraphs(self) -> dict[str, Subgraph]:
        """Return the graphs by their places in the file."""
        return {"main": self.main} | {f"referenced[{k}]": g for k, g in enumerate(self.referenced)}

    def operands(self) -> Iterator[Operand]:
        return (operand for graph in self.subgraphs.values() for operand in graph.operands)

    def operations(self) -> Iterator[Operation]:
        return (operation for graph in self.subgraphs.values() for operation in graph.operations)

    def subgraph(self, operand: Operand) -> Subgraph:
        """Return the graph that a SUBGRAPH operand stands for."""
        return self.referenced[operand.index]
