"""A TFLite graph by the names of its tensors, and a part of it as a file of its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lstmconv.formats.catalog import DEFAULT_SIGNATURE
from lstmconv.formats.cuts import NameGraph, NodeRef
from lstmconv.formats.files import Source
from lstmconv.formats.tflite.decoder import decode
from lstmconv.formats.tflite.document import (
    ABSENT,
    Document,
    Operator,
    Signature,
    Subgraph,
    Tensor,
)
from lstmconv.formats.tflite.encoder import encode
from lstmconv.ir import Model, Port

_UNUSED = Tensor("", "FLOAT32", ())


def tensor_names(graph: Subgraph) -> list[str]:
    """One that is empty or repeated gains its index."""
    counts = Counter(tensor.name for tensor in graph.tensors)
    return [
        t.name if counts[t.name] == 1 and t.name else f"{t.name}#{k}"
        for k, t in enumerate(graph.tensors)
    ]


def variable_name(handle: Operator) -> bytes:
    return b"".join(handle.options.get(key) or b"" for key in ("Container", "SharedName"))


def name_graph_of(graph: Subgraph, signature: Signature) -> NameGraph:
    """An operator that changes a variable counts as one that makes it."""
    names = tensor_names(graph)
    handles = {
        k: variable_name(op)
        for op in graph.operators
        if op.name == "VAR_HANDLE"
        for k in op.outputs
    }

    def ref(number: int, op: Operator) -> NodeRef:
        read = [index for index in op.inputs if index != ABSENT]
        changed = [
            k for k in read if graph.tensors[k].is_variable and op.name.endswith(("LSTM", "RNN"))
        ]
        if op.name == "CALL_ONCE":
            changed = [k for k, tensor in enumerate(graph.tensors) if tensor.type == "RESOURCE"]
        elif op.name == "ASSIGN_VARIABLE" and read:
            changed = [k for k, name in handles.items() if name == handles.get(read[0])]
        return NodeRef(
            number,
            op.name,
            *(tuple(names[k] for k in each) for each in (read, op.outputs + changed)),
        )

    inputs, outputs = (
        dict(zip(_ports(graph, indexes, named, kind), (names[k] for k in indexes)))
        for indexes, named, kind in (
            (graph.inputs, signature.inputs, "input"),
            (graph.outputs, signature.outputs, "output"),
        )
    )
    return NameGraph(inputs, outputs, [ref(*each) for each in enumerate(graph.operators)])


def extract(
    source: Source, signature: str | None, part: NameGraph, model: Model, path: Path
) -> None:
    """Write the operators of `part` as they are in the source. `model` has its inputs' types."""
    document = source.parsed(decode)
    whole = document.subgraphs[document.signatures[signature].subgraph if signature else 0]
    indexes = {name: index for index, name in enumerate(tensor_names(whole))}
    inputs, outputs = (
        [indexes[name] for name in side.values()] for side in (part.inputs, part.outputs)
    )
    operators = [whole.operators[ref.index] for ref in part.nodes]
    used = {
        *inputs,
        *outputs,
        *(k for op in operators for k in (*op.inputs, *op.outputs, *op.intermediates)),
    }
    tensors = [tensor if k in used else _UNUSED for k, tensor in enumerate(whole.tensors)]
    twins = {}  # an operator that is still needed must not make an input as well
    for port, value in zip(model.inputs, model.input_values):
        if (index := indexes[part.inputs[port]]) not in whole.inputs:
            twins[index] = len(tensors)
            tensors.append(tensors[index])
            sizes = tuple(dim if isinstance(dim, int) else -1 for dim in value.shape)
            tensors[index] = replace(
                tensors[index], shape=tuple(map(abs, sizes)), signature=sizes, has_rank=True
            )
    operators = [replace(op, outputs=[twins.get(k, k) for k in op.outputs]) for op in operators]
    graphs = {0: Subgraph(whole.name, tensors, operators, inputs, outputs)}
    for graph in (pending := [graphs[0]]):
        called = {
            k: document.subgraphs[k]
            for op in graph.operators
            for k in op.subgraphs
            if k not in graphs
        }
        graphs |= called
        pending += called.values()
    ports = (
        [(p.name, indexes[name]) for p, name in side.items()]
        for side in (part.inputs, part.outputs)
    )
    subgraphs = [graphs.get(k, Subgraph()) for k in range(max(graphs) + 1)]
    with path.open("wb") as file:
        encode(Document(subgraphs, {signature or DEFAULT_SIGNATURE: Signature(0, *ports)}), file)


def _ports(
    graph: Subgraph, indexes: Sequence[int], named: list[tuple[str, int]], kind: str
) -> list[Port]:
    """Signature names are preferred. Names that are empty or repeated are made distinct."""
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
    return list(ports.values())
