"""ONNX's element types, tensors and declared shapes."""

import math

import numpy as np
import onnx
from onnx import TensorProto

from lstmconv import limits
from lstmconv.errors import InvalidModelError, UnsupportedError, require
from lstmconv.formats.files import Source
from lstmconv.ir import Array, Dim, DType, Symbol, TensorType
from lstmconv.ir.dims import depends_on_data

# For each element type: its dtype, and the field that lists elements where there is no raw data.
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
_NO_NAMES = {"", "?", "None", "-1", "unk"}


def text(field: str | bytes) -> str:
    """Protobuf hands back bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        require(code and code in TensorProto.DataType.values(), f"there is no element type {code}")
        name = TensorProto.DataType.Name(code).lower()
        raise UnsupportedError(f"{name} tensors are not supported", hint="export as float32")
    return DTYPES[code]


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
        payload = (
            listed.astype(np.uint16 if dtype == np.float16 else dtype).data.cast("B")
            if listed.size
            else memoryview(b"")
        )
    require(len(payload) == size, f"{len(payload):,} bytes do not make {dtype}{list(shape)}")
    require(
        size or math.prod(filter(None, shape)) < limits.TENSOR_BYTES,
        f"{list(shape)} is not a shape",
    )
    return np.frombuffer(payload, dtype).reshape(shape)


def _external(tensor: TensorProto, source: Source, size: int) -> memoryview:
    entries = {text(entry.key): text(entry.value) for entry in tensor.external_data}
    offset = entries.get("offset") or "0"
    require(offset.isdecimal() and len(offset) < 20, f"{offset!r} is not an offset")
    require(entries.get("location"), "external data has no location")
    return source.sidecar(entries["location"])[int(offset) : int(offset) + size]


def read_type(info: onnx.ValueInfoProto) -> TensorType:
    """A dynamic axis becomes a symbol of its name."""
    if not info.type.HasField("tensor_type"):
        kind = UnsupportedError if info.type.WhichOneof("value") else InvalidModelError
        raise kind("this input is not a tensor")
    shape: list[Dim] = []
    for axis, dim in enumerate(info.type.tensor_type.shape.dim):
        name = text(dim.dim_param)
        if name in _NO_NAMES or Symbol(name).dim in shape:
            name = f"{text(info.name)}_{axis}"
        shape.append(dim.dim_value if dim.dim_value > 0 else Symbol(name).dim)
    return TensorType(dtype_of(info.type.tensor_type.elem_type), tuple(shape))


def value_info(name: str, type_: TensorType) -> onnx.ValueInfoProto:
    shape = [
        d if isinstance(d, int) else None if depends_on_data(d) else str(d) for d in type_.shape
    ]
    return onnx.helper.make_tensor_value_info(name, CODES[type_.dtype], shape)
