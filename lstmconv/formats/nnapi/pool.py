"""The file that holds a document's large constants."""

from pathlib import Path

import numpy as np

from lstmconv.errors import UnsupportedError
from lstmconv.formats.nnapi.document import Document, Operand
from lstmconv.hints import Hint, Option

_ALIGNMENT = 64
_MAX_BYTES = 2**32 - 1


def write_pool(document: Document, path: Path) -> dict[Operand, int]:
    """Each large constant's offset. With no such constant, no file is written."""
    offsets, end = {}, 0
    for operand in document.operands():
        if operand.is_pooled:
            offsets[operand] = end + -end % _ALIGNMENT
            end = offsets[operand] + operand.nbytes
    if end > _MAX_BYTES:
        why = f"the weights take {end:,} bytes, and NNAPI's offsets end at 4 GiB"
        raise UnsupportedError(
            why, hint=Hint("{}, or {}", Option("quantize", "float16"), Option("keep_outputs"))
        )
    if offsets:
        with path.open("wb") as file:
            for operand, offset in offsets.items():
                file.write(bytes(offset - file.tell()))
                file.write(np.ascontiguousarray(operand.data).data)
    return offsets
