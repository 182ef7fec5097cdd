"""A TFLite file as plain records. `decode` and `encode` turn bytes into these, and back."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tflite

from lstmconv.ir import Array, DType, Quantization
from lstmconv.ir.types import ELEMENT_NAMES

ABSENT = -1
IDENTIFIER = b"TFL3"


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


TYPE_NAMES = {19: "INT2", 20: "UINT4"} | names_of(tflite.TensorType)
DTYPES: dict[str, DType] = {name.upper(): np.dtype(name) for name in (*ELEMENT_NAMES, "complex64")}


@dataclass
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]
    signature: tuple[int, ...] = ()
    """This is the shape with -1 for each dynamic axis, if it has any."""
    data: Array | None = None
    """Bytes when decoded; the elements, in any layout, when encoded."""
    quantization: Quantization | None = None
    is_variable: bool = False
    has_rank: bool = True
    """Without it, an empty shape may stand for an unknown one."""
    packing: str = ""
    """This says how the data is stored, if not plainly: `sparse`, `external` or `blockwise`."""


@dataclass
class Operator:
    name: str
    inputs: list[int]
    outputs: list[int]
    options_table: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    """The keys are the schema's field names, in CamelCase."""
    intermediates: list[int] = field(default_factory=list)
    version: int = 1
    custom_options: Array | None = None
    is_whole: bool = True
    """The file says nothing of it but what these fields hold."""

    @property
    def subgraphs(self) -> list[int]:
        return [index for key, index in self.options.items() if key.endswith("SubgraphIndex")]


@dataclass
class Subgraph:
    name: str = ""
    tensors: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


PRODUCER = "lstmconv"


@dataclass
class Signature:
    subgraph: int
    inputs: list[tuple[str, int]]
    outputs: list[tuple[str, int]]


@dataclass
class Metadata:
    name: str
    data: Array | None


@dataclass
class Document:
    subgraphs: list[Subgraph] = field(default_factory=list)
    signatures: dict[str, Signature] = field(default_factory=dict)
    metadata: list[Metadata] = field(default_factory=list)
    description: str = PRODUCER
