"""A refusal lists every cause once, and what it says to try works when it is pasted."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import lstmconv
from lstmconv.formats.tflite import exporter
from tests.regressions.support import FILES
from tests.support import FIXTURES, normal, onnx_file

WEIGHTS = {
    "W": normal(1, 16, 3),
    "R": normal(1, 16, 4),
    "zero": np.int64([0]),
    "square": np.int64([2, 2]),
    "limit": np.float32(0),
}
LAYER = '"", h = LSTM<hidden_size=4>(a, W, R)'
GRAPHS = {
    "unknown at the end": "(float[5,1,3] a) => (float[] y) "
    f"{{ {LAYER} m = Reshape(h, square) y = Det(m) }}",
    "unknown at the start": f"(float[5,1,3] x) => (float[] h) {{ a = vendor.Filter(x) {LAYER} }}",
    "unknown at both": f"""(float[5,1,3] x) => (float[] y) {{
        a = vendor.Filter(x) {LAYER} b = Tanh(h) c = vendor.Decode(b) y = vendor.Join(c) }}""",
    "bfloat16 input": f"(bfloat16[5,1,3] x) => (float[] h) {{ a = Cast<to=1>(x) {LAYER} }}",
    "size from data": "(float[5,1,3] a) => (int64[] y) "
    f"{{ {LAYER} c = Less(h, limit) y = NonZero(c) }}",
    "length from an input": "(float[5,1,3] x, int64[1] n) => (float[] h) "
    f"{{ a = Slice(x, zero, n) {LAYER} }}",
    "axis from an input": "(float[5,3] x, int64[1] axis) => (float[] y) { y = ReduceSum(x, axis) }",
    "float64": "(double[3] x) => (double[3] y) { y = Tanh(x) }",
}
REFUSED = [
    *((name, ["m.tflite"]) for name in GRAPHS if "from" not in name),
    ("axis from an input", ["m.tflite"]),
    *((name, ["m.nnapi.json"]) for name in ["size from data", "length from an input"]),
    ("length from an input", ["m.tflite", "--lstm", "unrolled"]),
    (FILES / "string_lookup/m.tflite", ["m.onnx"]),
    (FILES / "ctc_decoder/m.tflite", ["m.onnx"]),
    (FILES / "ctc_decoder/m.onnx", ["m.tflite", "--profile", "micro"]),
    (FILES / "signatures/m.tflite", ["m.tflite"]),
    (FIXTURES / "pytorch_crnn.onnx", ["m.nnapi.json"]),
    (FIXTURES / "pytorch_gru.onnx", ["m.tflite", "--lstm", "fused"]),
    (FIXTURES / "keras2_long_memory.tflite", ["m.onnx", "--lstm", "fused"]),
    (FIXTURES / "keras2_stateful.tflite", ["m.onnx", "--state", "carry"]),
    (FIXTURES / "keras3_last_step.tflite", ["m.nnapi.json", "--lstm", "loop"]),
]


def build(graph):
    return onnx_file(Path("source.onnx"), graph, **{k: v for k, v in WEIGHTS.items() if k in graph})


def flags_in(hint):
    """The options that a hint starts with."""
    return shlex.split(re.match(r"(--[\w-]+( (?!to )('[^']*'|\S*[^\s,]))? ?)+", hint)[0])


@pytest.mark.parametrize(
    ("source", "arguments"), REFUSED, ids=lambda each: getattr(each, "name", None)
)
def test_a_hint_works_when_it_is_pasted(source, arguments, command):
    source = build(GRAPHS[source]) if source in GRAPHS else source
    refusal = command("convert", source, *arguments)
    assert refusal.exit_code == 3
    for hint in set(re.findall(r"^  try +(.*)", refusal.stderr, re.MULTILINE)):
        result = command("convert", source, *arguments, *flags_in(hint))
        assert result.exit_code == 0, f"{hint}\n{result.stderr}"


def test_one_entry_for_each_kind_of_operator_with_a_count(command):
    chain = " ".join(f"v{k + 1} = vendor.Step(v{k})" for k in range(68))
    with pytest.raises(lstmconv.UnsupportedError) as caught:
        lstmconv.convert(
            build(f"(float[2,2] v0) => (float[] y) {{ {chain} y = Det(v68) }}"), "m.tflite"
        )
    assert [each.at for each in caught.value.problems] == [
        "node 0 (ONNX vendor.Step), and 67 more",
        "node 68 (ONNX Det)",
    ]


def test_causes_in_the_source_and_in_the_target_come_at_once(command):
    source = build("(float[n,2,2] x) => (float[n] y) { y = Det(x) }")
    stderr = command("convert", source, "m.nnapi.json").stderr
    assert "Det is not supported" in stderr and "NNAPI needs fixed sizes" in stderr


def test_a_file_that_cannot_be_read_back_is_our_bug_and_not_a_damaged_input(command, monkeypatch):
    monkeypatch.setattr(exporter, "encode", lambda document, file: file.write(b"\0\0\0\0TFL3"))
    result = command("convert", FIXTURES / "gestures.onnx", "m.tflite")
    assert result.exit_code == 4
    assert "lstmconv has a bug" in result.stderr and ".lstmconv-" not in result.stderr
