"""Recurrent ops with every feature, to be lowered and recovered."""

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, I32, constant
from tests.passes.recover.cells import INPUTS, UNITS, model_of, tensor

PROJECTED = 2


def fused_model(op, *features, batch=2, steps=4, dtype=F32):
    random = np.random.default_rng(0)
    width = PROJECTED if "projection" in features else UNITS
    lost = {"cifg": "input", "coupled_forget": "forget"}
    absent = {lost.get(feature) for feature in features}

    def array(*shape):
        return constant(random.uniform(-0.8, 0.8, shape), dtype)

    def gates(*shape, without=None):
        return tuple(None if g in absent or g == without else array(*shape) for g in op.gates)

    x = tensor(*((steps, batch) if op.time_major else (batch, steps)), INPUTS, dtype=dtype)
    optional = {
        "bias": gates(UNITS),
        "peephole": gates(UNITS, without="cell"),
        "norm": gates(UNITS),
        "projection": array(PROJECTED, UNITS),
        "projection_bias": array(PROJECTED),
        "reset_bias": array(UNITS),
        "h": tensor(batch, width, dtype=dtype),
        "c": tensor(batch, UNITS, dtype=dtype),
        "lengths": tensor(batch, dtype=I32),
    }
    chosen = {name: operand for name, operand in optional.items() if name in features}
    recurrent = gates(UNITS) if "diagonal" in features else gates(UNITS, width)
    operands = ops.Operands(x, gates(UNITS, INPUTS), recurrent, **chosen)
    return model_of(filter(None, operands.flat()), op.on(operands))
