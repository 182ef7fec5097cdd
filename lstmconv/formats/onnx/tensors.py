"""ONNX's element types, tensors and declared shapes."""

import math
from collections.abc import Callable

import numpy as np
import onnx
from onnx import TensorProto

from lstmconv import limits
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.files import Source
from lstmconv.formats.reading import Declared
from lstmconv.ir import Array, Dim, DType, TensorType
from lstmconv.ir.dims import as_declared, depends_on_data

# Each element type maps to its dtype, and to the field that holds elements without raw data.
_ELEMENTS: dict[int, tuple[str, str]] = {
    TensorProto.FLOAT: ("float32", "float_data"),
    TensorProto.DOUBLE: ("float64", "double_data"),
    TensorProto.FLOAT16: ("float16", "int32_data"),
    TensorProto.BOOL: ("bool", "int32_data"),
    TensorProto.INT8: ("int8", "int32_data"),
    TensorProto.UINT8: ("uint8", "int32_data"),
    TensorProto.INT16: ("int16", "int32_data"),
    TensorProto.UINT16: ("uint16", "int32_data"),
    TensorProto.INT32: ("int32", "int32_data"),
    TensorProto.INT64: ("int64", "int64_data"),
}
DTYPES: dict[int, DType] = {code: np.dtype(name) for code, (name, _) in _ELEMENTS.items()}
CODES = {dtype: code for code, dtype in DTYPES.items()}
HEADER = ("doc_string", "domain", "model_version")
"""These fields of a model are carried from ONNX to ONNX as annotations."""


def text(field: str | bytes) -> str:
    """Decode a string field. Protobuf returns bytes for one that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        require(code and code in TensorProto.DataType.values(), f"there is no element type {code}")
        raise UnsupportedError(f"{element_name(code)} tensors are not supported")
    return DTYPES[code]


def element_name(code: int) -> str:
    names = {number: name.lower() for name, number in TensorProto.DataType.items()}
    return DTYPES[code].name if code in DTYPES else names.get(code, f"type {code}")


def read_tensor(tensor: TensorProto, source: Source, payload: memoryview | None = None) -> Array:
    dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
    limits.check(len(shape), limits.RANK, "a tensor's rank")
    require(all(0 <= dim < 1 << 40 for dim in shape), f"{list(shape)} is not a shape")
    size = math.prod(shape) * dtype.itemsize
    if tensor.data_location == TensorProto.EXTERNAL:
        payload = _external(tensor, source, size)
    elif tensor.HasField("raw_data"):
        payload = memoryview(tensor.raw_data)
    elif payload is None:
        listed = np.array(getattr(tensor, _ELEMENTS[tensor.data_type][1]))
        listed = listed.astype(np.uint16 if dtype == np.float16 else dtype)
        payload = listed.data.cast("B") if listed.size else memoryview(b"")
    require(len(payload) == size, f"{len(payload):,} bytes do not make {dtype}{list(shape)}")
    is_plausible = size or math.prod(filter(None, shape)) < limits.STORED_BYTES
    require(is_plausible, f"{list(shape)} is not a shape")
    return np.frombuffer(payload, dtype).reshape(shape)


def _external(tensor: TensorProto, source: Source, size: int) -> memoryview:
    entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
    offset = entries.get("offset") or "0"
    require(offset.isdecimal() and len(offset) < 20, f"{offset!r} is not an offset")
    require(entries.get("location"), "external data has no location")
    return source.sidecar(entries["location"])[int(offset) : int(offset) + size]


def declared_type(
    type_: onnx.TypeProto, size: Callable[[int, str], Dim], least: int = 0
) -> Declared:
    """Read a declared type. `size(axis, name)` gives each size that is unset or below `least`."""
    if not type_.HasField("tensor_type"):
        return Declared(str(type_.WhichOneof("value") or "").removesuffix("_type") or None)
    tensor = type_.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= least
        else size(axis, text(dim.dim_param))
        for axis, dim in enumerate(tensor.shape.dim)
    )
    dtype = element_name(tensor.elem_type) if tensor.elem_type else None
    return Declared(dtype, shape if tensor.HasField("shape") else None)


def type_proto(declared: Declared) -> onnx.TypeProto:
    codes = {element_name(code): code for code in TensorProto.DataType.values()}
    shape = None if declared.shape is None else [*map(_axis, declared.shape)]
    return onnx.helper.make_tensor_type_proto(codes.get(declared.dtype or "", 0), shape)


def _axis(dim: Dim) -> int | str | None:
    if dim == -1 or depends_on_data(dim):
        return None
    return dim if isinstance(dim, int) else as_declared(dim)


def value_info(name: str, type_: TensorType) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, CODES[type_.dtype], [*map(_axis, type_.shape)])
