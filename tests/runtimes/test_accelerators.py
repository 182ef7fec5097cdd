"""Whole models on CompiledModel, its GPU accelerator and LiteRT.js."""

import os
import subprocess
import sys

import numpy as np
import pytest

import lstmconv
from lstmconv.executor import Executor
from lstmconv.formats.tflite.decoder import decode
from tests.devices import Compiled, needs_browser, needs_gpu
from tests.support import (
    LiteRt,
    OnnxRuntime,
    assert_same,
    converted,
    imported,
    normal,
    onnx_file,
    operators,
)


def gru(folder, steps=7, batch=2, units=4, before="s = Identity(x)", after="y = Identity(all)"):
    graph = f"""(float[{steps}, {batch}, 3] x) => (float[?, ?, ?, ?] y) {{
        {before}
        all = GRU<hidden_size = {units}, linear_before_reset = 1, direction = "bidirectional">(s, w, r, b)
        {after}
    }}"""  # noqa: E501
    shapes = {"w": (2, 3 * units, 3), "r": (2, 3 * units, units), "b": (2, 6 * units)}
    weights = {name: normal(*shape, scale=units**-0.5) for name, shape in shapes.items()}
    numbers = {f"n{k}".replace("-", "_"): np.int64([k]) for k in (0, 1, 2, 3, 9, -3, 999)}
    return onnx_file(folder / "m.onnx", graph, **weights, **numbers)


def codes(result):
    return {note.code: note.text for note in result.diagnostics}


RESIZED = {
    "as long as the input": {},
    "strided": {"before": "s = Slice(x, n0, n999, n0, n3)"},
    "cropped, maybe to nothing": {"after": "y = Slice(all, n2, n_3, n0)"},
    "capped": {"after": "y = Slice(all, n0, n9, n0)"},
    "sorted": {"after": "y, places = TopK(all, n2)"},
    "joined": {"after": "z = Slice(all, n1, n999, n0, n2) y = Concat<axis = 0>(all, z)"},
}


@pytest.mark.parametrize("profile", ["litert", "compiled"])
@pytest.mark.parametrize("name", RESIZED)
def test_the_offered_buffers_fit_a_dynamic_output(name, profile, tmp_path):
    source = gru(tmp_path, "T", "B", **RESIZED[name])
    path = converted(source, tmp_path / "m.tflite", profile=profile)
    model, interpreter, peer = Compiled(path), LiteRt(path), OnnxRuntime(source)
    for x in (normal(7, 2, 3), normal(70, 3, 3), normal(4, 1, 3), normal(33, 1, 3)):
        (expected,) = peer(x)
        assert model.resize(x) == [expected.shape]
        assert_same(interpreter(x), [expected])
        if expected.size:
            assert_same(model(x), [expected])
    assert_same(Executor(imported(path))({"x": x}).values(), [expected])


def test_an_output_that_is_also_read_is_right(tmp_path):
    graph = """(float[T, 1, 3] x) => (float[T, 1, 4] y, float[T, 1, 4] z) {
        all = GRU<hidden_size = 4>(x, w, r)  y = Squeeze(all, one)  z = MatMul(y, m)
    }"""
    weights = {"w": normal(1, 12, 3), "r": normal(1, 12, 4), "m": normal(4, 4)}
    source, x = onnx_file(tmp_path / "m.onnx", graph, one=np.int64([1]), **weights), normal(9, 1, 3)
    path = converted(source, tmp_path / "m.tflite")
    for runtime in (Compiled, LiteRt):
        assert_same(runtime(path)(x), OnnxRuntime(source)(x))


def test_a_size_that_depends_on_the_data_gets_a_note(tmp_path):
    source = onnx_file(tmp_path / "m.onnx", "(float[5] x) => (int64[1, ?] y) { y = NonZero(x) }")
    result = lstmconv.convert(source, tmp_path / "m.tflite", profile="compiled", verify=False)
    assert "'y'" in codes(result)["buffer-needed"]


