"""What firmware relies on: forms that CMSIS-NN runs, the arena, the header, and Ethos-U's share."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import lstmconv
from lstmconv import ops
from lstmconv.executor import Executor
from lstmconv.formats.tflite.decoder import decode
from lstmconv.ir import I8, I16, Quantization, TensorType, Value, constant
from lstmconv.ops.quantization import real_values
from lstmconv.ops.quantized import Quantized
from lstmconv.runtimes.micro_arena import CORTEX_M, HOST, Arena
from tests.passes.quantize.cells import integer_cell, random_feeds
from tests.passes.quantize.support import litert, micro, model_of, ort, snr, written
from tests.support import (
    FIXTURES,
    Micro,
    OnnxRuntime,
    assert_same,
    converted,
    needs_micro,
    normal,
    onnx_file,
)

pytestmark = needs_micro
GESTURES = FIXTURES / "gestures.onnx"
INT8 = {"quantize": "int8", "calibration": normal(4, *lstmconv.load(GESTURES).inputs[0].shape[1:])}
STREAM = {"stream": 1, "state": "carry"}


def operators_in(path):
    """Each operator's name, with its inputs and its outputs."""
    for graph in decode(memoryview(path.read_bytes())).subgraphs:
        for op in graph.operators:
            ends = ([graph.tensors[k] for k in side if k >= 0] for side in (op.inputs, op.outputs))
            yield op.name, *ends


@pytest.mark.parametrize("precision", [None, "int8", "int16x8"])
@pytest.mark.parametrize("shape", [(8,), (1, 3, 8), (2, 2, 2, 3, 8)])
def test_a_dense_result_has_a_rank_that_cmsis_nn_takes(tmp_path, precision, shape):
    sizes = ",".join(map(str, shape))
    text = f"(float[{sizes}] x) => (float[{sizes}] y) {{ p = MatMul(x, w) y = Add(p, b) }}"
    source = onnx_file(tmp_path / "m.onnx", text, w=normal(8, 8, scale=0.3), b=normal(8))
    x = normal(8, *shape)
    options = {"quantize": precision, "calibration": x, "float_io": True} if precision else {}
    path = converted(source, tmp_path / "m.tflite", profile="micro", **options)
    (result,) = (y for name, _, (y,) in operators_in(path) if name == "FULLY_CONNECTED")
    assert result.type == {None: "FLOAT32", "int8": "INT8", "int16x8": "INT16"}[precision]
    assert 2 <= len(result.shape) <= (2 if precision == "int8" else 4)
    assert_same(Micro(path)(x[0]), OnnxRuntime(source)(x[0]), 0.1 if precision else 1e-5)


def test_the_kernels_of_cmsis_nn_get_four_axes_at_most(tmp_path):
    text = """(float[2,3,2,3,2] x) =>
        (float[2,3,2,3,2] t, float[3,3,2,3,3] p, float[2,3,2,3,3] m) {
        t = Transpose<perm=[4,3,2,1,0]>(x) p = Pad(x, pads)
        u = Transpose<perm=[0,1,2,4,3]>(t) m = MatMul(x, u) }"""
    source = onnx_file(tmp_path / "m.onnx", text, pads=np.int64([1, *[0] * 8, 1]))
    path, x = converted(source, tmp_path / "m.tflite", profile="micro"), normal(2, 3, 2, 3, 2)
    limited = ("TRANSPOSE", "PAD", "BATCH_MATMUL")
    assert max(len(y.shape) for name, _, (y,) in operators_in(path) if name in limited) <= 4
    assert_same(Micro(path)(x), OnnxRuntime(source)(x))


@pytest.mark.parametrize("are_inputs", [False, True])
def test_an_lstm_operator_gets_only_constant_weights(tmp_path, are_inputs):
    weights, x = (
        {"W": normal(1, 32, 8, scale=0.3), "R": normal(1, 32, 8, scale=0.3)},
        normal(5, 1, 8),
    )
    given = [x, weights.pop("W")] if are_inputs else [x]
    inputs = "float[5,1,8] x" + ", float[1,32,8] W" * are_inputs
    text = f"({inputs}) => (float[5,1,1,8] y) {{ y = LSTM<hidden_size=8>(x, W, R) }}"
    source = onnx_file(tmp_path / "m.onnx", text, **weights)
    precision = None if are_inputs else "dynamic"
    path = converted(source, tmp_path / "m.tflite", profile="micro", quantize=precision)
    assert not any("LSTM" in name for name, *_ in operators_in(path))
    assert_same(Micro(path)(*given), OnnxRuntime(source)(*given), 1e-5 if are_inputs else 0.02)


