"""Small models built in the IR."""

import numpy as np

import lstmconv
from lstmconv import ops
from lstmconv.api.model import built_model
from lstmconv.formats.catalog import ONNX
from lstmconv.ir import F32, Graph, Model, Port, Symbol, TensorType, Value, constant
from lstmconv.ops import Lstm, Operands
from lstmconv.verification.models import ModelUnderTest
from tests.support import loaded

BATCH, TIME = Symbol("batch").dim, Symbol("time").dim


def tensor(*shape, dtype=F32):
    return Value(TensorType(dtype, shape))


def model_of(inputs, outputs, **rest):
    graph = Graph(tuple(inputs.values()), tuple(outputs.values()))
    return Model(graph, tuple(map(Port, inputs)), tuple(map(Port, outputs)), **rest)


def weights(seed, *shape, scale=0.5):
    return constant(np.random.default_rng(seed).normal(0, scale, shape), F32)


def cell(x, units=4, seed=0, gain=0.5, width=None, **optional):
    """The operands of a plain LSTM whose output is `width` wide."""
    return Operands(
        x,
        tuple(weights((seed, 1, k), units, x.shape[-1]) for k in range(4)),
        tuple(weights((seed, 2, k), units, width or units, scale=gain) for k in range(4)),
        tuple(weights((seed, 3, k), units) for k in range(4)),
        **optional,
    )


def tagger(steps=TIME, batch=BATCH, gain=0.5, units=4, **attributes):
    x = tensor(steps, batch, 3)
    y, *_ = Lstm(**attributes).on(cell(x, units, gain=gain))
    return model_of({"x": x}, {"y": y})


def streamer(names=("x", "h", "c", "y", "hn", "cn")):
    x, h, c = tensor(1, 1, 3), tensor(1, 4), tensor(1, 4)
    y, hn, cn = Lstm().on(cell(x, h=h, c=c))
    scores = ops.dense(y, weights(9, 2, 4), None)
    return model_of(dict(zip(names, (x, h, c))), dict(zip(names[3:], (scores, hn, cn))))


def in_memory(model, name="model", **rest):
    """A model that only the executor runs."""
    return ModelUnderTest(name=name, format=ONNX, model=model, **rest)


def written(model, path, **options):
    """The model as a file, unchecked."""
    lstmconv.save(built_model(path.name, model), path, verify=False, **options)
    return path


def read(path):
    return loaded(path)