COUNTING = """trips = Cast<to = 7>(root)  first = ReduceMin<keepdims = 0>(x)
    start = Mul(first, zero)  last, y = Loop(trips, yes, start) <body = step (
        int64 k, bool go, float at
    ) => (bool on, float next, float row) { on = Identity(go) next = Add(at, one) row = Abs(at) }>
"""


@pytest.mark.parametrize("ending", ["y = Range(zero, root, one)", COUNTING], ids=["range", "loop"])
def test_a_size_without_a_formula_is_refused_with_a_shape_that_works(ending, tmp_path):
    graph = f"""(float[T] x) => (float[?] y) {{
        n = Size(x)  real = Cast<to = 1>(n)  root = Sqrt(real)  {ending}
    }}"""
    numbers = {"zero": np.float32(0), "one": np.float32(1), "yes": np.array(True)}
    source = onnx_file(tmp_path / "m.onnx", graph, **numbers)
    with pytest.raises(lstmconv.UnsupportedError, match="shapes="):
        converted(source, tmp_path / "m.tflite", profile="compiled")
    path = converted(source, tmp_path / "m.tflite", profile="compiled", shapes={"x": [100]})
    assert_same(Compiled(path)(normal(100)), [np.arange(10)])


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"quantize": "float16"}, {"profile": "compiled"}])
def test_a_gru_is_right_on_the_gpu_whatever_its_profile(options, tmp_path):
    path, x = converted(gru(tmp_path), tmp_path / "m.tflite", **options), normal(7, 2, 3)
    assert_same(Compiled(path, gpu=True)(x), LiteRt(path)(x), 1e-4)


@needs_gpu
@pytest.mark.parametrize("precision", ["float16", "int8"])
def test_a_quantized_file_stays_on_the_gpu(precision, tmp_path):
    options = {"calibration": normal(8, 3, 2, 3), "float_io": True} if precision == "int8" else {}
    source, x = gru(tmp_path, 3), normal(3, 2, 3)
    path = converted(source, tmp_path / "m.tflite", profile="gpu", quantize=precision, **options)
    model = Compiled(path, gpu=True)
    assert model.is_accelerated
    assert_same(model(x), LiteRt(path)(x), 0.05 if options else 1e-4)


@needs_gpu
@pytest.mark.parametrize(
    ("body", "left"),
    [("a = IsNaN(x) y = Where(a, z, x)", "NOT_EQUAL"), ("y = PRelu(x, z)", "PRELU")],
)
def test_a_note_names_an_operator_that_its_inputs_keep_on_the_cpu(body, left, tmp_path):
    graph = f"(float[2, 5] x, float[5] z) => (float[2, 5] y) {{ {body} }}"
    source, target = onnx_file(tmp_path / "m.onnx", graph), tmp_path / "m.tflite"
    result = lstmconv.convert(source, target, profile="gpu", verify=False)
    assert codes(result)["partly-accelerated"].endswith(f": {left}")
    assert not Compiled(target, gpu=True).is_accelerated


def test_8_bit_weights_stay_constants_of_their_layer(tmp_path):
    """XNNPACK would expand them on every call if a RESHAPE came between."""
    graph = """(float[B, 5] x) => (float[B, 7] y) {
        w = DequantizeLinear<axis = 0>(q, s)  y = Gemm<transB = 1>(x, w, b)
    }"""
    weights = {"q": np.int8(40 * normal(7, 5)), "s": np.linspace(1, 2, 7, dtype="f") / 99}
    source = onnx_file(tmp_path / "m.onnx", graph, b=normal(7), **weights)
    path = converted(source, tmp_path / "m.tflite")
    assert [each for each in operators(path) if each != "RESHAPE"][-2:] == ["DEQUANTIZE", "CONV_2D"]
    for x in (normal(3, 5), normal(0, 5)):
        assert_same(LiteRt(path)(x), OnnxRuntime(source)(x))
    assert "Conv" not in operators(converted(path, tmp_path / "back.onnx"))


