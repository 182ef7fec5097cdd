"""Two ONNX models whose difference is an input, so that a test says exactly what it is."""

import numpy as np

import lstmconv
from tests.support import onnx_file

WHOLE_NUMBERS = np.float32([np.roll(np.arange(-4, 4), k) for k in range(8)])
"""Eight calls. Nothing rounds such numbers, so they do not drift."""


def verified(folder, bodies, x, error, weights=None, *, output=None, **options):
    """Each body computes `y` from `x` and `error`, whose first axis is of the calls."""
    type_ = {"float32": "float"}.get(x.dtype.name, x.dtype.name) + str(list(x.shape[1:]))
    ports = f"({type_} x, {type_} error) => ({output or type_} y)"
    files = [
        onnx_file(folder / f"{k}.onnx", f"{ports} {{ {body} }}", **weights or {})
        for k, body in enumerate(bodies)
    ]
    inputs = {"x": x, "error": np.broadcast_to(error, x.shape).astype(x.dtype)}
    return lstmconv.verify(*files, inputs=inputs, **options)


def codes(found):
    return {note.code for note in found.diagnostics}
