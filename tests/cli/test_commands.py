import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter

import lstmconv
from lstmconv.formats.tflite.decoder import decode
from lstmconv.formats.tflite.document import Signature
from lstmconv.formats.tflite.encoder import encode
from tests.support import (
    FIXTURES,
    OnnxRuntime,
    assert_same,
    converted,
    normal,
    onnx_file,
    operators,
)

GESTURES = FIXTURES / "gestures.onnx"
KERAS = FIXTURES / "keras3_last_step.tflite"


def test_convert_prints_one_json_document_and_its_notes_apart(command, tmp_path):
    result = command("convert", KERAS, "m.onnx", "--json")
    document = json.loads(result.stdout)
    assert (result.exit_code, document["schema"], document["verdict"]) == (0, 1, "equivalent")
    assert document["max_error"] < 1e-5
    assert document["checks"]
    assert all(f"note: {note}" in result.stderr for note in document["notes"])
    assert [path.name for path in tmp_path.iterdir()] == document["files"] == ["m.onnx"]


def test_a_failed_verification_is_exit_1_and_writes_nothing(command, tmp_path):
    (tmp_path / "m.tflite").write_text("older")
    result = command("convert", GESTURES, "m.tflite", "--atol", "0", "--rtol", "0", "--json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (1, "different")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


def test_a_size_includes_the_weights_beside_the_model(tmp_path):
    result = lstmconv.convert(GESTURES, tmp_path / "m.nnapi.json")
    assert result.verification.other_bytes == sum(file.stat().st_size for file in result.files)


def test_no_verify_says_so(command):
    result = command("convert", GESTURES, "m.tflite", "--no-verify", "--json")
    assert json.loads(result.stdout)["verdict"] == "unchecked"


def test_run_takes_one_float64_array(command):
    x = normal(1, 24, 3)
    np.save("x.npy", x.astype("float64"))
    assert command("run", GESTURES, "--inputs", "x.npy", "--output", "y.npz").exit_code == 0
    assert_same([np.load("y.npz")["logits"]], OnnxRuntime(GESTURES)(x))


def test_inspect_lists_state_and_optional_inputs(command):
    source = FIXTURES / "pytorch_streaming.onnx"
    document = json.loads(command("inspect", source, "--json").stdout)
    assert [(each["kind"], each["initial"]) for each in document["state"]] == [("explicit", 0)] * 2
    assert {"initial_h", "initial_c", "input_gate"} <= set(document["lstms"][1]["present"])
    assert [each["name"] for each in document["inputs"]] == OnnxRuntime(source).inputs
    assert "lstm1" in command("inspect", source).stdout


def test_help_imports_nothing_heavy():
    code = "import sys, lstmconv.cli; print({'numpy', 'onnx', 'rich', 'tflite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_resolves():
    assert all(getattr(lstmconv, name).__name__ == name for name in lstmconv.__all__)


def test_the_library_takes_bytes_and_a_proto(tmp_path):
    for source in (GESTURES.read_bytes(), onnx.load(GESTURES)):
        result = lstmconv.save(lstmconv.load(source), tmp_path / "m.tflite")
        assert "onnxruntime" in result.verification.checks[0].reference


@pytest.mark.parametrize("name", ["m.onnx", "m.tflite", "m.nnapi.json", "m.c", "m.tflite.cc"])
def test_the_same_input_gives_the_same_bytes(name, tmp_path):
    written = []
    for seed in "12":
        (tmp_path / seed).mkdir()
        arguments = [
            "convert",
            FIXTURES / "keras2_masked.tflite",
            tmp_path / seed / name,
            "--no-verify",
        ]
        subprocess.run(
            [sys.executable, "-m", "lstmconv", *arguments], check=True, env={"PYTHONHASHSEED": seed}
        )
        written.append({path.name: path.read_bytes() for path in (tmp_path / seed).iterdir()})
    assert written[0] == written[1]


def test_odd_paths_and_names(command, tmp_path):
    graph = '(float[n, 2] "wejście:0") => (float[n, 2] "输出 1") { "输出 1" = Tanh("wejście:0") }'
    onnx_file(tmp_path / "my modèl.onnx", graph).rename("my modèl.BIN")
    assert (
        command("convert", "my modèl.BIN", "Ünï code.TFLITE", "--shape", "wejście:0=3x2").exit_code
        == 0
    )
    interpreter = Interpreter(model_content=(tmp_path / "Ünï code.TFLITE").read_bytes())
    signature = interpreter.get_signature_list()["serving_default"]
    assert signature == {"inputs": ["wejście:0"], "outputs": ["输出 1"]}
    assert lstmconv.load("Ünï code.TFLITE").outputs[0].shape == (3, 2)


def test_a_file_can_be_converted_onto_itself(command):
    shutil.copy(KERAS, "m.tflite")
    assert command("convert", "m.tflite", "m.tflite").exit_code == 0
    assert lstmconv.verify(KERAS, "m.tflite").verdict == "equivalent"


def test_tflite_to_tflite_keeps_tensor_names_and_signature_names(tmp_path):
    source, target = map(Interpreter, map(str, (KERAS, converted(KERAS, tmp_path / "m.tflite"))))
    assert source.get_signature_list() == target.get_signature_list()
    assert source.get_input_details()[0]["name"] == target.get_input_details()[0]["name"]


def test_an_appended_archive_is_named_as_not_carried_over(command):
    shutil.copy(KERAS, "m.tflite")
    with zipfile.ZipFile("m.tflite", "a") as archive:
        archive.writestr("labels.txt", "yes\nno\n")
    result = command("convert", "m.tflite", "m.onnx")
    assert result.exit_code == 0
    assert "no place for the source's associated files 'labels.txt'" in result.stderr


def test_one_of_several_signatures_is_chosen(command, tmp_path):
    graphs = []
    for name in ("Tanh", "Relu"):
        source = onnx_file(tmp_path / "m.onnx", f"(float[2] x) => (float[2] y) {{ y = {name}(x) }}")
        graphs += decode(
            memoryview(converted(source, tmp_path / "m.tflite").read_bytes())
        ).subgraphs
    document = decode(memoryview((tmp_path / "m.tflite").read_bytes()))
    document.subgraphs = graphs
    document.signatures = {key: Signature(k, [("x", 0)], [("y", 1)]) for k, key in enumerate("ab")}
    with (tmp_path / "two.tflite").open("wb") as file:
        encode(document, file)
    unchosen = command("convert", "two.tflite", "m.onnx")
    assert (unchosen.exit_code, "'a', 'b'" in unchosen.stderr) == (2, True)
    assert command("convert", "two.tflite", "m.onnx", "--signature", "b").exit_code == 0
    assert operators(tmp_path / "m.onnx") == ["Relu"]


def test_keep_output_leaves_an_unsupported_operator_behind(command, tmp_path):
    graph = "(float[2,2] x) => (float[2,2] y, float z) { y = Tanh(x) z = Det(y) }"
    onnx_file(tmp_path / "m.onnx", graph)
    assert command("convert", "m.onnx", "m.tflite", "--keep-output", "y").exit_code == 0
    assert operators(tmp_path / "m.tflite") == ["TANH"]


@pytest.mark.parametrize(
    ("arguments", "ignored"),
    [
        (["--no-verify", "--inputs", "none.npz"], "--inputs"),
        (["--min-snr", "30", "--atol", "0.1"], "--min-snr"),
        (["--signature", "encode"], "--signature"),
    ],
)
def test_an_option_that_is_ignored_gets_a_note(arguments, ignored, command):
    result = command("convert", FIXTURES / "gestures.onnx", "m.tflite", *arguments)
    assert result.exit_code == 0 and f"note: {ignored} is ignored" in result.stderr


def test_a_runtime_can_be_required(command):
    source = FIXTURES / "gestures.onnx"
    checks = json.loads(
        command("convert", source, "m.tflite", "--require-runtime", "--json").stdout
    )
    gate = checks["checks"][0]
    assert (gate["reference_runtime"], gate["other_runtime"]) == ("onnxruntime", "LiteRT")
    refusal = command("convert", source, "m.nnapi.json", "--require-runtime")
    assert refusal.exit_code == 3 and "no runtime off Android" in refusal.stderr
    assert not Path("m.nnapi.json").exists()
