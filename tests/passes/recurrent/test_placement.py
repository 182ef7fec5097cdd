"""What a target's operator lacks: the cell clip in ONNX, and each TFLite runtime's limits."""

import shutil
import subprocess

import numpy as np
import pytest
from ai_edge_litert.compiled_model import CompiledModel

import lstmconv
from tests.formats.test_lstm_options import draw_tflite
from tests.passes.test_state import inputs_for
from tests.support import (
    FIXTURES,
    LiteRt,
    Micro,
    OnnxRuntime,
    assert_same,
    converted,
    fused_count,
    needs_micro,
    normal,
    onnx_file,
    operators,
    runtime,
)

LONG_MEMORY = FIXTURES / "keras2_long_memory.tflite"
PROFILED = [FIXTURES / "keras3_state_io.tflite", FIXTURES / "pytorch_streaming.onnx"]


def test_a_cell_clip_that_can_act_makes_a_loop_and_the_note_names_the_way_out(tmp_path):
    result = lstmconv.convert(LONG_MEMORY, tmp_path / "m.onnx")
    assert "Scan" in operators(result.files[0])
    assert any("cell clip" in note and "drop_cell_clip=True" in note for note in result.notes)
    with pytest.raises(lstmconv.UnsupportedError, match="drop_cell_clip=True"):
        converted(LONG_MEMORY, tmp_path / "m.onnx", lstm="fused")


def test_dropping_the_clip_fuses_and_reports_the_drift(tmp_path):
    result = lstmconv.convert(LONG_MEMORY, tmp_path / "m.onnx", drop_cell_clip=True)
    assert fused_count(result.files[0]) == 1
    assert max(c.max_error for c in result.verification.checks if c.purpose == "drift") > 0.1


def test_a_clip_that_cannot_act_within_the_sequence_stays_fused(tmp_path):
    source = FIXTURES / "keras2_bidirectional.tflite"
    target, (x,) = converted(source, tmp_path / "m.onnx"), inputs_for(source)
    assert operators(target).count("LSTM") == 2
    assert_same(OnnxRuntime(target)(30 * x), LiteRt(source)(30 * x))


@pytest.mark.parametrize("source", PROFILED, ids=lambda path: path.stem)
@pytest.mark.parametrize("form", ["auto", "loop", "unrolled"])
def test_micro_output_runs_on_micro_call_after_call(source, form, tmp_path):
    target = converted(source, tmp_path / "m.tflite", profile="micro", lstm=form)
    assert bool(fused_count(target)) == (form == "auto")
    ours, theirs = Micro(target), runtime(source)
    for seed in range(4):
        assert_same(ours(*inputs_for(source, seed)), theirs(*inputs_for(source, seed)))


@pytest.mark.parametrize("name", ["pytorch_gru.onnx", "keras2_masked.tflite"])
@needs_micro
def test_loops_that_slice_gates_or_read_a_mask_run_on_micro(name, tmp_path):
    result = lstmconv.convert(FIXTURES / name, tmp_path / "m.tflite", profile="micro", lstm="loop")
    assert "WHILE" in operators(result.files[0])
    assert "Micro" in result.verification.gates[0].other


@pytest.mark.parametrize("seed", range(16))
def test_any_lstm_is_fitted_to_micro(seed, tmp_path):
    x = draw_tflite(seed, tmp_path / "source.tflite")
    call = Micro(converted(tmp_path / "source.tflite", tmp_path / "m.tflite", profile="micro"))
    for _ in range(2):
        assert_same(call(x), LiteRt(tmp_path / "source.tflite")(x), 1e-4)


@needs_micro
def test_cifg_and_two_directions_stay_fused_on_micro(tmp_path):
    (case,) = lstmconv.make(
        tmp_path / "source.tflite", kind="bidirectional", features=["cifg"], verify=False
    )
    result = lstmconv.convert(case.model, tmp_path / "m.tflite", profile="micro")
    assert operators(result.files[0]).count("UNIDIRECTIONAL_SEQUENCE_LSTM") == 2
    assert result.verification.arena_bytes > 0