def int16(scale):
    return ops.Quantize(I16, Quantization.of(scale))


def int8_rows(*shape):
    scales = Quantization(tuple(np.linspace(0.001, 0.004, shape[0]).tolist()), (0,) * shape[0], 0)
    return constant(np.clip(normal(*shape, scale=40), -127, 127), I8, scales)


WINDOW = (1, 2), (1, 1), (1, 1), (0, 0), (0, 0)
# Each form has its input's scale, its graph, and a test of its operator's inputs.
INT16_FORMS = {
    "LOGISTIC": (
        17,
        lambda x: Quantized(ops.sigmoid, int16(2**-15))(x),
        lambda x, *_: x.quantization.scale < 8 / 3,
    ),
    "TANH": (
        3,
        lambda x: Quantized(ops.tanh, int16(2**-15))(x),
        lambda x, *_: x.quantization.scale < 8 / 3,
    ),
    "FULLY_CONNECTED": (
        0.1,
        lambda x: Quantized(ops.Dense(), int16(1e-3))(x, int8_rows(6, 4), None),
        lambda x, w, *_: w.quantization.axis is None,
    ),
    "CONV_2D": (
        0.1,
        lambda x: Quantized(ops.Conv(*WINDOW, 2), int16(1e-3))(x, int8_rows(6, 1, 2, 2), None),
        lambda x, w, *_: x.shape[-1] == w.shape[-1],
    ),
}


@pytest.mark.parametrize("name", INT16_FORMS)
def test_a_16_bit_form_that_fails_on_a_device_is_rewritten(tmp_path, name):
    scale, build, is_safe = INT16_FORMS[name]
    x = Value(TensorType(I16, (1, 2, 3, 4), Quantization.of(scale)))
    model, feeds = (
        model_of({"x": x}, {"y": build(x)}),
        {"x": normal(1, 2, 3, 4, scale=4).astype(I16)},
    )
    path = written(model, tmp_path / "m.tflite", profile="micro")
    found = list(operators_in(path))
    assert all(is_safe(*inputs) for each, inputs, _ in found if each == name)
    assert {outputs[0].type for *_, outputs in found} == {"INT16"}
    np.testing.assert_allclose(micro(path)(feeds)["y"], Executor(model)(feeds)["y"], atol=2)


@pytest.mark.parametrize("target", ["micro", "ethos-u", "onnx"])
@pytest.mark.parametrize(("factor", "shift"), [(1.5, 0), (0.8, 20)])
def test_the_scale_of_the_last_intermediate_is_kept(tmp_path, target, factor, shift):
    """LiteRT stores h in that scale, and TFLite Micro's operator ignores it."""
    rng = np.random.default_rng(3)
    (node,) = integer_cell(rng, I8, optional=False).graph.nodes
    hidden, o = node.op.hidden, replace(ops.operands_of(node), h=None, c=None)
    product = Quantization.of(hidden.scale * factor, hidden.zero_point + shift)
    y = replace(node.op, product=product).on(o)[0]
    model = model_of({"x": o.x}, {"y": y})
    source, feeds = written(model, tmp_path / "source.tflite"), random_feeds(rng, model)
    if target == "onnx":
        run = ort(converted(source, tmp_path / "m.onnx"))
    else:
        run = micro(converted(source, tmp_path / "m.tflite", profile=target))
    results = (each(feeds)["y"] for each in (litert(source), run))
    assert snr(*(real_values(each, hidden) for each in results)) > 25


def allocates(path, *sizes):
    """A failure may crash the runtime, so the sizes are tried in a process of their own."""
    code = """import sys, tflite_micro
for size in sys.argv[2:]:
    tflite_micro.runtime.Interpreter.from_file(sys.argv[1], arena_size=int(size))
    print("fits", flush=True)"""
    command = [sys.executable, "-c", code, path, *map(str, sizes)]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.count("fits")


