"""The two files as a firmware engineer meets them."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import lstmconv
from lstmconv.formats.c import library
from scripts.benchmarks import board
from tests.formats.c.support import (
    CORTEX_M4,
    OPTIMIZED,
    STRICT,
    assert_identical,
    needs_board,
    needs_clang,
    needs_compiler,
    play,
    play_converted,
)
from tests.passes.quantize.support import stored
from tests.support import FIXTURES, ROOT, OnnxRuntime, assert_same, normal, onnx_file

pytestmark = needs_compiler
GESTURES, STREAMING = FIXTURES / "gestures.onnx", FIXTURES / "pytorch_streaming.onnx"
INT8 = {"quantize": "int8", "calibration": FIXTURES / "gestures_calibration.npz"}


@pytest.fixture(scope="module", params=[{}, INT8], ids=["float32", "int8"])
def gestures(request, tmp_path_factory):
    target = tmp_path_factory.mktemp("c") / "m.standalone.c"
    return lstmconv.convert(GESTURES, target, require_runtime=True, **request.param)


def compiled(source, command):
    """Give the symbols of the object file, each with the letter of its kind."""
    subprocess.run([*command.split(), "-c", source, "-o", "m.o"], cwd=source.parent, check=True)
    lines = subprocess.check_output(["nm", source.with_name("m.o")], text=True).splitlines()
    return {line.split()[-1].lstrip("_"): line.split()[-2] for line in lines}


def test_the_code_has_no_mutable_globals_and_needs_no_library(gestures):
    symbols = compiled(gestures.files[0], f"{OPTIMIZED} -ffreestanding -fno-stack-protector")
    assert set(symbols.values()) <= set("TtRr")
    assert {name for name, kind in symbols.items() if kind == "T"} == {
        "m_reset",
        "m_run",
        "m_self_test",
    }


@needs_clang
@needs_board
def test_clang_has_no_warning_and_the_header_is_cpp_too(gestures):
    source, header = gestures.files
    compiled(source, f"clang {STRICT} -Wshadow")
    for_arm = "--target=armv7em-none-eabihf -mcpu=cortex-m4 -O2 -isystem /usr/include/newlib"
    compiled(source, f"clang {STRICT} {for_arm}")
    compiled(header, "clang -x c++ -std=c++11 -pedantic -Wall -Wextra -Werror -DM_SELF_TEST")


def test_a_file_has_only_its_own_kernels(gestures):
    kernels = library.definitions().keys() & library.words_of(gestures.files[0].read_text())
    is_float = gestures.inputs[0].dtype == "float32"
    assert ("multiply_floats" in kernels, "multiply_integers" in kernels) == (
        is_float,
        not is_float,
    )
    assert "multiply_floats_by_int8" not in kernels
    assert (
        re.findall(r"^  run_(\w+)\(", gestures.files[0].read_text(), re.MULTILINE)[-1] == "dense0"
    )


@needs_board
def test_a_cortex_m4_gives_the_results_of_this_machine(gestures):
    (port,), windows = gestures.inputs, normal(4, 1, 24, 3)
    calls = [[x if port.scale is None else stored(port, x)] for x in windows]
    here, there = (play_converted(gestures, calls, each) for each in (OPTIMIZED, CORTEX_M4))
    if port.scale is None:
        assert_same([y for (y,) in there], [OnnxRuntime(GESTURES)(x)[0] for x in windows])
    else:
        assert_identical(there, here)


def test_the_self_test_finds_a_changed_weight(gestures, tmp_path):
    source, header = (tmp_path / each.name for each in gestures.files)
    header.write_text(gestures.files[1].read_text())
    pattern = r"(dense0_bias\[\d+\] = \{\n  )[^,]+"
    source.write_text(re.sub(pattern, r"\g<1>1000000", gestures.files[0].read_text()))
    with pytest.raises(ChildProcessError, match="ended with 4"):
        play(
            source, gestures.outputs, [[np.zeros((1, 24, 3), gestures.inputs[0].dtype)]], OPTIMIZED
        )


def converted_stream(folder, features=8, pads=(5, 5), **options):
    """The model is a convolution, an LSTM, and a head on the last step with a second input."""
    graph = f"""(float[1, {features}, 24] x, float[3] offset) => (float[1, 1, 3] y) {{
        c = Conv<pads={list(pads)}>(x, k)  t = Transpose<perm=[2, 0, 1]>(c)
        all, h = LSTM<hidden_size=4>(t, w, r)  z = MatMul(h, d)  y = Add(z, offset) }}"""
    weights = {"w": normal(1, 16, 2), "r": normal(1, 16, 4), "d": normal(4, 3)}
    source = onnx_file(folder / "m.onnx", graph, k=normal(2, features, 11, scale=0.02), **weights)
    return lstmconv.convert(source, folder / "m.standalone.c", stream=1, verify=False, **options)


def assert_self_test_notices(conversion, pattern, replacement):
    calls, source = [[np.zeros(p.shape, p.dtype) for p in conversion.inputs]], conversion.files[0]
    assert play_converted(conversion, calls, OPTIMIZED)
    assert not any("self-test" in note for note in conversion.notes)
    source.write_text(re.sub(pattern, replacement, source.read_text()))
    with pytest.raises(ChildProcessError, match="ended with 4"):
        play_converted(conversion, calls, OPTIMIZED)


SAMPLES = {"x": normal(20, 1, 8, 24), "offset": normal(20, 3)}
STREAMS = {
    "float32": {},
    "int8": {"quantize": "int8", "calibration": SAMPLES},
    "explicit": {"state": "explicit"},
    "unpadded": {"pads": (0, 0)},
    "flash for one call": {"features": 2100},
}


@pytest.mark.parametrize("options", STREAMS.values(), ids=STREAMS)
def test_the_self_test_sees_the_recurrent_weights_behind_a_delay(options, tmp_path):
    found = converted_stream(tmp_path, **options)
    assert_self_test_notices(found, r"(lstm0_weights_2\[\d+\][^{]*\{)[^}]+", r"\g<1>0")


def test_the_self_test_sees_the_oldest_step_of_a_history(tmp_path):
    found = converted_stream(tmp_path, pads=(10, 0))
    assert_self_test_notices(found, r"(conv0_weights\[\d+\] = \{\n  )[^,]+", r"\g<1>9")


def test_the_self_test_sees_a_history_port_that_does_not_move_on(tmp_path):
    found = converted_stream(tmp_path, features=256, state="explicit")
    assert_self_test_notices(found, r"(out_history0_out\[i\] = \w+\[i) \+ 256", r"\1")


def test_the_self_test_waits_for_a_delay_that_a_state_input_counts(tmp_path):
    graph = "(float[1, 2, 64] x) => (float[1, 2, 64] y) { y = Conv<pads=[8, 8]>(x, k) }"
    source = onnx_file(tmp_path / "m.onnx", graph, k=normal(2, 2, 17))
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", stream=1, state="explicit")
    assert_self_test_notices(found, r"(_weights\[\d+\][^{]*\{)[^}]+", r"\g<1>0")


HIDING_LAYERS = {
    "a state that is only passed on": "z = Mul(x, s)  s_out = Identity(s)",
    "a state that is never negative": "q = Mul(x, x)  s_out = Add(s, q)  z = Sqrt(s_out)",
    "a state that stays at zero": "z = Mul(x, s)  s_out = Mul(s, x)",
    "a state that cannot start at zero": "z = Div(x, s)  q = Div(s, s)  s_out = Add(q, x)",
    "a root of summed inputs": "s_out = Add(s, x)  z = Sqrt(s_out)",
    "a NaN in the first call alone": "q = Log(s)  z = Mul(q, x)  s_out = Add(s, x)",
    "an index that large inputs put out of range": """far = Constant<value_float=200.0>()
        q = Mul(x, far)  a = Abs(q)  i = Cast<to=7>(a)  z = GatherElements(table, i)
        s_out = Add(s, x)""",
    "a state that counts rows": """i = Cast<to=7>(s)  z = GatherElements(table, i)
        one = Constant<value_float=1.0>()  s_out = Add(s, one)""",
}


@pytest.mark.parametrize("layers", HIDING_LAYERS.values(), ids=HIDING_LAYERS)
def test_the_self_test_sees_the_weights_behind(layers, tmp_path):
    graph = f"""(float[1, 16] x, float[1, 16] s) => (float[1, 4] y, float[1, 16] s_out) {{
        {layers}  y = MatMul(z, u) }}"""
    source = onnx_file(tmp_path / "m.onnx", graph, u=normal(16, 4), table=normal(100, 16))
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", verify=False)
    assert_self_test_notices(found, r"(_weights\[\d+\][^{]*\{)[^}]+", r"\g<1>0")


@pytest.mark.parametrize(
    ("outputs", "notes"),
    [
        ("bool[4] y", 1),
        ("bool[4] y, float[4] s_out", 1),
        ("float[4] nan", 1),
        ("bool[4] y, float[4] z", 0),
        ("float[4] s_out", 0),
    ],
)
def test_a_self_test_whose_results_never_change_gets_a_note(outputs, notes, tmp_path):
    graph = f"""(float[4] x, float[4] s) => ({outputs}) {{
        z = Mul(x, x)  y = Greater(z, far)  s_out = Add(s, x)
        low = Sub(z, far)  nan = Sqrt(low) }}"""
    source = onnx_file(tmp_path / "m.onnx", graph, far=np.float32(1000))
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", verify=False)
    assert [note.code for note in found.diagnostics].count("self-test-loose") == notes


def test_the_header_describes_each_port(gestures):
    macros = dict(re.findall(r"#define M_(\w+) (.+)", gestures.files[1].read_text()))
    for side, port in (("INPUT", gestures.inputs[0]), ("OUTPUT", gestures.outputs[0])):
        assert int(macros[f"{side}_0_SIZE"]) == np.prod(port.shape)
        assert np.float32(macros[f"{side}_0_SCALE"][:-1]) == (port.scale or 1)
        assert macros[f"{side}_0_ZERO_POINT"] == f"({port.zero_point or 0})"


def test_each_kernel_file_compiles_alone(tmp_path):
    for file in (ROOT / "lstmconv" / "formats" / "c" / "kernels").glob("*.c"):
        subprocess.run(
            [*OPTIMIZED.split(), "-Wno-unused-function", "-fsyntax-only", file], check=True
        )
        assert set(re.findall(r"^static .*?(\w+)\(", file.read_text(), re.MULTILINE)) <= {
            *library.definitions()
        }


def test_two_contexts_are_two_streams(tmp_path):
    found = lstmconv.convert(FIXTURES / "denoiser.onnx", tmp_path / "m.standalone.c", stream=1)
    assert len(found.inputs) == len(found.outputs) == 1
    (length, width), turns = (
        lstmconv.load(FIXTURES / "denoiser.onnx").inputs[0].shape[1:],
        "turn++ % 2",
    )
    clips = normal(2, 1, length, width)
    definitions = f"""#include "m.standalone.h"
        static m_context contexts[2];
        static int turn;
        #define START m_reset(&contexts[0]), m_reset(&contexts[1])
        #define CALL m_run(&contexts[{turns}], in[0], out[0])"""
    calls = [[clip[:, [t]]] for t in range(length) for clip in clips]
    results = play(found.files[0], found.outputs, calls, definitions=definitions)
    for k, clip in enumerate(clips):
        joined = np.concatenate([y for (y,) in results[k::2]], 1)
        (whole,) = OnnxRuntime(FIXTURES / "denoiser.onnx")(clip)
        assert_same([joined[:, found.delay :]], [whole[:, : length - found.delay]])


