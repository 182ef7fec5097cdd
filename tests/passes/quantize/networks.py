"""Small networks whose parts take rounding badly, and the means to judge them on LiteRT."""

import numpy as np

from tests.passes.quantize.support import litert, real, stored
from tests.support import OnnxRuntime, normal, onnx_file

STEPS, FEATURES, UNITS = 10, 4, 12
WINDOW = STEPS, 1, FEATURES


def around_lstm(path, front="a = Identity(x)", back="y = MatMul(h, head)", **weights):
    """`front` computes the LSTM's input `a`, and `back` the output from `h` or from `all`."""
    text = f"""(float[{STEPS}, 1, {FEATURES}] x) => (float[?, ?, ?] y) {{
        {front} all, h = LSTM<hidden_size = {UNITS}>(a, W, R) {back}
    }}"""
    usual = {
        "W": normal(1, 4 * UNITS, FEATURES, scale=0.4),
        "R": normal(1, 4 * UNITS, UNITS, scale=0.2),
        "head": normal(UNITS, 3),
    }
    return onnx_file(path, text, **usual | weights)


def decibels(expected, got):
    """The signal is each element's variation over the calls."""
    return 10 * np.log10(np.var(expected, 0).mean() / np.square(got - expected).mean())


def played(result, calls, runtime=litert):
    """Give the first output of each call, in real numbers. Further ports are state, fed back."""
    run, (given, *states), (first, *ends) = runtime(result.files[0]), result.inputs, result.outputs
    state = {p.name: np.full(p.shape, p.zero_point or 0, p.dtype) for p in states}
    outputs = []
    for x in calls:
        answer = run({given.name: stored(given, x) if given.scale else x} | state)
        state = {port.name: answer[end.name] for port, end in zip(states, ends)}
        outputs.append(
            real(first, answer[first.name]) if first.scale else answer[first.name].copy()
        )
    return np.array(outputs)


def measured(source, result, samples, runtime=litert):
    """Return the SNR of a converted model without state, against onnxruntime's results."""
    run = OnnxRuntime(source, checked=False)
    return decibels(np.array([run(x)[0] for x in samples]), played(result, samples, runtime))


def precisions(result):
    return {each.layer: each.precision for each in result.plan}
