"""Keeping XNNPACK away from the graphs that it breaks in TFLite 2.14.

There it takes only graphs whose shapes are all known before they run, and is applied again after
each resize. With a loop, that fails from the second resize on; with float16 weights that are
expanded on each call, it crashes. One tensor of unknown shape makes it stand back. Later releases
take such a graph all the same.
"""

from lstmconv.formats.tflite.writer import Writer
from lstmconv.ir import BOOL, I64, TensorType, constant


def guard_resizing(w: Writer) -> None:
    """For the main graph of a model with dynamic axes."""
    tensors = w.graph.tensors
    sources = (tensors[op.inputs[0]] for op in w.graph.operators if op.name == "DEQUANTIZE")
    expands = any(each.type == "FLOAT16" and each.data is None for each in sources)
    loops = any(op.name == "WHILE" for each in w.context.writers for op in each.graph.operators)
    if expands or loops:
        flag, found = (
            w.tensor(TensorType(*each), "guard") for each in [(BOOL, (1,)), (I64, (1, 1))]
        )
        w.emit("LOGICAL_NOT", [constant([False])], [flag])  # WHERE would foresee a constant
        w.emit("WHERE", [flag], [found])
