"""Large initializers bypass protobuf, which would copy each of them twice.

They are cut out of the bytes before parsing, and spliced in while writing.
"""

from collections.abc import Iterator, Sequence
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from lstmconv.errors import InvalidModelError
from lstmconv.formats.writing import write_array
from lstmconv.ir import Array

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto, TensorProto
_VARINT, _BYTES = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_MIN_FILE_BYTES = 1 << 20
_MIN_TENSOR_BYTES = 1 << 10


def parse(data: memoryview) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """Return the model, and the raw data of the initializers that were cut out, by position."""
    payloads: dict[int, memoryview] = {}
    try:
        model = onnx.ModelProto()
        if len(data) < _MIN_FILE_BYTES:
            model.ParseFromString(bytes(data))
            return model, payloads
        graphs, rest = _separate(data, _GRAPH)
        model.ParseFromString(rest)
        for graph in graphs:
            tensors, rest = _separate(graph, _INITIALIZER)
            model.graph.MergeFromString(rest)
            for tensor in tensors:
                small = len(tensor) < _MIN_TENSOR_BYTES
                raw, rest = ([], bytes(tensor)) if small else _separate(tensor, _RAW_DATA)
                if raw:
                    payloads[len(model.graph.initializer)] = raw[-1]
                model.graph.initializer.add().ParseFromString(rest)
    except DecodeError as error:
        why = "the file is cut short, or is not an ONNX model"
        raise InvalidModelError(why, hint="copy or export it again") from error
    return model, payloads


def save(
    file: BinaryIO, model: onnx.ModelProto, weights: Sequence[tuple[onnx.TensorProto, Array]]
) -> None:
    """Write `model` with further initializers, each a header and its elements."""
    graph = model.graph.SerializeToString()
    head = onnx.ModelProto()
    head.CopyFrom(model)
    head.ClearField("graph")
    prefixes = []
    for tensor, array in weights:
        header = tensor.SerializeToString() + _tag(_RAW_DATA, array.nbytes)
        prefixes.append(_tag(_INITIALIZER, len(header) + array.nbytes) + header)
    length = len(graph) + sum(map(len, prefixes)) + sum(array.nbytes for _, array in weights)
    file.write(head.SerializeToString() + _tag(_GRAPH, length) + graph)
    for prefix, (_, array) in zip(prefixes, weights):
        file.write(prefix)
        write_array(file, array)


def _separate(message: memoryview, number: int) -> tuple[list[memoryview], bytes]:
    """Return the contents of each field with this number, and the message without them."""
    found, rest, kept_from = [], [], 0
    for tag, start, content, end in _fields(message):
        if tag == number << 3 | _BYTES:
            found.append(message[content:end])
            rest.append(message[kept_from:start])
            kept_from = end
    return found, b"".join([*rest, message[kept_from:]])


def _fields(message: memoryview) -> Iterator[tuple[int, int, int, int]]:
    end = 0
    while end < len(message):
        start = end
        tag, content = _read_varint(message, start)
        if tag & 7 in _FIXED_WIDTHS:
            end = content + _FIXED_WIDTHS[tag & 7]
        else:
            length, content = _read_varint(message, content)
            end = content + (0 if tag & 7 == _VARINT else length)
        if end > len(message) or tag < 8:
            raise DecodeError
        yield tag, start, content, end


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError


def _tag(number: int, length: int) -> bytes:
    encoded = bytearray([number << 3 | _BYTES])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])
