"""A TFLite file as plain records. `decode` and `encode` turn bytes into these, and back."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tflite

from lstmconv.ir import Array, DType, Quantization

ABSENT = -1
IDENTIFIER = b"TFL3"
DEFAULT_SIGNATURE = "serving_default"


def names_of(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


TYPE_NAMES = names_of(tflite.TensorType)
DTYPES: dict[str, DType] = {
    name: np.dtype(name.lower())
    for name in (
        "FLOAT16",
        "FLOAT32",
        "FLOAT64",
        "BOOL",
        "INT8",
        "UINT8",
        "INT16",
        "UINT16",
        "INT32",
        "INT64",
    )
}


@dataclass
class Tensor:
    name: str
    type: str
    shape: tuple[int, ...]
    signature: tuple[int, ...] = ()
    """The shape with -1 for each dynamic axis, if it has any."""
    data: Array | None = None
    """Bytes when decoded; the elements, in any layout, when encoded."""
    quantization: Quantization | None = None
    is_variable: bool = False
    is_sparse: bool = False


@dataclass
class Operator:
    name: str
    inputs: list[int]
    outputs: list[int]
    options_table: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    """By the schema's field names, in CamelCase."""
    intermediates: list[int] = field(default_factory=list)
    version: int = 1


@dataclass
class Subgraph:
    name: str = ""
    tensors: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)


@dataclass
class Signature:
    subgraph: int
    inputs: list[tuple[str, int]]
    outputs: list[tuple[str, int]]


@dataclass
class Document:
    subgraphs: list[Subgraph] = field(default_factory=list)
    signatures: dict[str, Signature] = field(default_factory=dict)
    metadata: list[str] = field(default_factory=list)
    """Only the entries' names."""