@needs_gpu
def test_8_bit_weights_that_a_table_shares_are_stored_once(tmp_path):
    graph = """(int32[3] x) => (float[3, 200] y) {
        w = DequantizeLinear(q, s)  rows = Gather(w, x)  y = Gemm<transB = 1>(rows, w)
    }"""
    weights = {"q": np.int8(30 * normal(200, 100)), "s": np.float32(0.003)}
    source, x = onnx_file(tmp_path / "m.onnx", graph, **weights), np.int32([4, 0, 199])
    path = converted(source, tmp_path / "m.tflite")
    assert path.stat().st_size < 1.5 * weights["q"].size
    for runtime in (LiteRt(path), Compiled(path, gpu=True)):
        assert_same(runtime(x), OnnxRuntime(source)(x), 1e-4)


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=needs_gpu)])
def test_a_long_loop_takes_blocks_of_steps_and_is_read_back_whole(gpu, tmp_path):
    source, x = gru(tmp_path, 265), normal(265, 2, 3)
    path = converted(source, tmp_path / "m.tflite", profile="compiled")
    assert operators(path).count("WHILE") == 2
    assert_same(Compiled(path, gpu)(x), OnnxRuntime(source)(x), 1e-4)
    if not gpu:
        graphs = decode(memoryview(path.read_bytes())).subgraphs
        assert max(sum(op.name == "TANH" for op in each.operators) for each in graphs) == 5
        assert operators(converted(path, tmp_path / "back.onnx")) == ["GRU"]


@pytest.mark.parametrize("passed", ["Identity(last)", "Neg(last)"])
def test_blocks_become_one_layer_only_if_they_pass_their_state_on(passed, tmp_path):
    graph = f"""(float[3, 4, 2, 3] x, float[1, 2, 5] first) => (float[3, 4, 1, 2, 5] y) {{
        end, y = Scan<num_scan_inputs = 1, body = block (float[1, 2, 5] h, float[4, 2, 3] part)
            => (float[1, 2, 5] next, float[4, 1, 2, 5] rows) {{
            rows, last = RNN<hidden_size = 5, direction = "reverse">(part, w, r, , , h)
            next = {passed}
        }}>(first, x)
    }}"""
    source = onnx_file(tmp_path / "m.onnx", graph, w=normal(1, 5, 3), r=normal(1, 5, 5) / 3)
    path, feeds = converted(source, tmp_path / "back.onnx"), (normal(3, 4, 2, 3), normal(1, 2, 5))
    assert ("RNN" in operators(path) and "Scan" not in operators(path)) == ("Neg" not in passed)
    assert_same(OnnxRuntime(path)(*feeds), OnnxRuntime(source)(*feeds))


@needs_gpu
def test_a_dynamic_file_is_right_on_the_gpu_if_it_loads(tmp_path):
    graph = """(float[B, 6] x) => (float[B, ?, 3] y) {
        n = Shape<end = 1>(x)  shape = Concat<axis = 0>(n, n, three)
        t = Tanh(x)  u = Slice(t, zero, three, one)  y = Expand(u, shape)
    }"""
    numbers = {"zero": np.int64([0]), "one": np.int64([1]), "three": np.int64([3])}
    source = onnx_file(tmp_path / "m.onnx", graph, **numbers)
    path = converted(source, tmp_path / "m.tflite", profile="compiled")
    for x in (normal(1, 6), normal(4, 6)):
        try:
            got = Compiled(path, gpu=True)(x)
        except RuntimeError:
            continue
        assert_same(got, OnnxRuntime(source)(x), 1e-4)


