"""A whole ONNX file as a model."""

from dataclasses import replace

import onnx

from lstmconv.errors import InvalidModelError, UnsupportedError, located, require
from lstmconv.formats.cuts import NameGraph
from lstmconv.formats.files import Source
from lstmconv.formats.onnx import wire
from lstmconv.formats.onnx.name_graph import name_graph_of, readers_of
from lstmconv.formats.onnx.reader import OLDEST_OPSET, Scope, standard_opset
from lstmconv.formats.onnx.rules import quantized, quantized_dynamic, sequences
from lstmconv.formats.onnx.rules.opaque import MainNode
from lstmconv.formats.onnx.tensors import HEADER, declared_type, element_name, text
from lstmconv.formats.reading import Declared, ImportContext
from lstmconv.hints import Option
from lstmconv.ir import Dim, Model, Port, Symbol

_FIRST_WITH_DEFAULTS = 4
"""Before this version of the format, every initializer had to be listed as an input."""
_NO_NAMES = {"", "?", "None", "-1", "unk"}
_RECURRENT = {"LSTM", "GRU", "RNN"}


def read(source: Source, context: ImportContext) -> Model:
    proto, payloads = source.parsed(wire.parse)
    graph, opset = proto.graph, _opset(proto)
    whole = _with_defaults_set(name_graph_of(graph), proto, context)
    infos = {text(info.name): info for info in graph.input}
    # No layer takes an empty batch, so there an exporter can only mean a dynamic axis by 0.
    zero_is_fixed = _RECURRENT.isdisjoint(ref.kind for ref in whole.nodes)

    def declare(port: Port, name: str) -> Declared:
        def size(axis: int, label: str) -> Dim:
            return Symbol(f"{name}_{axis}" if label in _NO_NAMES else label).dim

        declared = declared_type(infos[name].type, size, least=not zero_is_fixed)
        with located(f"input {name!r}"):
            require(declared.dtype and declared.dtype[:5] != "type ", "it has no element type")
        return declared

    for name in context.options.cut_inputs:
        known = context.tensors.get(name, Declared())
        context.tensors[name] = replace(
            known, dtype=known.dtype or _type_as_read(name, graph, opset)
        )
    inputs, part = context.begin(whole, declare), context.name_graph
    nodes = [graph.node[ref.index] for ref in part.nodes]
    scope = Scope(source, context, proto, opset, readers_of(nodes, part.outputs.values()))
    scope.add_initializers(graph, payloads)
    scope.names.update(inputs)
    for ref, node in zip(part.nodes, (MainNode(each, scope) for each in nodes)):
        scope.assign(node.proto, context.main_node(ref, node.place(ref.index), node))
        scope.names.update((name, inputs[name]) for name in inputs.keys() & ref.outputs)
    for name in part.outputs.values():
        require(name in scope.names, f"nothing makes the output {name!r}")
    sequences.refuse_as_outputs(graph, scope)
    model = replace(
        context.model(scope.names.__getitem__),
        metadata={text(entry.key): text(entry.value) for entry in proto.metadata_props},
        annotations={key: value for key in HEADER if (value := getattr(proto, key))},
    )
    return quantized_dynamic.with_hybrid_ops(quantized.with_quantized_types(model))


def _type_as_read(name: str, graph: onnx.GraphProto, opset: int) -> str | None:
    """Return the element type that a tensor's readers need, if one of them settles it."""
    constants = {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        if name in node.input and not node.domain and onnx.defs.has(text(node.op_type), opset):
            formals = onnx.defs.get_schema(node.op_type, opset).inputs
            kinds = dict(zip(node.input, (each.type_str for each in formals)))
            for other in (k for k in kinds if k in constants and kinds[k] == kinds.get(name)):
                return element_name(constants[other])
            if kinds.get(name) == "Tind":
                return "int64"
    return None


def _opset(proto: onnx.ModelProto) -> int:
    opset, newest = standard_opset(proto.opset_import), onnx.defs.onnx_opset_version()
    if not proto.graph.output or not proto.opset_import:
        why = "the file is cut short, or is not an ONNX model"
        raise InvalidModelError(why, hint="copy or export it again")
    if opset is not None and opset < OLDEST_OPSET:
        why = f"opset {opset} is older than {OLDEST_OPSET}"
        raise UnsupportedError(why, hint="upgrade it with onnx.version_converter")
    if opset is not None and opset > newest:
        why = f"opset {opset} is newer than {newest}, so its operators may mean something else"
        raise UnsupportedError(
            why, hint=f"export it with opset {newest} or older, or upgrade the onnx package"
        )
    return opset or newest


def _with_defaults_set(
    whole: NameGraph, proto: onnx.ModelProto, context: ImportContext
) -> NameGraph:
    """An input that has a default value is that constant, unless the options set another."""
    listed = (text(info.name) for info in proto.graph.input)
    optional = [name for name in listed if Port(name) not in whole.inputs]
    given = {Port(name): name for name in optional if name in context.options.constants}
    frozen = [name for name in optional if Port(name) not in given]
    if frozen and proto.ir_version >= _FIRST_WITH_DEFAULTS:
        names = repr(frozen[0]) + (f" and {len(frozen) - 1} more" if frozen[1:] else "")
        text_ = f"inputs that have a default value became constants: {names}"
        context.diagnostics.note(
            "input-frozen", f"{text_}; {Option('constants')} gives another value"
        )
    return replace(whole, inputs={**whole.inputs, **given})
