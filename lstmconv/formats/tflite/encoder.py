"""Encode a `Document` as a TFLite file.

Weights never enter the flatbuffer builder: its offsets point past its own end, and the weights
are streamed there. Above 2 GB the buffers hold file positions instead, as the schema provides.
"""

import struct
from collections.abc import Sequence
from typing import Any, BinaryIO

import flatbuffers
import numpy as np
import tflite

from lstmconv.formats.tflite.document import (
    IDENTIFIER,
    Document,
    Metadata,
    Operator,
    Signature,
    Subgraph,
    Tensor,
)
from lstmconv.formats.writing import write_array
from lstmconv.ir import Array, Quantization
from lstmconv.ir.pool import ArrayPool

LARGEST_FLATBUFFER = (1 << 31) - (1 << 26)
_ALIGNMENT = 16
_LENGTH = struct.Struct("<I")
_PLACEHOLDER_FOR_GREATER_CODES = 127


def encode(document: Document, file: BinaryIO) -> None:
    pool, arrays = ArrayPool(), {}
    holders: list[Tensor | Metadata] = [t for graph in document.subgraphs for t in graph.tensors]
    for each in holders + document.metadata:
        if each.data is not None:
            each.data = pool.intern(each.data)
            arrays[id(each.data)] = each.data
    starts, end = [], 0
    for array in arrays.values():
        starts.append(end + _LENGTH.size + -(end + _LENGTH.size) % _ALIGNMENT)
        end = starts[-1] + array.nbytes
    weights = list(zip(starts, arrays.values()))
    head = _Encoder(document, weights, _ALIGNMENT if end > LARGEST_FLATBUFFER else None).finish()
    if end > LARGEST_FLATBUFFER:
        head = _Encoder(document, weights, len(head)).finish()
    file.write(head)
    end = 0
    for start, array in weights:
        file.write(bytes(start - _LENGTH.size - end) + _LENGTH.pack(array.nbytes & 0xFFFFFFFF))
        write_array(file, array)
        end = start + array.nbytes
    file.write(bytes(_ALIGNMENT))  # vector kernels may read a little past their data


class _Encoder:
    def __init__(
        self, document: Document, weights: Sequence[tuple[int, Array]], base: int | None
    ) -> None:
        """`base` is the flatbuffer's length if buffers hold file positions, or else None."""
        self.document, self.weights, self.base = document, weights, base
        self.builder = flatbuffers.Builder(1024)
        self.builder.Prep(_ALIGNMENT, 0)
        self.buffers = {id(array): index for index, (_, array) in enumerate(weights, 1)}
        self.codes: dict[tuple[str, int], int] = {}
        self.quantizations: dict[Quantization, int] = {}

    def table(self, kind: str, **fields: Any) -> int:
        """Store a table. A list in `fields` holds the offsets of tables that are already stored."""
        stored = {key: self.stored(value) for key, value in fields.items() if value is not None}
        getattr(tflite, f"{kind}Start")(self.builder)
        for key, value in stored.items():
            getattr(tflite, f"{kind}Add{key}")(self.builder, value)
        return int(self.builder.EndObject())

    def stored(self, value: Any) -> Any:
        if isinstance(value, str | bytes):
            return self.builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return self.builder.CreateNumpyVector(value)
        if isinstance(value, list):
            self.builder.StartVector(4, len(value), 4)
            for offset in reversed(value):
                self.builder.PrependUOffsetTRelative(offset)
            return self.builder.EndVector()
        return value

    def finish(self) -> bytes:
        subgraphs = [self.subgraph(graph) for graph in self.document.subgraphs]
        root = self.table(
            "Model",
            Version=3,
            OperatorCodes=[self.code(*key) for key in self.codes],
            Subgraphs=subgraphs,
            Description=self.document.description,
            Buffers=[self.table("Buffer"), *(self.buffer(*each) for each in self.weights)],
            Metadata=[self.metadata(each) for each in self.document.metadata] or None,
            SignatureDefs=[self.signature(*each) for each in self.document.signatures.items()],
        )
        self.builder.Finish(root, IDENTIFIER)
        return bytes(self.builder.Output())

    def buffer(self, start: int, array: Array) -> int:
        if self.base is None:
            # Offsets count back from the end of the flatbuffer.
            return self.table("Buffer", Data=_LENGTH.size - start)
        return self.table("Buffer", Offset=self.base + start, Size=array.nbytes)

    def metadata(self, entry: Metadata) -> int:
        return self.table("Metadata", Name=entry.name, Buffer=self.buffers.get(id(entry.data), 0))

    def code(self, name: str, version: int) -> int:
        name, _, custom = name.partition(":")
        code = getattr(tflite.BuiltinOperator, name)
        old_code = min(code, _PLACEHOLDER_FOR_GREATER_CODES)
        return self.table(
            "OperatorCode",
            DeprecatedBuiltinCode=old_code,
            BuiltinCode=code,
            Version=version,
            CustomCode=custom or None,
        )

    def signature(self, key: str, signature: Signature) -> int:
        inputs, outputs = (
            [self.table("TensorMap", Name=name, TensorIndex=index) for name, index in side]
            for side in (signature.inputs, signature.outputs)
        )
        return self.table(
            "SignatureDef",
            Inputs=inputs,
            Outputs=outputs,
            SignatureKey=key,
            SubgraphIndex=signature.subgraph,
        )

    def subgraph(self, graph: Subgraph) -> int:
        return self.table(
            "SubGraph",
            Tensors=[self.tensor(tensor) for tensor in graph.tensors],
            Inputs=_int32s(graph.inputs),
            Outputs=_int32s(graph.outputs),
            Operators=[self.operator(operator) for operator in graph.operators],
            Name=graph.name,
        )

    def tensor(self, tensor: Tensor) -> int:
        return self.table(
            "Tensor",
            Shape=_int32s(tensor.shape),
            Type=getattr(tflite.TensorType, tensor.type),
            Buffer=self.buffers.get(id(tensor.data), 0),
            Name=tensor.name,
            Quantization=tensor.quantization and self.quantization(tensor.quantization),
            IsVariable=tensor.is_variable,
            ShapeSignature=_int32s(tensor.signature) if tensor.signature else None,
            HasRank=tensor.has_rank,
        )

    def quantization(self, q: Quantization) -> int:
        if q not in self.quantizations:
            self.quantizations[q] = self.table(
                "QuantizationParameters",
                Scale=np.array(q.scales, np.float32),
                ZeroPoint=np.array(q.zero_points, np.int64),
                QuantizedDimension=q.axis,
            )
        return self.quantizations[q]

    def operator(self, op: Operator) -> int:
        return self.table(
            "Operator",
            OpcodeIndex=self.codes.setdefault((op.name, op.version), len(self.codes)),
            Inputs=_int32s(op.inputs),
            Outputs=_int32s(op.outputs),
            BuiltinOptionsType=getattr(tflite.BuiltinOptions, op.options_table or "NONE"),
            BuiltinOptions=self.table(op.options_table, **op.options) if op.options_table else None,
            CustomOptions=op.custom_options,
            Intermediates=_int32s(op.intermediates) if op.intermediates else None,
        )


def _int32s(numbers: Sequence[int]) -> Array:
    return np.array(numbers, np.int32)
