"""Copy the operators that lstmconv does not know from ONNX to ONNX unchanged."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx

from lstmconv.formats.onnx.reader import SourceNode
from lstmconv.formats.onnx.tensors import declared_type, type_proto, value_info
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.formats.reading import Declared
from lstmconv.ir import Node, Value, dims
from lstmconv.ops import Opaque

_INFERENCE_ERRORS = (
    onnx.defs.SchemaError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError,
    TypeError, ValueError,
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class OnnxNode(Opaque):
    proto: onnx.NodeProto = field(hash=False)
    version: int
    """This is the version of its domain's operator set."""

    @property
    def settings(self) -> object:
        return self.proto.domain, self.kind, list(self.proto.attribute)


class MainNode(SourceNode):
    """A node of the main graph, where the file may declare the types of tensors."""

    def declared(self) -> list[Declared]:
        """Return the outputs' types, as inferred or as declared, whichever has more detail."""
        graph = self.scope.model.graph
        types = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        given = {name: self._known(name) for name in self.proto.input if name}
        shapes = (dim for each in given.values() for dim in each.shape or ())
        sizes = {dims.as_declared(dim): dim for dim in shapes if not dims.depends_on_data(dim)}
        inferred = self._inferred(given)

        def best(name: str) -> Declared:
            ours, theirs = (
                declared_type(each[name], lambda _, label: sizes.get(label, -1))
                if name in each
                else Declared()
                for each in (inferred, types)
            )
            options = (ours, _loosened(theirs, given.values()))
            return max(options, key=_detail)

        return list(map(best, self.proto.output))

    def _known(self, name: str) -> Declared:
        value = self.scope.names.get(name)
        return Declared.of(value.type) if value else self.context.tensors.get(name, Declared())

    def _inferred(self, given: Mapping[str, Declared]) -> Mapping[str, onnx.TypeProto]:
        values = {name: self.scope.names.get(name) for name in given}
        data = {
            name: onnx.numpy_helper.from_array(value.data)
            for name, value in values.items()
            if value and value.data is not None and value.rank < 2
        }
        types = {name: type_proto(each) for name, each in given.items()}
        with suppress(*_INFERENCE_ERRORS):
            schema = onnx.defs.get_schema(self.proto.op_type, self._version or 0, self.proto.domain)
            return onnx.shape_inference.infer_node_outputs(schema, self.proto, types, data)
        return {}

    @property
    def _version(self) -> int | None:
        versions = {entry.domain: entry.version for entry in self.scope.model.opset_import}
        return versions.get(self.proto.domain) if "." in self.kind else self.opset

    def opaque(self, op: Opaque) -> Sequence[Value] | None:
        nested = (a.HasField("g") or a.graphs or a.t.external_data for a in self.proto.attribute)
        if self._version is None or any(nested):
            return None
        inputs = list(map(self.optional, range(self.input_count)))
        return OnnxNode(**vars(op), proto=self.proto, version=self._version).on(inputs)


def _loosened(declared: Declared, inputs: Iterable[Declared]) -> Declared:
    """Make a declared size unknown where an input's is dynamic: it may be the export's example."""
    shapes = (enumerate(each.shape or ()) for each in inputs)
    free = {axis for shape in shapes for axis, dim in shape if not isinstance(dim, int)}
    if not declared.shape:
        return declared
    axes = enumerate(declared.shape)
    shape = tuple(-1 if axis in free and isinstance(dim, int) else dim for axis, dim in axes)
    return replace(declared, shape=shape)


def _detail(declared: Declared) -> tuple[bool, bool, int]:
    known = sum(dim != -1 for dim in declared.shape or ())
    return declared.dtype is not None, declared.shape is not None, known


@writes(OnnxNode)
def write_unchanged(node: Node[OnnxNode], w: Writer) -> None:
    op, document = node.op, w.document
    proto = onnx.NodeProto()
    proto.CopyFrom(op.proto)
    proto.name = document.name(proto.op_type)
    proto.input[:] = [w.ref(value) if value else "" for value in node.inputs]
    proto.output[:] = [w.out(value) for value in node.outputs]
    w.nodes.append(proto)
    document.types += (value_info(w.ref(value), value.type) for value in node.outputs)
    document.domains[op.proto.domain] = op.version