@pytest.mark.parametrize(
    ("source", "options", "on_cortex_m4"),
    [
        (GESTURES, {}, 5072),
        (GESTURES, INT8, 3984),
        (GESTURES, INT8 | {"quantize": "int16x8"}, 5088),
        (FIXTURES / "pytorch_gru.onnx", {}, 20416),
        (FIXTURES / "denoiser.onnx", STREAM, 8224),
    ],
)
def test_the_arena_allocates_and_is_at_most_a_third_too_large(
    tmp_path, source, options, on_cortex_m4
):
    """Each number is the least that worked on a Cortex-M4 with CMSIS-NN."""
    path = converted(source, tmp_path / "m.tflite", profile="micro", **options)
    arena = Arena(path.read_bytes())
    assert allocates(path, arena.size(HOST), arena.size(HOST) * 3 // 4) == 1
    assert on_cortex_m4 <= arena.size(CORTEX_M) <= on_cortex_m4 * 4 / 3


def test_the_printed_arena_holds_the_sums_of_cmsis_nn(tmp_path):
    options = INT8 | {"quantize": "int16x8", "min_snr": 0, "inputs": INT8["calibration"]}
    result = lstmconv.convert(GESTURES, tmp_path / "m.tflite", profile="micro", **options)
    assert result.verification.arena_bytes >= 5088
    assert f"{result.verification.arena_bytes:,} bytes" in " ".join(result.notes)


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_header_has_what_firmware_needs(tmp_path):
    options = {"profile": "micro", **INT8, **STREAM}
    result = lstmconv.convert(GESTURES, tmp_path / "m.tflite.cc", verify=False, **options)
    path = converted(GESTURES, tmp_path / "m.tflite", **options)
    used = [name for name, *_ in operators_in(path)]
    methods = re.findall(r"resolver\.Add(\w+)", (tmp_path / "m.tflite.h").read_text())
    assert sorted(map(str.upper, methods)) == sorted({name.replace("_", "") for name in used})
    resolver = "".join(f"int Add{name}() {{ return ++added, 0; }}" for name in methods)
    (tmp_path / "main.cc").write_text(f"""#include <cstdio>
        #include "m.tflite.h"
        struct Resolver {{ unsigned added = 0; {resolver} }} resolver;
        int main() {{
          std::printf("%u %d %.9g %d %.9g %d", m_tflite_arena_size, m_tflite_variable_count,
            m_tflite_input0_scale, m_tflite_input0_zero_point,
            m_tflite_output0_scale, m_tflite_output0_zero_point);
          return !m_tflite_add_operators(resolver) || resolver.added != m_tflite_operator_count;
        }}""")
    subprocess.run(["c++", "-Wall", "-Werror", "main.cc"], cwd=tmp_path, check=True)
    arena, variables, *ports = map(float, subprocess.check_output(tmp_path / "a.out").split())
    assert allocates(path, int(arena))
    assert variables == used.count("READ_VARIABLE") == 2
    expected = [n for p in (*result.inputs, *result.outputs) for n in (p.scale, p.zero_point)]
    np.testing.assert_array_equal(np.float32(ports), np.float32(expected))


@pytest.mark.parametrize("options", [INT8, INT8 | STREAM | {"float_io": True}])
def test_the_operators_that_vela_leaves_to_the_cpu_are_named(tmp_path, options):
    pytest.importorskip("ethosu", reason="Vela is in the embedded extra")
    path = tmp_path / "m.tflite"
    result = lstmconv.convert(GESTURES, path, profile="ethos-u", verify=False, **options)
    command = [sys.executable, "-m", "ethosu.vela", path, "--accelerator-config=ethos-u55-128"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    left = {name for name, *_ in operators_in(tmp_path / "output" / "m_vela.tflite")}
    text = "".join(note.text for note in result.diagnostics if note.code == "partly-accelerated")
    assert set(re.findall(r"[A-Z_0-9]+", text.partition(":")[2])) == left - {"CUSTOM:ethos-u"}
