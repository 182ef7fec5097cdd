import numpy as np
import pytest

from lstmconv.passes.simplify import simplify
from lstmconv.pipeline.loading import load
from tests.support import assert_same, exported, normal, opened, runtime

DYNAMIC_SIZE = 3
LENGTHS = (2, 0, 9, -1)


def inputs_for(model, lengths):
    arrays = []
    for seed, value in enumerate(model.input_values):
        shape = [dim if isinstance(dim, int) else DYNAMIC_SIZE for dim in value.shape]
        array = (
            normal(*shape, seed=seed, scale=1.5)
            if value.type.is_float
            else np.resize(lengths, shape)
        )
        arrays.append(np.asarray(array, value.dtype))
    return arrays


class Bench:
    def __init__(self, folder):
        self.folder = folder
        self.notes = []

    def write(self, model, name, form="auto"):
        path = self.folder / name
        exported(simplify(model), path, lstm=form)
        return path

    def recovered(self, model, via="onnx", form="auto", lengths=LENGTHS, atol=2e-5):
        """Write a model as it is and recover it from the file.

        The result must give on both runtimes what the file gives on its own.
        """
        source = self.write(model, f"source.{via}", form)
        loaded = load(opened(source))
        result = loaded.model
        self.notes += (note.text for note in loaded.notes)
        inputs = inputs_for(model, lengths)
        expected = runtime(source)(*inputs)
        for name in ("target.onnx", "target.tflite"):
            assert_same(runtime(self.write(result, name))(*inputs), expected, atol)
        return result


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)
