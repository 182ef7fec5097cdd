"""Ports are paired whatever their names, and compared in real numbers whatever their types."""

import pytest

import lstmconv
from tests.support import converted, normal, onnx_file


def model(path, output="y", further=""):
    text = f"(float[2, 8] x{further}) => (float[2, 8] {output}) {{ {output} = MatMul(x, w) }}"
    return onnx_file(path, text, w=normal(8, 8))


def test_a_check_has_the_references_name_for_its_output(tmp_path):
    found = lstmconv.verify(model(tmp_path / "a.onnx"), model(tmp_path / "b.onnx", "scores"))
    assert (found.verdict, [check.output for check in found.gates]) == ("equivalent", ["y"])
    assert "ports-paired" in {note.code for note in found.diagnostics}


@pytest.mark.parametrize("options", [{}, {"state": "explicit"}, {"shapes": {"x": (2, 8)}}])
def test_a_further_input_that_is_no_state_is_a_difference(options, tmp_path):
    other = model(tmp_path / "b.onnx", further=", float[5] gain")
    found = lstmconv.verify(model(tmp_path / "a.onnx"), other, **options)
    assert (found.verdict, found.diagnosis.kind) == ("different", "not-compared")


@pytest.mark.parametrize(
    ("first", "second"),
    [("floats", "int8"), ("int8", "floats"), ("int8", "int16x8"), ("int16x8", "int8")],
)
def test_ports_of_other_types_are_compared_in_real_numbers(first, second, tmp_path):
    samples, files = normal(20, 2, 8), {"floats": model(tmp_path / "m.onnx")}
    for precision in {first, second} - {"floats"}:
        target = tmp_path / f"{precision}.tflite"
        files[precision] = converted(
            files["floats"], target, quantize=precision, calibration=samples
        )
    found = lstmconv.verify(files[first], files[second], inputs={"x": samples}, min_snr=30)
    assert found.verdict == "within-bound" and 30 < found.snr_db < 55


def test_a_smaller_batch_is_compared_with_the_sources_last_rows(tmp_path):
    source = model(tmp_path / "m.onnx")
    found = lstmconv.convert(source, tmp_path / "o.onnx", shapes={"x": (1, 8)}).verification
    assert found.verdict == "equivalent"
    assert "onnxruntime" in {check.reference_runtime for check in found.gates}