@pytest.mark.parametrize(
    ("source", "options", "ports", "is_stateful"),
    [
        (STREAMING, {}, 3, False),
        (STREAMING, {"state": "carry"}, 1, True),
        (STREAMING, {"state": "reset"}, 1, False),
        (FIXTURES / "keras2_stateful.tflite", {}, 1, True),
        (FIXTURES / "keras2_stateful.tflite", {"state": "explicit"}, 3, False),
        (GESTURES, {"stream": 4, "state": "explicit"}, 3, False),
        (GESTURES, {"lstm": "unrolled"}, 1, False),
    ],
)
def test_state_is_where_the_mode_puts_it(source, options, ports, is_stateful, tmp_path):
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", require_runtime=True, **options)
    assert found.verification.verdict == "equivalent"
    assert (len(found.inputs), " state_" in found.files[1].read_text()) == (ports, is_stateful)


def test_a_learned_initial_state_is_in_the_header(tmp_path):
    source = FIXTURES / "pytorch_learned_state.onnx"
    shapes = {
        p.name: [n if isinstance(n, int) else 1 for n in p.shape]
        for p in lstmconv.load(source).inputs
    }
    options = {"shapes": shapes, "state": "explicit"}
    header = lstmconv.convert(source, tmp_path / "m.standalone.c", **options).files[1].read_text()
    lstmconv.convert(source, tmp_path / "m.onnx", verify=False, **options)
    listed = re.search(r"M_INPUT_1_INITIAL \{(.*)\}", header)[1].replace("f", "").split(",")
    assert_same(
        [np.float32(listed)], [np.ravel(lstmconv.load(tmp_path / "m.onnx").state[0].initial)]
    )


