"""A legal model as an ONNX file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.formats.files import END_MARK
from lstmconv.formats.onnx import other_runtimes, rules, wire  # noqa: F401 (importing the rules registers them)
from lstmconv.formats.onnx.rules.opaque import OnnxNode
from lstmconv.formats.onnx.rules.quantized import min_opset
from lstmconv.formats.onnx.target import DEFAULT_OPSET
from lstmconv.formats.onnx.tensors import CODES, HEADER, value_info
from lstmconv.formats.onnx.writer import Document, Writer
from lstmconv.formats.options import VERBATIM, ExportOptions
from lstmconv.formats.writing import output_names, write_array
from lstmconv.hints import Option
from lstmconv.ir import Array, Model, TensorType
from lstmconv.ops import Quantize

LARGEST_FILE = (1 << 31) - (1 << 26)
"""Protobuf stops at 2 GiB. Past this, which leaves room for the graph, weights go beside it."""
_INLINE_BYTES = 1024
_PAGE = 4096


def write(
    models: Mapping[str, Model], path: Path, options: ExportOptions, diagnostics: Diagnostics
) -> None:
    (model,) = models.values()
    names, kept = output_names(model, diagnostics), _opsets_of_kept_operators(model)
    opset = options.opset or max(DEFAULT_OPSET, min_opset(model))
    opset = opset if options.opset else min(max(opset, kept.start), kept.stop - 1)
    proto, document = _build(model, names, opset, options)
    if (needed := document.needed_opset) > opset:
        if options.opset:
            raise UnsupportedError(f"this model needs opset {needed}", hint=Option("opset", needed))
        proto, document = _build(model, names, needed, options)
    if max(opset, needed) not in kept:
        why = (
            f"an operator that is kept as it is has its meaning only in opset {kept.start} to "
            f"{kept.stop - 1}"
        )
        raise UnsupportedError(
            why, hint=Option("opset", kept.stop - 1) if needed < kept.stop else ""
        )
    if opset < DEFAULT_OPSET and not document.domains:
        _check_old_opset(proto, document.weights)
    if document.portable:
        other_runtimes.note_faults(model, document.opset, diagnostics)
    if options.single_file and _is_too_large(document.weights):
        why = "an ONNX file holds 2 GB at most, so these weights need a second file"
        raise UnsupportedError(why, hint=Option("target", "model.onnx"))
    _save(proto, document.weights, path, diagnostics)


def _opsets_of_kept_operators(model: Model) -> range:
    """Return the opsets in which each kept standard operator has the source's version."""

    def version(kind: str, opset: int) -> int | None:
        return (
            onnx.defs.get_schema(kind, opset).since_version if onnx.defs.has(kind, opset) else None
        )

    kept = [node.op for node in model.graph.find(OnnxNode) if not node.op.proto.domain]
    opsets = [
        opset
        for opset in range(1, onnx.defs.onnx_opset_version() + 1)
        if all(
            version(op.proto.op_type, opset) == version(op.proto.op_type, op.version) for op in kept
        )
    ]
    return range(opsets[0], opsets[-1] + 1)


def _check_old_opset(proto: onnx.ModelProto, weights: dict[str, Array]) -> None:
    """Old opsets lack operators and types here and there, which ONNX's own checker knows best."""
    trial = onnx.ModelProto()
    trial.CopyFrom(proto)
    for name, array in weights.items():
        if array.size <= 64:
            trial.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        else:
            trial.graph.input.append(value_info(name, TensorType(array.dtype, array.shape)))
    try:
        onnx.checker.check_model(trial, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        why = f"this opset is too old for the model: {str(error).strip().splitlines()[0]}"
        raise UnsupportedError(why, hint=Option("opset", DEFAULT_OPSET)) from error


def _build(
    model: Model, names: Sequence[str], opset: int, options: ExportOptions
) -> tuple[onnx.ModelProto, Document]:
    """Build the model without its weights, which are in the document."""
    inputs = [(port.name, value) for port, value in zip(model.inputs, model.input_values)]
    document = Document(
        opset, {*names, *(name for name, _ in inputs)}, VERBATIM not in model.annotations
    )
    is_quantized = model.graph.find(Quantize) or any(v.type.quantization for _, v in inputs)
    document.folds_weights = not is_quantized and {"Cast", "Mul"}.isdisjoint(options.without_ops)
    writer = Writer(document)
    writer.sources = list(model.input_values)
    graph = writer.graph("main", inputs, list(zip(names, model.output_values)))
    if document.problems:
        raise UnsupportedError.of(document.problems)
    imports = [helper.make_opsetid("", opset)]
    version = max(helper.find_min_ir_version_for(imports), 4)  # 3 wants weights listed as inputs
    imports += (helper.make_opsetid(*each) for each in document.domains.items() if each[0])
    graph.value_info.extend(each for each in document.types if each.name not in names)
    header = {key: model.annotations[key] for key in HEADER if key in model.annotations}
    proto = helper.make_model(
        graph, opset_imports=imports, ir_version=version, producer_name="lstmconv", **header
    )
    helper.set_model_props(proto, dict(model.metadata))
    return proto, document


def _is_too_large(weights: dict[str, Array]) -> bool:
    return sum(array.nbytes for array in weights.values()) > LARGEST_FILE


def _save(
    proto: onnx.ModelProto, weights: dict[str, Array], path: Path, diagnostics: Diagnostics
) -> None:
    tensors = [
        (TensorProto(name=name, data_type=CODES[array.dtype], dims=array.shape), array)
        for name, array in weights.items()
    ]
    if _is_too_large(weights):
        sidecar = path.with_name(f"{path.name}.data")
        large = [each for each in tensors if each[1].nbytes > _INLINE_BYTES]
        tensors = [each for each in tensors if each[1].nbytes <= _INLINE_BYTES]
        proto.graph.initializer.extend(_save_external(large, sidecar))
        diagnostics.note(
            "external-weights",
            f"the weights are in {sidecar.name}, as an ONNX file holds 2 GB at most",
        )
    with path.open("wb") as file:
        wire.save(file, proto, tensors)


def _save_external(tensors: Sequence[tuple[TensorProto, Array]], path: Path) -> list[TensorProto]:
    with path.open("wb") as file:
        for tensor, array in tensors:
            file.write(bytes(-file.tell() % _PAGE))
            tensor.data_location = TensorProto.EXTERNAL
            place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
            for key, entry in place.items():
                tensor.external_data.add(key=key, value=str(entry))
            write_array(file, array)
        file.write(END_MARK)
    return [tensor for tensor, _ in tensors]
