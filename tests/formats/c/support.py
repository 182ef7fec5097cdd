"""Standalone C, built as its users build it: with warnings as errors, here and for a Cortex-M4."""

import os
import shutil

import numpy as np
import pytest

from lstmconv.executor import Executor
from lstmconv.formats.c.lowering import lowered
from lstmconv.formats.c.target import STANDALONE
from lstmconv.ir import Graph, Model, Port
from scripts.benchmarks import board
from tests.support import exported, legalized

STRICT = "-std=c99 -pedantic -Wall -Wextra -Werror -DM_SELF_TEST"
SANITIZED = f"cc {STRICT} -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover"
OPTIMIZED = f"cc {STRICT} -O2"
CORTEX_M4 = f"{board.CORTEX_M4} {STRICT}"

needs_compiler = pytest.mark.skipif(
    os.name != "posix" or not shutil.which("cc"), reason="needs a C compiler and a POSIX system"
)
needs_clang = pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
needs_board = pytest.mark.skipif(not board.IS_INSTALLED, reason="needs arm-none-eabi-gcc and QEMU")
HERE_AND_ON_BOARD = [
    pytest.param(SANITIZED, id="sanitized"),
    pytest.param(CORTEX_M4, id="cortex-m4", marks=needs_board),
]


def model_with(inputs, outputs, states=()):
    """The last inputs and outputs belong to the states."""
    counts = (len(side) - len(states) for side in (inputs, outputs))
    ports = (tuple(Port(f"{stem}{k}") for k in range(n)) for stem, n in zip("xy", counts))
    return Model(Graph(tuple(inputs), tuple(outputs)), *ports, tuple(states))


def play(source, outputs, calls, compiler=SANITIZED, definitions=None):
    """Run the self-test and then the calls. `outputs` have a type and a shape, as ports do."""
    blanks = [np.zeros(each.shape, each.dtype) for each in outputs]
    usual = board.calls_of_standalone(source, len(calls[0]), len(blanks), self_test=True)
    return board.run(compiler, source, definitions or usual, calls, blanks).results


def play_converted(conversion, calls, compiler=SANITIZED):
    return play(conversion.files[0], conversion.outputs, calls, compiler)


def play_model(model, calls, folder, compiler=SANITIZED):
    exported(model, folder / "m.standalone.c")
    return play(folder / "m.standalone.c", model.output_values, calls, compiler)


def executed(model, calls):
    run, names = Executor(model), [port.name for port in model.inputs]
    return [list(run(dict(zip(names, call))).values()) for call in calls]


def executed_as_c(model, calls):
    """Run the model in the integer arithmetic of its C."""
    return executed(lowered(legalized(model, STANDALONE)), calls)


def assert_identical(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_array_equal(a, b, strict=True)