def test_a_dynamic_axis_is_refused_with_a_hint_that_works(command):
    arguments = "convert", FIXTURES / "pytorch_crnn.onnx", "m.standalone.c"
    refusal = command(*arguments, "--json")
    assert refusal.exit_code == 3
    assert (
        command(*arguments, *re.search(r"--shape \S+\d", refusal.stdout)[0].split()).exit_code == 0
    )


def test_names_from_the_model_stay_text(tmp_path):
    source = onnx_file(
        tmp_path / "m.onnx",
        "(float[2] a, float[2] b, float[2] c) => (float[2] y) { y = Sum(a, b, c) }",
    )
    model, names = onnx.load(source), ["*/\n#error x\n/* ??/", "int", "größe\\"]
    for port, name in zip(model.graph.input, names):
        port.name = name
    model.graph.node[0].input[:] = names
    model.graph.output[0].name = model.graph.node[0].output[0] = "{0} $int"
    onnx.save(model, source)
    found = lstmconv.convert(source, tmp_path / "2 é-x.Standalone.C", require_runtime=True)
    assert "model_2___x_run" in compiled(found.files[0], f"{OPTIMIZED} -xc")
    assert [port.name for port in found.inputs] == names


def test_the_same_model_gives_the_same_files_and_may_replace_them(gestures, tmp_path):
    options = INT8 if gestures.inputs[0].scale else {}
    for _ in range(2):
        again = lstmconv.convert(GESTURES, tmp_path / "m.standalone.c", verify=False, **options)
    assert [each.read_text() for each in again.files] == [
        each.read_text() for each in gestures.files
    ]


