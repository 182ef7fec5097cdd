"""The C output is compiled, run on the recorder, and must come back as the same model."""

import os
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
from tests.formats.nnapi.native import BAD_DATA, UNAVAILABLE_DEVICE, link, needs_cc
from tests.support import FIXTURES

pytestmark = needs_cc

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


def compiled(folder, recorder, main=MAIN, *more):
    (folder / "main.c").write_text(main)
    link(folder, recorder, "main.c", *more or ["model.c"])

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


AIMED = """
#include <android/NeuralNetworks.h>
#include <stdio.h>
#include <stdlib.h>

int aim(ANeuralNetworksModel* model, const ANeuralNetworksDevice* const* devices, uint32_t count,
    ANeuralNetworksCompilation** compilation) {
    const char* name;
    ANeuralNetworksDevice_getName(devices[0], &name);
    printf("%u %s ", count, name);
    return ANeuralNetworksCompilation_createForDevices(model, devices, count, compilation);
}

#define ANeuralNetworksCompilation_createForDevices aim
#define ANeuralNetworksExecution_setLoopTimeout(execution, ns) (printf("%g", (double)(ns)) < 0)
#include "model.c"

int main(void) {
    static char buffer[64];
    model_session* session;
    int status = model_build_for_device(getenv("DEVICE"), -1, 0, &session);
    if (!status) status = model_run(session, (const void*[]){buffer, buffer}, (void*[]){buffer});
    model_free(session);
    return status;
}
"""


def test_device_and_loop_timeout(recorder, tmp_path):
    write(read(saved(counting_loop(), tmp_path)), tmp_path / "model.c")
    execute = compiled(tmp_path, recorder, AIMED, "-D__ANDROID_API__=30")
    results = [execute(DEVICE="nnapi-reference"), execute(), execute(DEVICE="absent")]
    assert [(each.returncode, each.stdout) for each in results] == [
        (0, b"1 nnapi-reference 1.5e+10"),
        (0, b"1.5e+10"),
        (UNAVAILABLE_DEVICE, b""),
    ]


def test_plain_model_needs_no_later_call_on_an_early_android(recorder, tmp_path):
    write(traced(ops.tanh, floats(2))[0], tmp_path / "model.c")
    later = ["Compilation_createForDevices", "_getDeviceCount", "Execution_setLoopTimeout"]
    missing = [f"-DANeuralNetworks{name}=missing_{k}" for k, name in enumerate(later)]
    execute = compiled(tmp_path, recorder, MAIN, "model.c", "-D__ANDROID_API__=27", *missing)
    assert execute().returncode == 0