@pytest.mark.parametrize("source", PROFILED, ids=lambda path: path.stem)
def test_compiled_output_runs_on_compiled_model_call_after_call(source, tmp_path):
    model = CompiledModel.from_file(
        str(converted(source, tmp_path / "m.tflite", profile="compiled"))
    )
    inputs, outputs = model.create_input_buffers(0), model.create_output_buffers(0)
    for seed in range(4):
        expected = runtime(source)(*inputs_for(source, seed))
        for buffer, array in zip(inputs, inputs_for(source, seed)):
            buffer.write(array)
        model.run_by_index(0, inputs, outputs)
        got = [b.read(e.size, np.float32).reshape(e.shape) for b, e in zip(outputs, expected)]
        assert_same(got, expected)


def test_compiled_model_takes_an_output_whose_shape_is_computed(tmp_path):
    graph = "(float[b, t, 4] x) => (float[b, n] y) { y = Flatten(x) }"
    result = lstmconv.convert(
        onnx_file(tmp_path / "m.onnx", graph), tmp_path / "m.tflite", profile="compiled"
    )
    assert "CompiledModel" in result.verification.gates[0].other


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_the_c_array_holds_the_model_aligned(tmp_path):
    source = FIXTURES / "gestures.onnx"
    result = lstmconv.convert(source, tmp_path / "9 lives.tflite.cc", profile="micro")
    assert [file.name for file in result.files] == ["9 lives.tflite.cc", "9 lives.tflite.h"]
    (tmp_path / "main.cc").write_text(
        '#include <stdio.h>\n#include "9 lives.tflite.h"\n'
        "int main() { fwrite(model_9_lives_tflite, 1, model_9_lives_tflite_len, stdout);"
        " return (unsigned long)model_9_lives_tflite % 16; }"
    )
    subprocess.run(
        ["c++", "-Wall", "-Werror", "main.cc", "9 lives.tflite.cc"], cwd=tmp_path, check=True
    )
    printed = subprocess.run([tmp_path / "a.out"], capture_output=True, check=True).stdout
    assert printed == converted(source, tmp_path / "m.tflite", profile="micro").read_bytes()


def test_inspect_tells_what_each_target_would_do():
    fits = {(fit.format, fit.profile): fit for fit in lstmconv.inspect(LONG_MEMORY).targets}
    assert fits["tflite", "micro"].result == "native"
    assert fits["tflite", "compiled"].layers == {"lstm0": "unrolled"}
    assert fits["onnx", None].layers == {"lstm0": "loop"}
    assert "cell clip" in fits["onnx", None].reasons[0]
    dynamic = lstmconv.inspect(FIXTURES / "pytorch_crnn.onnx").targets
    assert [fit.result for fit in dynamic] == ["native", "native", "lowered", *["refused"] * 6]


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite"])
def test_fastest_times_every_form_and_keeps_a_right_one(name, tmp_path):
    result = lstmconv.convert(FIXTURES / "gestures.onnx", tmp_path / name, lstm="fastest")
    assert any(note.count(" ms") == 3 for note in result.notes)
    assert result.verification.verdict == "equivalent"


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ({}, "at the made-up sizes x [50, 1, 3] (`inputs`"),
        ({"inputs": {"x": np.ones((4, 2, 1, 3))}}, "at x [2, 1, 3]:"),
        ({"inputs": [np.ones((steps, 1, 3)) for steps in (1, 30, 9)]}, "at x [9, 1, 3]:"),
        ({"inputs": np.ones((8, 1, 3)), "stream": 4}, "at x [4, 1, 3], lstm0_h [1, 2],"),
        ({"shapes": {"x": (3, 1, 3)}}, "at x [3, 1, 3]:"),
    ],
)
def test_fastest_names_the_sizes_that_it_timed(options, sizes, tmp_path):
    text = "(float[T, 1, 3] x) => (float[T, 1, 1, 2] y) { y = LSTM<hidden_size = 2>(x, w, r) }"
    source = onnx_file(tmp_path / "m.onnx", text, w=normal(1, 8, 3), r=normal(1, 8, 2))
    result = lstmconv.convert(
        source, tmp_path / "m.tflite", lstm="fastest", verify=False, **options
    )
    assert any(sizes in note for note in result.notes), result.notes
