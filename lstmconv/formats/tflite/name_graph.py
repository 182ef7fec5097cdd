"""Describe a TFLite graph by the names of its tensors, and write a part of it as a file."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lstmconv.formats.catalog import DEFAULT_SIGNATURE
from lstmconv.formats.cuts import NameGraph, NodeRef
from lstmconv.formats.files import Source
from lstmconv.formats.tflite.decoder import decode
from lstmconv.formats.tflite.document import ABSENT, Document, Operator, Signature, Subgraph, Tensor
from lstmconv.formats.tflite.encoder import encode
from lstmconv.ir import Model, Port

_UNUSED = Tensor("", "FLOAT32", ())


def tensor_names(graph: Subgraph) -> list[str]:
    """Return each tensor's name, with its index added if the name is empty or repeated."""
    counts = Counter(tensor.name for tensor in graph.tensors)
    return [
        t.name if counts[t.name] == 1 and t.name else f"{t.name}#{k}"
        for k, t in enumerate(graph.tensors)
    ]


def variable_name(handle: Operator) -> bytes:
    return b"".join(handle.options.get(key) or b"" for key in ("Container", "SharedName"))


def name_graph_of(graph: Subgraph, signature: Signature) -> NameGraph:
    """Return the graph by names. An operator that changes a variable counts as its producer."""
    names = tensor_names(graph)
    handle_ops = (op for op in graph.operators if op.name == "VAR_HANDLE")
    handles = {k: variable_name(op) for op in handle_ops for k in op.outputs}

    def ref(number: int, op: Operator) -> NodeRef:
        read = [index for index in op.inputs if index != ABSENT]
        is_recurrent = op.name.endswith(("LSTM", "RNN"))
        changed = [k for k in read if is_recurrent and graph.tensors[k].is_variable]
        if op.name == "CALL_ONCE":
            changed = [k for k, tensor in enumerate(graph.tensors) if tensor.type == "RESOURCE"]
        elif op.name == "ASSIGN_VARIABLE" and read:
            changed = [k for k, name in handles.items() if name == handles.get(read[0])]
        sides = (tuple(names[k] for k in each) for each in (read, op.outputs + changed))
        return NodeRef(number, op.name, *sides)

    inputs = _ports(graph, graph.inputs, signature.inputs, "input")
    outputs = _ports(graph, graph.outputs, signature.outputs, "output")
    return NameGraph(inputs, outputs, [ref(*each) for each in enumerate(graph.operators)])


def extract(
    source: Source, signature: str | None, part: NameGraph, model: Model, path: Path
) -> None:
    """Write the operators of `part` as they are in the source. `model` has its inputs' types."""
    document = source.parsed(decode)
    whole = document.subgraphs[document.signatures[signature].subgraph if signature else 0]
    indexes = {name: index for index, name in enumerate(tensor_names(whole))}
    inputs = [indexes[name] for name in part.inputs.values()]
    outputs = [indexes[name] for name in part.outputs.values()]
    operators = [whole.operators[ref.index] for ref in part.nodes]
    used = {k for op in operators for k in (*op.inputs, *op.outputs, *op.intermediates)}
    used.update(inputs, outputs)
    tensors = [tensor if k in used else _UNUSED for k, tensor in enumerate(whole.tensors)]
    new_index = {}  # an operator that is kept must not also write a new input
    for port, value in zip(model.inputs, model.input_values):
        if (index := indexes[part.inputs[port]]) not in whole.inputs:
            new_index[index] = len(tensors)
            tensors.append(tensors[index])
            sizes = tuple(dim if isinstance(dim, int) else -1 for dim in value.shape)
            tensors[index] = replace(
                tensors[index], shape=tuple(map(abs, sizes)), signature=sizes, has_rank=True
            )
    operators = [replace(op, outputs=[new_index.get(k, k) for k in op.outputs]) for op in operators]
    graphs = {0: Subgraph(whole.name, tensors, operators, inputs, outputs)}
    for graph in (pending := [graphs[0]]):
        callees = (k for op in graph.operators for k in op.subgraphs)
        called = {k: document.subgraphs[k] for k in callees if k not in graphs}
        graphs |= called
        pending += called.values()
    sides = (part.inputs, inputs), (part.outputs, outputs)
    ports = ([(port.name, k) for port, k in zip(*side)] for side in sides)
    subgraphs = [graphs.get(k, Subgraph()) for k in range(max(graphs) + 1)]
    with path.open("wb") as file:
        encode(Document(subgraphs, {signature or DEFAULT_SIGNATURE: Signature(0, *ports)}), file)


def _ports(
    graph: Subgraph, indexes: Sequence[int], named: list[tuple[str, int]], kind: str
) -> dict[Port, str]:
    """Map each port to its tensor's name. Ports prefer signature names, and get distinct ones."""
    ports: dict[str, Port] = {}
    pending: dict[int, list[str]] = {}
    for name, index in named:
        pending.setdefault(index, []).append(name)
    for position, index in enumerate(indexes):
        own = graph.tensors[index].name
        name = (pending[index].pop(0) if pending.get(index) else own) or f"{kind}_{position}"
        while name in ports:
            name += f"_{position}"
        ports[name] = Port(name, own if own != name else "")
    names = tensor_names(graph)
    return {port: names[index] for port, index in zip(ports.values(), indexes)}
