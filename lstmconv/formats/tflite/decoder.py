"""From the bytes of a TFLite file to a `Document`. Buffers stay views of the bytes."""

import struct
import sys
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Uint32Flags

from lstmconv.errors import InvalidModelError, located, require
from lstmconv.formats.tflite.document import (
    ABSENT,
    TYPE_NAMES,
    Document,
    Metadata,
    Operator,
    Signature,
    Subgraph,
    Tensor,
    names_of,
)
from lstmconv.ir import Array, Quantization

_OPERATORS = names_of(tflite.BuiltinOperator)
_OPTIONS = {code: name for code, name in names_of(tflite.BuiltinOptions).items() if code}
_MAX_TYPES = 64
"""The schema gains types, so a code that is unknown here need not be damage."""
_EXTERNAL_BUFFER_SLOT = 24  # a field of Tensor that is newer than the `tflite` package
# What the flatbuffers package raises when an offset points outside the file.
_OUT_OF_BOUNDS = (struct.error, IndexError, ValueError, TypeError, OverflowError)


def decode(data: memoryview) -> Document:
    try:
        return _Decoder(data).document()
    except _OUT_OF_BOUNDS as error:
        why = "the file is cut short or damaged"
        raise InvalidModelError(why, hint="copy or export it again") from error


class _Decoder:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.root = tflite.Model.GetRootAs(data)
        # Offsets can point at one table many times, so a small file could describe a vast model.
        self.budget = 4 * len(data)

    def spend(self, count: int) -> None:
        self.budget -= count
        require(self.budget >= 0, "the file lists more than it can hold")

    def tables(self, parent: Any, name: str) -> Iterator[Any]:
        count = getattr(parent, f"{name}Length")()
        self.spend(32 * count)
        return map(getattr(parent, name), range(count))

    def array(self, parent: Any, name: str) -> Array | None:
        self.spend(count := getattr(parent, f"{name}Length")())
        return getattr(parent, f"{name}AsNumpy")() if count else None

    def numbers(self, parent: Any, name: str) -> list[Any]:
        return [] if (array := self.array(parent, name)) is None else array.tolist()

    def text(self, field: bytes | None) -> str:
        self.spend(len(field or b"") // 8)
        return (field or b"").decode(errors="replace")

    def document(self) -> Document:
        root = self.root
        require(root.Version() == 3, f"the schema's version is {root.Version()}, not 3")
        self.buffers = [self.buffer(each) for each in self.tables(root, "Buffers")]
        self.codes = [
            (self.code(each), each.Version()) for each in self.tables(root, "OperatorCodes")
        ]
        subgraphs = [self.subgraph(each) for each in self.tables(root, "Subgraphs")]
        require(subgraphs, "the file has no graph")
        signatures = {
            self.text(each.SignatureKey()): self.signature(each, len(subgraphs))
            for each in self.tables(root, "SignatureDefs")
        }
        metadata = [
            Metadata(self.text(each.Name()), self.buffer_at(each.Buffer()))
            for each in self.tables(root, "Metadata")
        ]
        return Document(subgraphs, signatures, metadata, self.text(root.Description()))

    def buffer_at(self, index: int) -> Array | None:
        require(index < max(len(self.buffers), 1), f"there is no buffer {index}")
        return self.buffers[index] if index else None

    def buffer(self, table: Any) -> Array | None:
        if table.Offset() > 1:
            return np.frombuffer(self.data, np.uint8, table.Size(), table.Offset())
        return table.DataAsNumpy() if table.DataLength() else None

    def code(self, table: Any) -> str:
        code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        require(0 <= code < 1000, f"there is no operator {code}")
        name = _OPERATORS.get(code, f"number {code}")
        return f"CUSTOM:{self.text(table.CustomCode())}" if name == "CUSTOM" else name

    def signature(self, table: Any, subgraphs: int) -> Signature:
        require(table.SubgraphIndex() < subgraphs, "a signature names a graph that does not exist")
        inputs, outputs = (
            [(self.text(each.Name()), each.TensorIndex()) for each in self.tables(table, side)]
            for side in ("Inputs", "Outputs")
        )
        return Signature(table.SubgraphIndex(), inputs, outputs)

    def subgraph(self, table: Any) -> Subgraph:
        graph = Subgraph(
            self.text(table.Name()),
            [self.tensor(each) for each in self.tables(table, "Tensors")],
            [self.operator(each) for each in self.tables(table, "Operators")],
            self.numbers(table, "Inputs"),
            self.numbers(table, "Outputs"),
        )
        listed = [*graph.inputs, *graph.outputs]
        for op in graph.operators:
            listed += [*op.outputs, *op.intermediates, *(k for k in op.inputs if k != ABSENT)]
        for index in listed:
            require(0 <= index < len(graph.tensors), f"there is no tensor {index}")
        return graph

    def tensor(self, table: Any) -> Tensor:
        name, q = self.text(table.Name()), table.Quantization()
        packings = {
            "sparse": table.Sparsity() is not None,
            "external": table._tab.GetSlot(_EXTERNAL_BUFFER_SLOT, 0, Uint32Flags),
            "blockwise": q and q.DetailsType() > 1,
        }
        with located(f"tensor {name!r}"):
            require(0 <= table.Type() < _MAX_TYPES, f"there is no element type {table.Type()}")
            return Tensor(
                name,
                TYPE_NAMES.get(table.Type(), f"TYPE {table.Type()}"),
                tuple(self.numbers(table, "Shape")),
                tuple(self.numbers(table, "ShapeSignature")),
                self.buffer_at(table.Buffer()),
                self.quantization(q),
                table.IsVariable(),
                table.HasRank(),
                next(filter(packings.get, packings), ""),
            )

    def quantization(self, table: Any) -> Quantization | None:
        if table is None or not table.ScaleLength():
            return None
        zero_points = self.numbers(table, "ZeroPoint") or 0
        return Quantization.of(
            self.numbers(table, "Scale"), zero_points, table.QuantizedDimension()
        )

    def operator(self, table: Any) -> Operator:
        require(table.OpcodeIndex() < len(self.codes), "an operator's code is not in the file")
        name, version = self.codes[table.OpcodeIndex()]
        kind, stored = _OPTIONS.get(table.BuiltinOptionsType(), ""), table.BuiltinOptions()
        options = {}
        if stored and kind:
            view = getattr(tflite, kind)()
            view.Init(stored.Bytes, stored.Pos)
            for key in option_fields(kind):
                is_list = hasattr(view, f"{key}Length")
                options[key] = self.array(view, key) if is_list else getattr(view, key)()
        inputs, outputs, extra = (
            self.numbers(table, k) for k in ("Inputs", "Outputs", "Intermediates")
        )
        is_newer = name.startswith("number") or (stored and not kind) or table.BuiltinOptions2Type()
        is_whole = not (is_newer or table.LargeCustomOptionsSize())
        custom = self.array(table, "CustomOptions")
        return Operator(name, inputs, outputs, kind, options, extra, version, custom, is_whole)


@cache
def option_fields(kind: str) -> list[str]:
    prefix, module = f"{kind}Add", sys.modules[getattr(tflite, kind).__module__]
    return [name.removeprefix(prefix) for name in vars(module) if name.startswith(prefix)]
