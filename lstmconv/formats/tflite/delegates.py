"""Say what the GPU accelerator leaves, and keep XNNPACK from the graphs that it breaks.

In TFLite 2.14, XNNPACK takes only graphs whose shapes are all known before they run, and is
applied again after each resize. With a loop, that fails from the second resize on; with float16
weights that are expanded on each call, it crashes. One tensor of unknown shape makes it skip the
graph. Later releases take such a graph all the same.
"""

from lstmconv.formats.tflite.document import ABSENT, Document, Operator, Subgraph
from lstmconv.formats.tflite.gpu_kernels import RANK
from lstmconv.formats.tflite.profile import TfliteProfile
from lstmconv.formats.tflite.rules.elementwise import BINARY
from lstmconv.formats.tflite.writer import Writer
from lstmconv.ir import BOOL, I64, TensorType, constant

_LEFT_IF_SAME_INPUTS = BINARY.keys() - {"ADD", "MUL"}


def left_on_cpu(document: Document, profile: TfliteProfile) -> list[str]:
    """List the operators that the GPU is known not to take, if the file is meant for one."""
    taken = profile.gpu_operators
    used = ((graph, op) for graph in document.subgraphs if taken for op in graph.operators)
    return sorted({op.name for graph, op in used if op.name not in taken or _is_unfit(graph, op)})


def _is_unfit(graph: Subgraph, op: Operator) -> bool:
    tensors = [graph.tensors[k] for k in (*op.inputs, *op.outputs) if k != ABSENT]
    return (
        any(len(each.shape) > RANK or each.type == "INT16" for each in tensors)
        or (op.name in _LEFT_IF_SAME_INPUTS and op.inputs[0] == op.inputs[1])
        or (op.name == "PRELU" and tensors[1].data is None)
    )


def guard_resizing(w: Writer) -> None:
    """Add a tensor of unknown shape to the main graph of a dynamic model, if it is at risk."""
    tensors = w.graph.tensors
    sources = (tensors[op.inputs[0]] for op in w.graph.operators if op.name == "DEQUANTIZE")
    expands = any(each.type == "FLOAT16" and each.data is None for each in sources)
    loops = any(op.name == "WHILE" for each in w.context.writers for op in each.graph.operators)
    if expands or loops:
        flag = w.tensor(TensorType(BOOL, (1,)), "guard")
        found = w.tensor(TensorType(I64, (1, 1)), "guard")
        # A constant would fix the shape of WHERE.
        w.emit("LOGICAL_NOT", [constant([False])], [flag])
        w.emit("WHERE", [flag], [found])
