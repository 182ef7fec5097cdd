"""Small models, and ways to pass them through NNAPI files."""

import json

import numpy as np

from lstmconv.executor import Executor
from lstmconv.ir import Graph, Model, Port, TensorType, Value
from lstmconv.passes.simplify import simplify
from lstmconv.pipeline.importing import refuse_unread
from tests.support import FIXTURES, exported, opened

KERNEL_CASES = FIXTURES / "android"


def traced(function, *arrays):
    """The model that `function` describes, and feeds for it."""
    inputs = tuple(Value(TensorType(array.dtype, array.shape)) for array in arrays)
    outputs = function(*inputs)
    outputs = (outputs,) if isinstance(outputs, Value) else tuple(outputs)
    ports = [tuple(Port(f"{k}{n}") for n in range(len(v))) for k, v in zip("xy", (inputs, outputs))]
    return Model(Graph(inputs, outputs), *ports), {f"x{n}": a for n, a in enumerate(arrays)}


def write(model, path):
    """Returns the notes."""
    return exported(simplify(model), path)


def read(path, notes=None, **options):
    refuse_unread(imported := opened(path, **options))
    if notes is not None:
        notes += (note.text for note in imported.notes)
    return imported.model


def operations(path):
    return [each["type"] for each in json.loads(path.read_text())["main"]["operations"]]


def run(model, feeds):
    """By position, since a recording has no names."""
    given = zip(model.inputs, feeds.values(), strict=True)
    return list(Executor(model)({port.name: array for port, array in given}).values())


class Android:
    """The executor on the file as it is written, where no real runtime can be had."""

    def __init__(self, path):
        self.model = read(path)

    def __call__(self, *arrays):
        return run(self.model, dict(enumerate(arrays)))


def assert_same(got, expected, tolerance=1e-5):
    for have, want in zip(got, expected, strict=True):
        want = np.atleast_1d(want)
        assert np.atleast_1d(have).shape == want.shape
        exact = want.dtype.kind != "f"
        np.testing.assert_allclose(have, want, *([0, 0] if exact else [tolerance, tolerance]))


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(*shape, high=2**30, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-high, high, shape, np.int32)


def document(operands, operations, inputs, outputs, **members):
    return {
        "format": "nnapi-graph",
        "version": 1,
        "main": subgraph(operands, operations, inputs, outputs),
        **members,
    }


def subgraph(operands, operations, inputs, outputs):
    """Gives the inputs and outputs their lifetimes."""
    lifetimes = dict.fromkeys(inputs, "SUBGRAPH_INPUT") | dict.fromkeys(outputs, "SUBGRAPH_OUTPUT")
    return {
        "operands": [
            {"lifetime": lifetimes.get(index, "TEMPORARY_VARIABLE")} | operand
            for index, operand in enumerate(operands)
        ],
        "operations": [dict(zip(("type", "inputs", "outputs"), each)) for each in operations],
        "inputIndexes": inputs,
        "outputIndexes": outputs,
    }


def tensor(*shape, type="FLOAT32", value=None, **members):
    constant = {} if value is None else {"lifetime": "CONSTANT_COPY", "value": value}
    return {"type": f"TENSOR_{type}", "dimensions": list(shape), **constant, **members}


def scalar(value, type="INT32"):
    return {"type": type, "lifetime": "CONSTANT_COPY", "value": [value]}


def saved(content, folder):
    path = folder / "given.nnapi.json"
    path.write_text(json.dumps(content))
    return path


def kernel_case(name):
    """A model's path, with inputs and the outputs that Android's CPU kernel gave for them."""
    folder = KERNEL_CASES / name
    feeds, expected = (dict(np.load(folder / f"{kind}.npz")) for kind in ("inputs", "expected"))
    path = folder / "model.nnapi.json"
    return path, {port.name: feeds[port.name] for port in read(path).inputs}, expected


def counting_loop():
    """Doubles x, and counts, while the count is below the limit."""
    count, x, flag = tensor(1, type="INT32"), tensor(2), tensor(1, type="BOOL8")
    test = subgraph([x, count, count, flag], [("LESS", [1, 2], [3])], [0, 1, 2], [3])
    body = subgraph(
        [x, count, count, x, count, scalar(0), tensor(1, type="INT32", value=[1])],
        [("ADD", [0, 0, 5], [3]), ("ADD", [1, 6, 5], [4])],
        [0, 1, 2],
        [3, 4],
    )
    graphs = [{"type": "MODEL", "lifetime": "SUBGRAPH", "value": [index]} for index in (0, 1)]
    operands = [x, count, tensor(1, type="INT32", value=[0]), *graphs, x]
    return document(
        operands, [("WHILE", [3, 4, 0, 2, 1], [5])], [0, 1], [5], referenced=[test, body]
    )