@pytest.mark.parametrize(
    ("profile", "steps", "units", "form"),
    [
        ("compiled", 7, 4, "unrolled"),
        ("compiled", 20, 256, "loop"),
        ("compiled", 300, 4, "loop"),
        ("gpu", 7, 256, "unrolled"),
        ("gpu", 2000, 4, "loop"),
        ("web", 300, 4, "loop"),
    ],
)
def test_size_chooses_the_form(profile, steps, units, form, tmp_path):
    source, target = gru(tmp_path, steps, 1, units), tmp_path / "m.tflite"
    result = lstmconv.convert(source, target, profile=profile, verify=False)
    assert {layer.form for layer in result.plan} == {form}
    assert ("WHILE" in operators(target)) == (form == "loop")
    left = codes(result).get("partly-accelerated", "")
    assert ("WHILE" in left) == (form == "loop" and profile != "compiled")


@needs_gpu
def test_a_stream_for_the_gpu_is_verified_there_and_wholly_taken(tmp_path):
    target = tmp_path / "m.tflite"
    result = lstmconv.convert(gru(tmp_path, 3), target, profile="gpu", state="explicit")
    assert "GPU accelerator" in str(result.verification)
    assert "gpu-missing" not in codes(result)
    assert Compiled(target, gpu=True).is_accelerated
    assert not {"PACK", "UNPACK", "REVERSE_V2", "STRIDED_SLICE"} & set(operators(target))


@pytest.mark.skipif(sys.platform != "linux", reason="only Vulkan's devices can be hidden")
def test_without_a_device_the_cpu_stands_in_and_float16_is_still_costed(tmp_path):
    graph = "(float[1, 4] x) => (float[1, 4] y) { big = Mul(x, scale) y = Div(big, scale) }"
    source = onnx_file(tmp_path / "m.onnx", graph, scale=np.float32([1e6, 2e6, 3e6, 4e6]))
    code = "import sys, lstmconv; print(lstmconv.convert(*sys.argv[1:], profile='gpu').notes)"
    command = [sys.executable, "-c", code, source, tmp_path / "m.tflite"]
    hidden = os.environ | dict.fromkeys(
        ["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], str(tmp_path / "no")
    )
    printed = subprocess.run(command, env=hidden, capture_output=True, text=True, check=True).stdout
    assert "finds no device" in printed
    assert "overflows in 'y'" in printed


@pytest.mark.parametrize("profile", ["gpu", "web"])
def test_dynamic_sizes_are_refused_with_a_shape_that_works(profile, tmp_path):
    source, target = gru(tmp_path, "T", 1), tmp_path / "m.tflite"
    with pytest.raises(lstmconv.UnsupportedError, match=r"shapes=.*100, 1, 3"):
        converted(source, target, profile=profile)


def test_int8_ports_are_refused_for_the_web(tmp_path):
    source, target = gru(tmp_path, 2), tmp_path / "m.tflite"
    options = {"profile": "web", "quantize": "int8", "calibration": normal(4, 2, 2, 3)}
    with pytest.raises(lstmconv.UnsupportedError, match="float_io"):
        converted(source, target, **options)
    converted(source, target, float_io=True, **options)


@needs_browser
def test_tokens_masks_and_loops_run_in_a_browser(browser, tmp_path):
    graph = """(int64[5, 2] tokens, bool[5, 2, 1] mask) => (float[5, 1, 2, 4] y, bool[5, 2] late) {
        rows = Gather(table, tokens)  kept = Where(mask, rows, zero)
        y = LSTM<hidden_size = 4>(kept, w, r)  late = Less(three, tokens)
    }"""
    weights = {"table": normal(9, 3), "w": normal(1, 16, 3), "r": normal(1, 16, 4)}
    source = onnx_file(tmp_path / "m.onnx", graph, zero=np.float32(0), three=np.int64(3), **weights)
    tokens, mask = np.arange(10).reshape(5, 2) % 9, normal(5, 2, 1) < 0.5
    expected = OnnxRuntime(source)(tokens, mask)
    for form in ("auto", "loop"):
        target = tmp_path / f"{form}.tflite"
        lstmconv.convert(source, target, profile="web", lstm=form, verify=form == "auto")
        for accelerator in ("wasm", "webgpu"):
            got = browser.run(target, accelerator, np.int32(tokens), np.int32(mask))
            assert_same(got, expected, 1e-4)
