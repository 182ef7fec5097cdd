"""The self-checking program, run on a driver that computes the graphs which the program builds."""

import json
import os
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import lstmconv
from lstmconv.api import making
from tests.formats.nnapi.graphs import read, run
from tests.formats.nnapi.native import link, needs_cc

pytestmark = needs_cc
DEVICE = "lstmconv-recorder"
FEW = [
    ("sequence", ["peephole", "weight-inputs", "state-outputs"]),
    ("bidirectional", ["layer-norm", "float16"]),
    ("step", ["relaxed"]),
    ("step", ["int8", "layer-norm", "projection", "h-input", "c-input", "state-outputs"]),
    ("step", ["uint8", "h-input", "c-input"]),
]
# The recorder saves each graph. This hands its inputs to the test, and waits for the outputs.
DRIVER = """
#include <android/NeuralNetworks.h>
#include <stdio.h>
#include <stdlib.h>

static struct { const void* bytes; size_t size; } given[99];
static struct { void* bytes; size_t size; } wanted[9];
static int given_count, wanted_count;

#define ANeuralNetworksExecution_setInput(e, k, t, b, n) \\
    (given[k].bytes = b, given[k].size = n, given_count = k + 1, \\
        ANeuralNetworksExecution_setInput(e, k, t, b, n))
#define ANeuralNetworksExecution_setOutput(e, k, t, b, n) \\
    (wanted[k].bytes = b, wanted[k].size = n, wanted_count = k + 1, \\
        ANeuralNetworksExecution_setOutput(e, k, t, b, n))
#define ANeuralNetworksDevice_getFeatureLevel(d, level) \\
    (getenv("LEVEL") ? *(level) = atoi(getenv("LEVEL")), 0 : \\
        ANeuralNetworksDevice_getFeatureLevel(d, level))
#define ANeuralNetworksModel_getSupportedOperationsForDevices(m, d, n, flags) \\
    (getenv("DECLINE") ? *(flags) = false : \\
        ANeuralNetworksModel_getSupportedOperationsForDevices(m, d, n, flags))
#define ANeuralNetworksExecution_compute(e) (getenv("IDLE") ? atoi(getenv("IDLE")) : compute())
#pragma GCC poison ANeuralNetworksCompilation_create

static int compute(void) {
    FILE* file = fopen("inputs.bin", "wb");
    for (int k = 0; k < given_count; k++) fwrite(given[k].bytes, 1, given[k].size, file);
    fclose(file);
    fputs("compute\\n", stderr);
    for (int k = 0; k < wanted_count; k++) {
        if (!fread(wanted[k].bytes, wanted[k].size, 1, stdin)) abort();
    }
    return 0;
}

#include "lstm.c"
"""


@pytest.fixture(scope="module")
def program(recorder, tmp_path_factory, request):
    def few(base, *_):
        return [(names, replace(base, kind=kind, features=frozenset(names))) for kind, names in FEW]

    folder = tmp_path_factory.mktemp("suite")
    with pytest.MonkeyPatch.context() as patch:
        if not request.config.getoption("--thorough"):
            patch.setattr(making, "suite", few)
        lstmconv.make(folder / "lstm.c", all=True, verify=False)
    (folder / "driver.c").write_text(DRIVER)
    return link(folder, recorder, "driver.c")


def computed(graph, inputs):
    model = read(graph)
    with inputs.open("rb") as file:
        values = model.input_values
        arrays = [np.fromfile(file, v.dtype, v.type.size).reshape(v.shape) for v in values]
    return run(model, dict(enumerate(arrays)))


@pytest.fixture
def execute(program, tmp_path):
    """Gives the exit code and each case's result. `spoil` changes the outputs in place."""

    def execute(*arguments, spoil=lambda outputs: None, **environment):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        options = {"cwd": tmp_path, "env": os.environ | environment, "bufsize": 0}
        with subprocess.Popen([program, *arguments], **options, **pipes) as child:
            graph = None
            for line in map(bytes.decode, child.stderr):
                if "saved" in line:
                    graph = tmp_path / line.split()[-1]
                elif line == "compute\n":
                    outputs = [each.copy() for each in computed(graph, tmp_path / "inputs.bin")]
                    spoil(outputs)
                    child.stdin.write(b"".join(each.tobytes() for each in outputs))
            report = child.stdout.read().decode()
        return child.returncode, dict(re.findall(r"(\S+): (\w+ \(.*\))", report))

    return execute


def verdicts(results):
    return {each.split()[0] for each in results.values()}


def test_right_driver_passes_every_case(execute, program):
    index = json.loads(program.with_name("lstm.index.json").read_text())
    code, results = execute(DEVICE)
    assert (code, verdicts(results), index["program"]) == (0, {"pass"}, "lstm.c")
    assert [f"{name}.c" for name in results] == [case["model"] for case in index["cases"]]


def test_one_wrong_element_fails(execute):
    def spoil(outputs):
        last = outputs[-1]
        last.flat[-1] += 0.02 * (1 + abs(last.flat[-1])) if last.dtype.kind == "f" else 2

    code, results = execute(DEVICE, spoil=spoil)
    assert (code, verdicts(results)) == (1, {"fail"})
    assert all("; 1 of its" in each for each in results.values())


@pytest.mark.parametrize("error", [1e-3, np.nan])
def test_tolerance_follows_the_precision(error, execute, program):
    def spoil(outputs):
        outputs[0].flat[0] += error if outputs[0].dtype.kind == "f" else 1

    code, results = execute(DEVICE, spoil=spoil)
    cases = json.loads(program.with_name("lstm.index.json").read_text())["cases"]
    lenient = {"int8", "uint8"} | ({"float16", "relaxed"} if error < 1 else set())
    assert code == 1
    assert [each.startswith("fail") for each in results.values()] == [
        lenient.isdisjoint(case["features"]) for case in cases
    ]


def test_driver_that_writes_nothing_or_gives_an_error_fails(execute):
    for result, why in [("0", "elements differ"), ("5", "executing gave result code 5")]:
        code, results = execute(DEVICE, IDLE=result)
        assert (code, verdicts(results)) == (1, {"fail"})
        assert all(why in each for each in results.values())


def test_unsupported_cases_are_not_failures(execute):
    code, results = execute(DEVICE, "int8", LEVEL="29")
    assert (code, verdicts(results)) == (0, {"pass", "unsupported"})
    assert all(("-int8" in name) == ("level 4" in each) for name, each in results.items())
    code, results = execute(DEVICE, DECLINE="1")
    assert (code, verdicts(results)) == (3, {"unsupported"})


@pytest.mark.parametrize(
    ("arguments", "why"),
    [([], "nnapi-reference"), (["npu"], "no device named npu"), ([DEVICE, "gru"], "no case")],
)
def test_wrong_command(arguments, why, program):
    result = subprocess.run([program, *arguments], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert why in result.stderr
