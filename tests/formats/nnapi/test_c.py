"""The C output is compiled, run on the recorder, and must come back as the same model."""

import ctypes
import os
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.formats.files import Source
from lstmconv.formats.nnapi.codes import RELAXED
from lstmconv.formats.nnapi.json_reader import parse
from lstmconv.ir import F16, I8, Port, Quantization, constant
from tests.formats.nnapi.graphs import (
    assert_same,
    counting_loop,
    floats,
    kernel_case,
    read,
    run,
    saved,
    traced,
    write,
)
from tests.support import FIXTURES

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-std=c11"]
BAD_DATA, BAD_STATE = 4, 6
MAIN = """
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include "model.h"

static char buffer[1 << 16];

int main(int argc, char** argv) {
    const void* inputs[MODEL_INPUTS];
    void* outputs[MODEL_OUTPUTS];
    for (int k = 0; k < MODEL_INPUTS; k++) inputs[k] = buffer;
    for (int k = 0; k < MODEL_OUTPUTS; k++) outputs[k] = buffer;
    fputs(MODEL_INPUT_0_NAME, stdout);
    model_session* session;
    int status = model_build(open(MODEL_WEIGHTS_FILE, O_RDONLY), atoi(argv[argc - 1]), &session);
    if (!status) status = model_run(session, inputs, outputs);
    model_free(session);
    return status;
}
"""


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorder")
    lstmconv.write_recorder(folder)
    sources = sorted(folder.glob("*.c"))
    library = folder / "libneuralnetworks.so"
    subprocess.run(["cc", *STRICT, "-shared", "-fPIC", "-o", library, *sources], check=True)
    return folder


def compiled(folder, recorder):
    (folder / "main.c").write_text(MAIN)
    link = [f"-I{recorder}", f"-L{recorder}", "-lneuralnetworks", f"-Wl,-rpath,{recorder}"]
    subprocess.run(
        ["cc", *STRICT, "main.c", "model.c", "-o", "main", *link], cwd=folder, check=True
    )

    def execute(offset=0, **environment):
        command = [folder / "main", str(offset)]
        return subprocess.run(
            command, cwd=folder, capture_output=True, env=os.environ | environment
        )

    return execute


def outline(path):
    """All of a graph file but its names, and where it keeps its constants."""
    document = parse(Source(memoryview(path.read_bytes()), path))

    def operand(o):
        data = None if o.data is None else o.data.tobytes()
        return o.type, o.dimensions, o.is_omitted, o.quantization, data

    def graph(g):
        index = g.indexes().__getitem__
        wiring = [(o.type, [*map(index, o.inputs)], [*map(index, o.outputs)]) for o in g.operations]
        return [*map(operand, g.operands)], wiring, [*map(index, g.inputs + g.outputs)]

    return document.relaxed, [*map(graph, document.subgraphs.values())]


def odd_constants():
    weights = constant(np.arange(-6, 6).reshape(3, 4), I8, Quantization.of([0.5, 1e-7, 3], 0, 0))
    extremes = [np.inf, -np.inf, -0.0, 1e-45, 6e-8, 65504, 1 / 3]

    def function(x, half):
        limits = [ops.maximum(half, constant(extremes, F16)), constant(extremes, np.float32)]
        return [ops.dense(x, ops.dequantize(weights)), *limits, constant([-(2**31), 7], np.int32)]

    return replace(traced(function, floats(2, 4), np.zeros(7, F16))[0], annotations={RELAXED: True})


def test_whole_model(recorder, tmp_path):
    source = FIXTURES / "gestures.onnx"
    assert lstmconv.convert(source, tmp_path / "model.c").verification.verdict == "equivalent"
    assert compiled(tmp_path, recorder)().returncode == 0
    assert lstmconv.verify(source, tmp_path / "model-1.nnapi.json").verdict == "equivalent"


@pytest.mark.parametrize("name", ["cross_linked", "sequence_float16", "odd constants", "loop"])
def test_recording_is_the_same_graph(name, recorder, tmp_path):
    if name == "odd constants":
        model = odd_constants()
    else:
        model = read(saved(counting_loop(), tmp_path) if name == "loop" else kernel_case(name)[0])
    write(model, tmp_path / "model.c")
    write(model, tmp_path / "direct.nnapi.json")
    assert compiled(tmp_path, recorder)().returncode == 0
    last = max(tmp_path.glob("model-*.nnapi.json"))
    assert outline(last) == outline(tmp_path / "direct.nnapi.json")


def test_weights_inside_another_file_and_failures(recorder, tmp_path):
    source, feeds, expected = kernel_case("cross_linked")
    write(read(source), tmp_path / "model.c")
    execute, weights = compiled(tmp_path, recorder), tmp_path / "model.weights.bin"
    assert execute(100).returncode == BAD_DATA
    weights.write_bytes(bytes(100) + weights.read_bytes())
    failed = execute(100, LSTMCONV_RECORD_DIR="missing")
    assert failed.returncode
    assert b"cannot save missing/model-1.nnapi.json" in failed.stderr
    assert [execute(100).returncode for _ in range(2)] == [0, 0]
    assert_same(run(read(tmp_path / "model-2.nnapi.json"), feeds), expected.values())


def test_names_never_become_code(recorder, tmp_path):
    name = '*/ "; #error ??/\n\\ $name %s é1'
    model = replace(traced(ops.tanh, floats(2))[0], inputs=(Port(name),))
    write(model, tmp_path / "model.c")
    assert compiled(tmp_path, recorder)().stdout.decode() == name


def test_recorder_sorts_operations_and_rejects_misuse(recorder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    library, model = ctypes.CDLL(recorder / "libneuralnetworks.so"), ctypes.c_void_p()

    class OperandType(ctypes.Structure):
        _fields_ = tuple(
            zip("abcde", [ctypes.c_int32] * 2 + [ctypes.c_void_p, ctypes.c_float, ctypes.c_int32])
        )

    def call(name, *arguments):
        return getattr(library, f"ANeuralNetworksModel_{name}")(model, *arguments)

    def listed(*items):
        return len(items), (ctypes.c_uint32 * len(items))(*items)

    library.ANeuralNetworksModel_create(ctypes.byref(model))
    rank, shape = listed(2)
    for _ in range(3):
        assert not call("addOperand", ctypes.byref(OperandType(3, rank, ctypes.addressof(shape))))
    negate, exponential = 67, 49
    assert call("setOperandValue", 0, b"1234", ctypes.c_size_t(4)) == BAD_DATA
    assert call("addOperation", negate, *listed(3), *listed(2)) == BAD_DATA
    assert not call("addOperation", negate, *listed(1), *listed(2))
    assert not call("addOperation", exponential, *listed(0), *listed(1))
    assert not call("identifyInputsAndOutputs", *listed(0), *listed(2))
    assert [call("finish"), call("finish")] == [0, BAD_STATE]
    call("free")
    (_, [(_, wiring, _)]) = outline(tmp_path / "model-1.nnapi.json")
    assert wiring == [("EXP", [0], [1]), ("NEG", [1], [2])]
