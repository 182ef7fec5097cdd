"""Spells names, strings and numbers for the writers of C source."""

import re
from pathlib import Path
from string import ascii_letters, digits

import numpy as np

from lstmconv.errors import UsageError
from lstmconv.ir import F32, I64, Array, DType

_PLAIN_CHARACTERS = frozenset(f"{ascii_letters}{digits} _.:-".encode())
_MACROS = {
    "inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN", str(np.iinfo(I64).min): "INT64_MIN",
}  # fmt: skip


def identifier(text: str) -> str:
    name = re.sub(r"\W", "_", text, flags=re.ASCII)
    return name if name[:1].isalpha() else f"model_{name}"


def header_beside(source: Path) -> Path:
    header = source.with_suffix(".h")
    if re.search(r'["\\\n\r]|\?\?', header.name):
        why = "C cannot include a header of this name"
        raise UsageError(
            why, at=header.name, hint="a name without quotes, backslashes or question marks"
        )
    return header


def c_string(text: str) -> str:
    """Return a string literal. It is safe inside a comment too."""
    encoded = text.encode(errors="replace")
    return '"' + "".join(chr(k) if k in _PLAIN_CHARACTERS else f"\\{k:03o}" for k in encoded) + '"'


def c_type(dtype: DType) -> str:
    return {"float32": "float", "float64": "double", "bool": "bool"}.get(dtype.name, f"{dtype}_t")


def c_numbers(data: Array) -> list[str]:
    """Return a literal for each element. A float has the fewest digits that give its bits."""
    flat = data.ravel()
    if flat.dtype == F32:
        return [_MACROS.get(text) or f"{text}f" for text in map(str, flat)]
    return [_MACROS.get(text, text) for text in map(str.lower, map(str, flat.tolist()))]
