import numpy as np
import onnxruntime
import pytest
from ai_edge_litert.interpreter import Interpreter

from lstmconv.formats import registry
from lstmconv.formats.base import ExportOptions, Source
from lstmconv.formats.reading import Reading
from lstmconv.passes.recover import recover
from lstmconv.passes.simplify import simplify

DYNAMIC_SIZE = 3
LENGTHS = (2, 0, 9, -1)


def feeds_for(model, lengths=LENGTHS):
    random = np.random.default_rng(1)
    feeds = {}
    for port, value in zip(model.inputs, model.input_values):
        shape = [dim if isinstance(dim, int) else DYNAMIC_SIZE for dim in value.shape]
        array = random.normal(0, 1.5, shape) if value.type.is_float else np.resize(lengths, shape)
        feeds[port.name] = array.astype(value.dtype)
    return feeds


def on_onnxruntime(path, feeds):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return dict(zip((port.name for port in session.get_outputs()), session.run(None, feeds)))


def on_litert(path, feeds):
    return Interpreter(str(path)).get_signature_runner()(**feeds)


RUNTIMES = {"onnx": on_onnxruntime, "tflite": on_litert}


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.notes = []

    def write(self, model, name, form="auto"):
        path = self.folder / name
        registry.write(simplify(model), path.suffix[1:], path, ExportOptions(lstm=form), [])
        return path

    def recovered(self, model, via="onnx", form="auto", lengths=LENGTHS, atol=2e-5):
        """Write a model as it is and recover it from the file.

        The result must give on both runtimes what the file gives on its own.
        """
        source = self.write(model, f"source.{via}", form)
        read, _ = registry.read(Source(memoryview(source.read_bytes()), source), Reading(), [])
        result = simplify(recover(simplify(read), self.notes))
        feeds = feeds_for(model, lengths)
        expected = RUNTIMES[via](source, feeds)
        for suffix, run in RUNTIMES.items():
            found = run(self.write(result, f"target.{suffix}"), feeds)
            for name, array in expected.items():
                np.testing.assert_allclose(found[name], array, 1e-5, atol, err_msg=suffix)
        return result


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
