"""Small TFLite files that are written operator by operator."""

from dataclasses import dataclass

import numpy as np

from lstmconv.formats.tflite.document import Document, Operator, Signature, Subgraph, Tensor
from lstmconv.formats.tflite.encoder import encode
from lstmconv.formats.tflite.operators import options_table


@dataclass
class Result:
    index: int


class Graph:
    def __init__(self, name="main"):
        self.graph, self.arrays = Subgraph(name), []

    def tensor(self, dtype, shape, name="", **fields):
        tensors = self.graph.tensors
        tensors.append(
            Tensor(name or f"t{len(tensors)}", np.dtype(dtype).name.upper(), tuple(shape), **fields)
        )
        return Result(len(tensors) - 1)

    def input(self, array, name=""):
        result = self.tensor(array.dtype, array.shape, name)
        self.graph.inputs.append(result.index)
        self.arrays.append(array)
        return result

    def op(self, name, *inputs, dtype="float32", shape=(), called="", **options):
        """Lists are int32 constants, and arrays are constants of their own type."""
        arrays = (np.int32(each) if isinstance(each, list | int) else each for each in inputs)
        given = [
            a if isinstance(a, Result) else self.tensor(a.dtype, a.shape, data=np.asarray(a))
            for a in arrays
        ]
        result = self.tensor(dtype, shape, called)
        table = options_table(name) if options else ""
        self.graph.operators.append(
            Operator(name, [each.index for each in given], [result.index], table, options)
        )
        self.graph.outputs = [result.index]
        return result

    def signature(self, number):
        sides = self.graph.inputs, self.graph.outputs
        return Signature(
            number, *([(self.graph.tensors[k].name, k) for k in side] for side in sides)
        )


def save(path, metadata=(), **graphs):
    signatures = {key: graph.signature(k) for k, (key, graph) in enumerate(graphs.items())}
    with path.open("wb") as file:
        encode(Document([each.graph for each in graphs.values()], signatures, list(metadata)), file)
    return path
