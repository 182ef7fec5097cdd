"""Write a TFLite file as C++ source, for firmware that has no file system."""

import re
from pathlib import Path

from lstmconv.formats.c_text import identifier
from lstmconv.formats.tflite.document import Document
from lstmconv.formats.tflite.micro.header import declarations

_BYTES_PER_LINE = 16
_HEADER = """\
// A TFLite model, written by lstmconv.
#ifndef {guard}
#define {guard}

extern const unsigned char {name}[];
extern const unsigned int {name}_len;

{more}#endif  // {guard}
"""
_OPENING = """\
// A TFLite model, written by lstmconv.
#include "{header}"

alignas(16) const unsigned char {name}[] = {{
"""


def write_c_array(data: bytes, path: Path, for_micro: Document | None = None) -> None:
    """Write `model.tflite.cc` and `model.tflite.h`, which declare `model_tflite`."""
    name = identifier(path.stem.lower())
    header = path.with_name(re.sub(r'["\\\n?]', "_", path.stem) + ".h")
    more = declarations(name, for_micro, data) if for_micro else ""
    header.write_text(_HEADER.format(name=name, more=more, guard=f"{name.upper()}_H_"), "utf-8")
    with path.open("w", encoding="utf-8") as file:
        file.write(_OPENING.format(header=header.name, name=name))
        for start in range(0, len(data), _BYTES_PER_LINE):
            row = data[start : start + _BYTES_PER_LINE].hex(" ").replace(" ", ", 0x")
            file.write(f"  0x{row},\n")
        file.write(f"}};\nconst unsigned int {name}_len = {len(data)};\n")
