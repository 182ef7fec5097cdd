"""Telling a source's format from its content, and a target's from its name."""

import re
from pathlib import Path
from typing import Literal

from lstmconv.errors import InvalidModelError, UsageError

FormatName = Literal["onnx", "tflite", "nnapi"]
TITLES: dict[FormatName, str] = {"onnx": "ONNX", "tflite": "TFLite", "nnapi": "NNAPI"}
SUFFIXES: dict[str, FormatName] = {
    ".onnx": "onnx",
    ".tflite": "tflite",
    ".tflite.cc": "tflite",
    ".nnapi.json": "nnapi",
    ".c": "nnapi",
}
HEAD_BYTES = 4096

_FROM_KERAS = 'export it first, with model.export("model.onnx", format="onnx") or TFLiteConverter'
_FROM_TORCH = "export it first, with torch.onnx.export"
_NOT_A_SOURCE = "name an .onnx, .tflite or .nnapi.json file"
_FORMATS: dict[bytes, FormatName] = {
    rb".{4}TFL3": "tflite",
    rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*\{": "nnapi",
}
# What else people point us at: how it starts, what it is, and what to do.
_STRANGERS = {
    rb"\Z": ("empty", "copy or export it again"),
    rb"version https://git-lfs": ("a Git LFS pointer, not the model itself", "git lfs pull"),
    rb"\x89HDF\r\n": ("a Keras HDF5 (.h5) model", _FROM_KERAS),
    rb"PK\x03\x04.*(config|metadata)\.json": ("a Keras (.keras) archive", _FROM_KERAS),
    rb"PK\x03\x04.{26}[^/]*\.npy|\x93NUMPY": ("a NumPy file of arrays", _NOT_A_SOURCE),
    rb"PK\x03\x04.*(\.pkl|/archive_format|/data/)|\x80[\x02-\x05]": (
        "a PyTorch (.pt) file",
        _FROM_TORCH,
    ),
    rb"PK\x03\x04|\x1f\x8b": (
        "an archive, such as a .zip, .keras or .pt file",
        "unpack it, or export the model as ONNX or TFLite",
    ),
    rb".{4}\0{4}\{\"": ("a safetensors file, which has weights and no graph", _FROM_TORCH),
    rb".{4}ORTM": ("in onnxruntime's own .ort format", "use the .onnx file that it was made from"),
    rb"\s*<(!|html|\?xml)": ("a web page", "download the raw file"),
}
_ONNX_START = rb"[\x08\x12\x1a\x22\x28\x32\x3a\x42\x72]"  # the tag of any field of ModelProto


def source_format(head: bytes) -> FormatName:
    for pattern, name in _FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            return name
    for pattern, (what, hint) in _STRANGERS.items():
        if re.match(pattern, head, re.DOTALL):
            raise InvalidModelError(f"this file is {what}", hint=hint)
    if not re.match(_ONNX_START, head):
        raise InvalidModelError("this is not an ONNX, TFLite or NNAPI model", hint=_NOT_A_SOURCE)
    return "onnx"


def target_suffix(path: Path) -> str:
    """One of `SUFFIXES`, whatever the case of the name."""
    for suffix in SUFFIXES:
        if path.name.lower().endswith(suffix):
            return suffix
    hint = f"end its name with one of {', '.join(SUFFIXES)}"
    raise UsageError("the target's name gives no format", at=str(path), hint=hint)