def test_a_header_that_someone_else_wrote_is_kept(tmp_path):
    (tmp_path / "m.standalone.h").write_text("int mine;\n")
    with pytest.raises(lstmconv.UsageError, match="did not write it"):
        lstmconv.convert(GESTURES, tmp_path / "m.standalone.c", verify=False)


def test_the_file_is_no_source(gestures):
    with pytest.raises(lstmconv.InvalidModelError, match="writes and does not read"):
        lstmconv.verify(GESTURES, gestures.files[0])


@pytest.mark.parametrize("options", [{"profile": "micro"}, {"opset": 17}, {"without_ops": ["ADD"]}])
def test_options_of_other_formats_are_refused(options, tmp_path):
    with pytest.raises(lstmconv.UsageError, match="does not apply to standalone C"):
        lstmconv.convert(GESTURES, tmp_path / "m.standalone.c", **options)


def test_narrow_weights_stay_narrow_or_get_a_note(tmp_path):
    target = tmp_path / "m.standalone.c"
    whole, small = (lstmconv.convert(GESTURES, target, quantize=q) for q in (None, "dynamic"))
    assert small.footprint.weight_bytes < 0.45 * whole.footprint.weight_bytes
    halves = lstmconv.convert(FIXTURES / "keras2_float16.tflite", target)
    assert any("float16 weights are stored as float32" in note for note in halves.notes)


