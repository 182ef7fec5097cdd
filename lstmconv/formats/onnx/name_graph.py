"""Describe an ONNX graph by the names of its tensors, and write a part of it as a file."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx

from lstmconv.formats.cuts import NameGraph, NodeRef
from lstmconv.formats.files import Source
from lstmconv.formats.onnx import wire
from lstmconv.formats.onnx.tensors import text, value_info
from lstmconv.ir import Model, Port


def name_graph_of(graph: onnx.GraphProto) -> NameGraph:
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [text(info.name) for info in graph.input if info.name not in constants]
    outputs = [text(info.name) for info in graph.output]
    nodes = [_node_ref(index, node) for index, node in enumerate(graph.node)]
    return NameGraph({Port(n): n for n in inputs}, {Port(n): n for n in outputs}, nodes)


def _node_ref(index: int, node: onnx.NodeProto) -> NodeRef:
    inputs, outputs = map(text, _read_by(node)), map(text, node.output)
    return NodeRef(index, text(node.op_type), tuple(inputs), tuple(outputs))


def _read_by(node: onnx.NodeProto) -> Iterator[str]:
    """Yield a node's inputs, and the names that its nested graphs read."""
    yield from filter(None, node.input)
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        yield from (name for inner in graph.node for name in _read_by(inner))
        yield from (info.name for info in graph.output)


def readers_of(nodes: Iterable[onnx.NodeProto], outputs: Iterable[str]) -> dict[str, list[str]]:
    """Map each name to the operators that read it. An empty string stands for a graph output."""
    readers = defaultdict(list, {name: [""] for name in outputs})
    for node in nodes:
        for name in _read_by(node):
            readers[name].append(node.op_type)
    return dict(readers)


def extract(
    source: Source, signature: str | None, part: NameGraph, model: Model, path: Path
) -> None:
    """Write the nodes of `part` as they are in the source. `model` has the types of its inputs."""
    proto, payloads = source.parsed(wire.parse)
    graph, whole = onnx.GraphProto(name="part"), proto.graph
    own = {info.name: info for info in whole.input}
    types = {port: value.type for port, value in zip(model.inputs, model.input_values)}
    graph.node.extend(whole.node[ref.index] for ref in part.nodes)
    for node in graph.node:  # a node that is kept must not also write a new input
        node.output[:] = [f"{n} (cut)" if n in part.inputs.values() else n for n in node.output]
    graph.input.extend(
        own.get(name) or value_info(name, types[port]) for port, name in part.inputs.items()
    )
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in part.outputs.values())
    read = {*part.outputs.values(), *(name for ref in part.nodes for name in ref.inputs)}
    kept = [(k, tensor) for k, tensor in enumerate(whole.initializer) if tensor.name in read]
    graph.initializer.extend(tensor for k, tensor in kept if k not in payloads)
    weights = [(tensor, np.asarray(payloads[k])) for k, tensor in kept if k in payloads]
    part_proto = onnx.ModelProto(
        ir_version=max(proto.ir_version, 4),
        opset_import=proto.opset_import,
        functions=proto.functions,
        graph=graph,
    )
    with path.open("wb") as file:
        wire.save(file, part_proto, weights)
