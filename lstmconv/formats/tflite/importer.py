"""A whole TFLite file as a model: which graph, under which names, with what state."""

from dataclasses import replace

from lstmconv.errors import located, require
from lstmconv.formats.catalog import SignatureInfo
from lstmconv.formats.files import Source
from lstmconv.formats.reading import Declared, ImportContext
from lstmconv.formats.tflite import metadata
from lstmconv.formats.tflite.decoder import decode
from lstmconv.formats.tflite.document import PRODUCER, Document, Signature
from lstmconv.formats.tflite.name_graph import name_graph_of, tensor_names, variable_name
from lstmconv.formats.tflite.reader import Scope, SignatureState, declared_type
from lstmconv.formats.tflite.rules.opaque import MainNode
from lstmconv.ir import Model, Port, Value
from lstmconv.passes.quantize.fusion import fuse_qdq


def read(source: Source, context: ImportContext) -> Model:
    document, key = source.parsed(decode), context.options.signature
    signature = document.signatures[key] if key is not None else Signature(0, [], [])
    graph = document.subgraphs[signature.subgraph]
    require(graph.outputs, "the graph has no outputs")
    require(len(set(graph.inputs)) == len(graph.inputs), "a tensor is listed twice as an input")
    indexes = {name: index for index, name in enumerate(tensor_names(graph))}

    def declare(port: Port, name: str) -> Declared:
        return declared_type(replace(graph.tensors[indexes[name]], has_rank=True))

    given = context.begin(name_graph_of(graph, signature), declare)
    inputs = {indexes[name]: value for name, value in given.items()}
    scope = Scope(SignatureState(document, context), graph, values=dict(inputs))
    for ref in context.name_graph.nodes:
        node = MainNode(graph.operators[ref.index], scope)
        made = replace(ref, outputs=ref.outputs[: len(node.operator.outputs)])
        scope.store(node.operator, context.main_node(made, node.place(ref.index), node))
        scope.values |= {k: inputs[k] for k in inputs.keys() & node.operator.outputs}

    def value_of(name: str) -> Value | None:
        with located("the graph's outputs"):
            return scope.values[k] if (k := indexes[name]) in scope.values else scope.value(k)

    variables = scope.signature.variables.values()
    is_ours = document.description == PRODUCER  # and then its state is no accident
    states = [
        (replace(each.state, deliberate=is_ours or each.state.deliberate), each.before, each.now)
        for each in variables
        if each.state
    ]
    model = context.model(value_of, states)
    return metadata.attached(model.with_graph(fuse_qdq(model.graph)), source, document)


def signatures(source: Source) -> dict[str, SignatureInfo]:
    """List the signatures in the order of their graphs. A plain `invoke` runs the first."""
    document = source.parsed(decode)
    ordered = sorted(document.signatures.items(), key=lambda each: each[1].subgraph)
    return {key: _describe(document, signature) for key, signature in ordered}


def _describe(document: Document, signature: Signature) -> SignatureInfo:
    graph = document.subgraphs[signature.subgraph]
    handles = (op for op in graph.operators if op.name == "VAR_HANDLE")
    variables = {
        k: variable_name(op).decode(errors="replace") for op in handles for k in op.outputs
    }
    assigned = {k for op in graph.operators if op.name == "ASSIGN_VARIABLE" for k in op.inputs}
    return SignatureInfo(
        inputs={
            *(name for name, _ in signature.inputs),
            *(graph.tensors[k].name for k in graph.inputs),
        },
        uses=set(variables.values()),
        changes={name for index, name in variables.items() if index in assigned},
    )
