"""A whole ONNX file as a model."""

import onnx

from lstmconv.errors import InvalidModelError, UnsupportedError, located, require
from lstmconv.formats.files import Source
from lstmconv.formats.onnx import wire
from lstmconv.formats.onnx.reader import OLDEST_OPSET, Scope
from lstmconv.formats.onnx.rules import quantized, quantized_dynamic
from lstmconv.formats.onnx.tensors import dtype_of, read_type, text
from lstmconv.formats.reading import Reading
from lstmconv.ir import Model, Port, TensorType


def read(source: Source, reading: Reading) -> Model:
    proto, payloads = wire.parse(source.data)
    opsets = [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]
    if not proto.graph.output or not opsets:
        why = "the file is cut short, or is not an ONNX model"
        raise InvalidModelError(why, hint="copy or export it again")
    if opsets[0] < OLDEST_OPSET:
        why = f"opset {opsets[0]} is older than {OLDEST_OPSET}"
        raise UnsupportedError(why, hint="upgrade it with onnx.version_converter")
    graph, scope = proto.graph, Scope(source, reading, opsets[0])
    scope.add_initializers(graph, payloads)
    inputs = [info for info in graph.input if info.name not in scope.names]
    values = reading.inputs([_declared(info, reading) for info in inputs])
    scope.names.update((info.name, value) for info, value in zip(inputs, values))
    scope.add_nodes(graph)
    for info in graph.output:
        require(info.name in scope.names, f"nothing makes the output {text(info.name)!r}")
    model = reading.model(
        [(Port(text(info.name)), scope.names[info.name]) for info in graph.output]
    )
    return quantized_dynamic.with_hybrid_ops(quantized.with_quantized_types(model))


def _declared(info: onnx.ValueInfoProto, reading: Reading) -> tuple[Port, TensorType]:
    port, declared = Port(text(info.name)), info.type.tensor_type
    with located(f"input {port.name!r}"):
        type_ = read_type(info)
    if declared.HasField("shape"):
        return port, type_
    return port, TensorType(dtype_of(declared.elem_type), reading.unranked(port))
