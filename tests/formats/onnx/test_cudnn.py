"""TensorFlow's cuDNN operators, which no runtime here runs, against Keras's own equations."""

import numpy as np
import pytest

import lstmconv
from tests.support import assert_same, converted, normal, onnx_file, operators, runtime

BATCH, STEPS, INPUTS, UNITS = 2, 5, 3, 4
GATES = {"lstm": [0, 1, 2, 3], "rnn_tanh": [0], "rnn_relu": [0]}
"""These are Keras's gates in cuDNN's order."""
X, H, C = normal(BATCH, STEPS, INPUTS), normal(BATCH, UNITS), normal(BATCH, UNITS, seed=1)
LENGTHS = np.int32([STEPS, 2])


def weights(mode):
    width = len(GATES[mode]) * UNITS
    return normal(INPUTS, width), normal(UNITS, width), normal(width), normal(width, seed=1)


def step(mode, x, h, c):
    kernel, recurrent, bias, recurrent_bias = weights(mode)
    a, b = (
        np.split(z, len(GATES[mode]), 1)
        for z in (x @ kernel + bias, h @ recurrent + recurrent_bias)
    )
    gates = [1 / (1 + np.exp(-m - n)) for m, n in zip(a, b)]
    if mode == "lstm":
        c = gates[1] * c + gates[0] * np.tanh(a[2] + b[2])
        return gates[3] * np.tanh(c), c
    return np.tanh(a[0] + b[0]) if mode == "rnn_tanh" else np.maximum(a[0] + b[0], 0), c


def reference(mode, lengths):
    h, c, rows = H, C, []
    for t in range(STEPS):
        live = t < lengths[:, None]
        h, c = (np.where(live, *pair) for pair in zip(step(mode, X[:, t], h, c), (h, c)))
        rows.append(h * live)
    return np.stack(rows), h[None], c[None]


def cudnn_file(path, mode="lstm", kind="CudnnRNNV3", attributes=""):
    gates = (np.split(each, len(GATES[mode]), -1) for each in weights(mode))
    parameters = np.concatenate([parts[k].T.ravel() for parts in gates for k in GATES[mode]])
    lengths = (", int32[?] n", ", n") if kind == "CudnnRNNV3" else ("", "")
    graph = f"""(float[?, ?, 3] x, float[?, ?, 4] h, float[?, ?, 4] c{lengths[0]})
        => (float[] y, float[] h2{", float[] c2" * (mode == "lstm")}) {{
        y, h2, c2, spare = {kind}<rnn_mode="{mode}"{attributes}>(x, h, c, p{lengths[1]}) }}"""
    return onnx_file(path, graph, p=parameters)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.parametrize("time_major", [0, 1])
@pytest.mark.parametrize("mode", GATES)
def test_each_mode_and_layout_with_lengths(mode, time_major, suffix, tmp_path):
    def laid_out(array):
        return array if time_major else array.swapaxes(0, 1).copy()

    source = cudnn_file(tmp_path / "m.onnx", mode, attributes=f", time_major={time_major}")
    target = converted(source, tmp_path / f"o{suffix}")
    got = runtime(target)(*map(laid_out, (X.swapaxes(0, 1).copy(), H[None], C[None])), LENGTHS)
    assert_same(got, map(laid_out, reference(mode, LENGTHS)[: len(got)]), 1e-4)


@pytest.mark.parametrize("kind", ["CudnnRNN", "CudnnRNNV2"])
def test_the_executor_stands_in_for_the_source_and_says_so(kind, tmp_path):
    source = cudnn_file(tmp_path / "m.onnx", kind=kind)
    result = lstmconv.convert(source, tmp_path / "o.onnx")
    assert "LSTM" in operators(result.files[0])
    notes = " ".join(result.verification.notes)
    assert "the executor stood in" in notes and "it has no cuDNN operator" in notes
    got = runtime(result.files[0])(X.swapaxes(0, 1).copy(), H[None], C[None])
    assert_same(got, reference("lstm", np.full(BATCH, STEPS)))


@pytest.mark.parametrize(
    "attribute", ['direction="bidirectional"', "num_proj=2", 'input_mode="skip_input"']
)
def test_a_layout_that_tensorflow_does_not_document_is_refused(attribute, tmp_path):
    source = cudnn_file(tmp_path / "m.onnx", attributes=f", {attribute}")
    with pytest.raises(lstmconv.UnsupportedError, match="use_cudnn=False"):
        converted(source, tmp_path / "o.tflite")


def test_a_gru_is_refused_as_its_gates_may_be_in_either_order(tmp_path):
    graph = """(float[5, 2, 3] x, float[1, 2, 4] h) => (float[] y) {
        y = CudnnRNN<rnn_mode="gru">(x, h, h, p) }"""
    source = onnx_file(tmp_path / "m.onnx", graph, p=normal(108))
    with pytest.raises(lstmconv.UnsupportedError, match=r"(?s)built for CUDA.*use_cudnn=False"):
        converted(source, tmp_path / "o.onnx")


@pytest.mark.parametrize(
    "layer",
    [
        "y = CudnnRNNV3(x, h, h, p, n)",
        "all = LSTM<hidden_size=4>(x, W, R, B, n) y = Squeeze(all, axis)",
    ],
)
def test_lengths_that_fill_the_time_axis_follow_it_to_another_size(layer, tmp_path):
    def model(steps):
        arrays = {
            "p": normal(144),
            "W": normal(1, 16, 3),
            "R": normal(1, 16, 4),
            "B": normal(1, 32),
        }
        arrays |= {"h": 0 * H[None], "n": np.int32([steps] * BATCH), "axis": [1]}
        graph = f"(float[{steps}, 2, 3] x) => (float[] y) {{ {layer} }}"
        return onnx_file(tmp_path / f"{steps}.onnx", graph, **arrays)

    resized = converted(model(5), tmp_path / "a.onnx", shapes={"x": (9, 2, 3)})
    x = normal(9, 2, 3)
    assert_same(runtime(resized)(x), runtime(converted(model(9), tmp_path / "b.onnx"))(x))
