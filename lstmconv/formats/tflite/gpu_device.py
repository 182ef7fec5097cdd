"""Find out whether LiteRT's GPU accelerator has a device on this machine."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from lstmconv.errors import RuntimeCrashError
from lstmconv.formats.catalog import DEFAULT_SIGNATURE
from lstmconv.formats.tflite.document import Document, Operator, Signature, Subgraph, Tensor
from lstmconv.formats.tflite.encoder import encode
from lstmconv.runtimes import processes
from lstmconv.runtimes.catalog import GPU
from lstmconv.runtimes.protocol import CallSequence, File, Request

_DEADLINE_SECONDS = 120


@cache
def has_gpu() -> bool:
    """The accelerator has no call that tells, so it is given a model of one operator."""
    graph, document = Subgraph("main"), Document()
    graph.tensors += (Tensor(name, "FLOAT32", (1, 4)) for name in "xy")
    graph.operators.append(Operator("TANH", [0], [1], "", {}))
    graph.inputs, graph.outputs = [0], [1]
    document.subgraphs.append(graph)
    document.signatures[DEFAULT_SIGNATURE] = Signature(0, [("x", 0)], [("y", 1)])
    call = CallSequence(calls=[[np.zeros((1, 4), np.float32)]], feedback={}, resets=0)
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "trial.tflite")).open("wb") as stream:
            encode(document, stream)
        file = File(
            path=str(path),
            folder=folder,
            signature=None,
            inputs=["x"],
            outputs=["y"],
            max_output_sizes=[4],
            constants={},
        )
        request = Request(file=file, sequences=[call], timed=False, deadline=_DEADLINE_SECONDS)
        try:
            return not isinstance(processes.ask(GPU, request, list)[0][0], str)
        except RuntimeCrashError:
            return False
