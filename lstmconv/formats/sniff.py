"""Detect a source's format from its content."""

import re
from pathlib import Path

from lstmconv.errors import InvalidModelError
from lstmconv.formats.catalog import FORMATS, ONNX, Format
from lstmconv.hints import python_line

HEAD_BYTES = 4096

_FROM_KERAS = 'export it first, with model.export("model.onnx", format="onnx") or TFLiteConverter'
_FROM_TORCH = "export it first, with torch.onnx.export"
_NOT_A_SOURCE = "name an .onnx, .tflite or .nnapi.json file"
# These files are often mistaken for models. A pattern maps to a description and a hint.
_OTHER_FILES = {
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
    rb"/\* A standalone model, written by lstmconv": (
        "standalone C, which lstmconv writes and does not read",
        "name the model that it was converted from; convert verifies the C as it writes it",
    ),
    rb"\s*<(!|html|\?xml)": ("a web page", "download the raw file"),
}

_FROM_TEXT = "import onnx; onnx.save(onnx.load('{{file}}', '{}'), '{{file}}.onnx')"
_FROM_C = (
    "import re, pathlib; text = pathlib.Path('{file}').read_text('latin-1'); "
    "digits = re.findall('0[xX](..)(?=[^0-9A-Za-z]*(?:0[xX]|[}]))', text.partition('{')[2]); "
    "pathlib.Path('{file}.tflite').write_bytes(bytes.fromhex(' '.join(digits)))"
)
# These models are written as text. A pattern maps to a description and Python that converts it.
_TEXT_MODELS = {
    rb'\s*\{\s*"ir_?[vV]ersion"': ("ONNX as JSON", _FROM_TEXT.format("json")),
    rb"(\s|#[^\n]*\n)*ir_version\s*:": ("ONNX as protobuf text", _FROM_TEXT.format("textproto")),
    rb"(\s|#[^\n]*\n)*<\s*ir_version\s*:": ("ONNX in text syntax", _FROM_TEXT.format("onnxtxt")),
    rb"(?i)[^\0]*0x54,\s*0x46,\s*0x4c,\s*0x33,": ("a TFLite model as a C array", _FROM_C),
}


def source_format(head: bytes, path: Path | None = None) -> Format:
    """Return the format of a file that starts with `head`. ONNX has no magic, so it comes last."""

    def starts_with(pattern: bytes) -> bool:
        return bool(re.match(pattern, head, re.DOTALL))

    for pattern, (what, code) in _TEXT_MODELS.items():
        if starts_with(pattern):
            line = python_line(code, path or Path("model"))
            hint = line if path else f"write it to a file named model, and run {line}"
            raise InvalidModelError(f"this file is {what}, not a binary model", hint=hint)
    for format_ in FORMATS.values():
        if format_ is not ONNX and starts_with(format_.magic):
            return format_
    for pattern, (what, hint) in _OTHER_FILES.items():
        if starts_with(pattern):
            raise InvalidModelError(f"this file is {what}", hint=hint)
    if not starts_with(ONNX.magic):
        raise InvalidModelError("this is not an ONNX, TFLite or NNAPI model", hint=_NOT_A_SOURCE)
    return ONNX