def converted_with(folder, **variables):
    """Convert in a new process, as a runtime's process keeps the environment that it started in."""
    command = [sys.executable, "-m", "lstmconv", "convert", GESTURES, "m.standalone.c", "--json"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    printed = subprocess.check_output(
        command, cwd=folder, env=environment, stderr=subprocess.DEVNULL
    )
    return json.loads(printed)


def test_without_a_compiler_the_executor_stands_in(tmp_path):
    found = converted_with(tmp_path, PATH=str(tmp_path), CC="")
    assert found["verdict"] == "equivalent"
    (note,) = (each for each in found["diagnostics"] if each["code"] == "executor-used")
    assert "install gcc or clang" in note["text"]


@needs_board
def test_a_cross_compiler_in_cc_is_passed_over(tmp_path):
    assert converted_with(tmp_path, CC=board.CORTEX_M4)["notes"] == []


def test_verification_catches_wrong_code(monkeypatch, tmp_path):
    monkeypatch.setitem(library.definitions(), "tanh_of", "#define tanh_of(x) tanhf(1.01f * (x))")
    with pytest.raises(lstmconv.VerificationError, match="computes something else"):
        lstmconv.convert(GESTURES, tmp_path / "m.standalone.c")
    assert not list(tmp_path.iterdir())


def test_the_self_test_allows_for_a_model_that_magnifies_rounding_errors(tmp_path):
    graph = "(float[200, 1, 4] x) => (float[1, 1, 32] y) { all, y = RNN<hidden_size=32>(x, w, r) }"
    weights = {"w": normal(1, 32, 4, scale=0.1), "r": normal(1, 32, 32, scale=0.7)}
    source = onnx_file(tmp_path / "m.onnx", graph, **weights)
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", verify=False)
    assert play_converted(found, [[normal(200, 1, 4)]], OPTIMIZED)[0]
    assert "the self-test says little about 'y'" in found.notes[-1]


def test_the_self_test_knows_that_a_large_whole_number_was_rounded(tmp_path):
    graph = "(float[40] x) => (float[40] y) { z = Mul(x, k)  n = Add(z, c)  y = Sin(n) }"
    source = onnx_file(tmp_path / "m.onnx", graph, k=np.float32(1e8), c=np.float32(1e7))
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", verify=False)
    assert "magnifies rounding errors" in found.notes[-1]


@pytest.mark.parametrize("rounding", ["Round", "Ceil"])
def test_the_self_test_is_tight_behind_a_whole_number(rounding, tmp_path):
    graph = f"""(float[40] x) => (float[40, 3] y) {{
        s = Sigmoid(x)  z = Mul(s, four)  n = {rounding}(z)  k = Cast<to=7>(n)
        rows = Gather(table, k)  y = Tanh(rows) }}"""
    source = onnx_file(tmp_path / "m.onnx", graph, four=np.float32(4), table=normal(5, 3))
    found = lstmconv.convert(source, tmp_path / "m.standalone.c")
    assert 1e-4 < float(re.search(r"known - (\S+)f", found.files[0].read_text())[1]) < 2e-3
    assert play_converted(found, [[normal(40)]], OPTIMIZED)[0]


@pytest.mark.parametrize(
    ("tail", "precision"),
    [
        ("y = ArgMax<axis=1, keepdims=0>(z)", "int16x8"),
        ("y = Elu(z)", "int8"),
        ("y = Softmax(z)", "int16x8"),
        ("y = LogSoftmax(z)", "int8"),
    ],
)
def test_a_head_stays_in_integers(tail, precision, tmp_path):
    result = "int64[30]" if "ArgMax" in tail else "float[30, 20]"
    graph = f"(float[30, 8] x) => ({result} y) {{ z = MatMul(x, w) {tail} }}"
    source = onnx_file(tmp_path / "m.onnx", graph, w=normal(8, 20, scale=0.3))
    options = {"quantize": precision, "calibration": normal(50, 30, 8)}
    found = lstmconv.convert(source, tmp_path / "m.standalone.c", **options)
    assert "math.h" not in found.files[0].read_text()
    assert found.footprint.ram_bytes < 2 * 30 * 20 + 200
