"""Writing IR models, and running the files on their real runtimes."""

import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

from lstmconv.formats.tflite.decoder import decode
from lstmconv.ir import Graph, Model, Port
from tests.support import exported, imported


def model_of(inputs, outputs):
    """From dictionaries of values."""
    graph = Graph(tuple(inputs.values()), tuple(outputs.values()))
    return Model(graph, tuple(map(Port, inputs)), tuple(map(Port, outputs)))


def written(model, path, **options):
    exported(model, path, **options)
    return path


def read(path):
    return imported(path)


def tflite_graph(path):
    return decode(memoryview(path.read_bytes())).subgraphs[0]


def operators(path):
    return [operator.name for operator in tflite_graph(path).operators]


def litert(path):
    runner = Interpreter(str(path), num_threads=1).get_signature_runner()
    return lambda feeds: runner(**feeds)


def micro(path):
    runtime = pytest.importorskip("tflite_micro", reason="no wheel for this platform").runtime

    interpreter, model = runtime.Interpreter.from_file(str(path), arena_size=1 << 20), read(path)

    def run(feeds):
        for index, port in enumerate(model.inputs):
            interpreter.set_input(np.ascontiguousarray(feeds[port.name]), index)
        interpreter.invoke()
        return {port.name: interpreter.get_output(k) for k, port in enumerate(model.outputs)}

    run.reset = interpreter.reset
    return run


def ort(path):
    session = onnxruntime.InferenceSession(str(path))
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(None, feeds)))


def random_stored(rng, type_):
    bounds = np.iinfo(type_.dtype)
    return rng.integers(bounds.min, bounds.max, type_.shape, type_.dtype, endpoint=True)


def snr(expected, got):
    """In decibels."""
    noise = np.sum(np.square(got - expected, dtype=float))
    return 10 * np.log10(np.sum(np.square(expected, dtype=float)) / noise) if noise else np.inf


def stored(port, values):
    bounds = np.iinfo(port.dtype)
    steps = np.round(values / port.scale) + port.zero_point
    return np.clip(steps, bounds.min, bounds.max).astype(port.dtype)


def real(port, values):
    return (values.astype(float) - port.zero_point) * port.scale
