"""Write the file that holds a document's large constants."""

from pathlib import Path

import numpy as np

from lstmconv.errors import UnsupportedError
from lstmconv.formats.files import END_MARK
from lstmconv.formats.nnapi.document import Document, Operand
from lstmconv.hints import Option
from lstmconv.ir.pool import ArrayPool

_ALIGNMENT = 64
_MAX_BYTES = 2**32 - 1


def write_pool(document: Document, path: Path) -> dict[Operand, int]:
    """Write the large constants, and return their offsets. With none, no file is written."""
    pool, firsts, offsets, end = ArrayPool(), {}, {}, 0
    for operand in document.operands():
        if operand.is_pooled and operand.data is not None:
            key = id(pool.intern(operand.data))
            if key not in firsts:
                firsts[key] = operand, end + -end % _ALIGNMENT
                end = firsts[key][1] + operand.nbytes
            offsets[operand] = firsts[key][1]
    if end > _MAX_BYTES:
        why = f"the weights take {end:,} bytes, and NNAPI's offsets end at 4 GiB"
        raise UnsupportedError(why, hint=Option("quantize", "float16"))
    if offsets:
        with path.open("wb") as file:
            for operand, offset in firsts.values():
                file.write(bytes(offset - file.tell()))
                file.write(np.ascontiguousarray(operand.data).data)
            file.write(END_MARK)
    return offsets
