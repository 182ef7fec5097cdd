"""CMSIS-NN's integer LSTM operator ignores its state, so on Micro no layer may rest on that."""

import pytest

import lstmconv
from tests.support import converted, fused_count, normal, onnx_file

SAMPLES = normal(10, 5, 1, 3)
USES_OF_STATE = {
    "none": ("", "y", True),
    "it returns h": ("", "h", True),
    "it starts from zeros": ("zeros, zeros", "y", True),
    "it returns c": ("", "c", False),
    "it starts from a learned h": ("learned, zeros", "y", False),
    "it starts from a learned c": ("zeros, learned", "y", False),
}


def lstm(path, starts, output):
    given = f', "", "", {starts}' if starts else ""
    shape = [5, 1, 1, 4] if output == "y" else [1, 1, 4]
    text = f"""(float[5, 1, 3] x) => (float{shape} {output}) {{
        y, h, c = LSTM <hidden_size = 4> (x, w, r{given})
    }}"""
    start = normal(1, 1, 4, scale=0.3)
    return onnx_file(
        path, text, w=normal(1, 16, 3), r=normal(1, 16, 4), learned=start, zeros=0 * start
    )


@pytest.mark.parametrize("is_quantized", [False, True], ids=["from floats", "from integers"])
@pytest.mark.parametrize("use", USES_OF_STATE)
def test_only_a_layer_that_needs_no_state_is_fused(use, is_quantized, tmp_path):
    starts, output, is_fused = USES_OF_STATE[use]
    source = lstm(tmp_path / "m.onnx", starts, output)
    options = {"quantize": "int8", "calibration": SAMPLES}
    if is_quantized:
        source, options = (
            converted(source, tmp_path / "npu.tflite", profile="ethos-u", **options),
            {},
        )
        assert fused_count(source) == 1
    result = lstmconv.convert(
        source, tmp_path / "m.tflite", profile="micro", verify=False, **options
    )
    assert fused_count(result.files[0]) == is_fused
    assert ("layer-lowered" in {note.code for note in result.diagnostics}) != is_fused
