"""What a TFLite file holds beside its graphs: named entries, and an appended archive of files."""

import io
import json
import zipfile
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO

import numpy as np

from lstmconv import limits
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.formats.files import Source
from lstmconv.formats.tflite.document import Document, Metadata
from lstmconv.ir import Model

_PROPERTIES = "onnx_metadata_props"
"""The entry that holds a model's metadata, as a JSON object."""
_RUNTIME, _RUNTIME_BYTES = "min_runtime_version", 16
_OF_THE_CONVERTER = {_RUNTIME, "CONVERSION_METADATA", "keep_stablehlo_constant"}
_OF_THE_GRAPH = {"OfflineMemoryAllocation", "model_control_dependencies"}
"""They number its tensors or operators."""
_OF_THE_PORTS = "TFLITE_METADATA"
_ENTRIES, _ARCHIVE, _PORTS = "metadata entries", "associated files", "_ports"
_ZIP_END, _ZIP_END_REACH = b"PK\x05\x06", 1024


def attached(model: Model, source: Source, document: Document) -> Model:
    entries = {
        entry.name: b"" if entry.data is None else entry.data.tobytes()
        for entry in document.metadata
        if entry.name not in _OF_THE_CONVERTER
    }
    if "COMPRESSION_METADATA" in entries:
        raise UnsupportedError(
            "compressed weights are not supported", hint="the file before compression"
        )
    properties = {}
    with suppress(KeyError, ValueError, AttributeError):
        properties = {key: str(value) for key, value in json.loads(entries[_PROPERTIES]).items()}
        del entries[_PROPERTIES]
    graph = document.subgraphs[0]
    tensors = ([graph.tensors[k] for k in side] for side in (graph.inputs, graph.outputs))
    ports = [[(t.name, t.type.lower(), t.quantization) for t in side] for side in tensors]
    annotations = {_ENTRIES: entries, _ARCHIVE: _archived(source), _PORTS: ports}
    return replace(model, metadata=properties, annotations=annotations)


def _archived(source: Source) -> dict[str, bytes]:
    if _ZIP_END in bytes(source.data[-_ZIP_END_REACH:]):
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(source.data)) as archive:
            size = sum(each.file_size for each in archive.infolist())
            limits.check(size, limits.FOLDED_BYTES, "the size in bytes of the appended archive")
            return {each.filename: archive.read(each) for each in archive.infolist()}
    return {}


def carried(model: Model, diagnostics: Diagnostics) -> tuple[list[Metadata], dict[str, bytes]]:
    """Return the entries and the archived files that still fit the model."""
    entries, files = (dict(model.annotations.get(key, {})) for key in (_ENTRIES, _ARCHIVE))
    sides = zip(model.inputs, model.input_values), zip(model.outputs, model.output_values)
    ports = [[(p.alias or p.name, v.dtype.name, v.type.quantization) for p, v in s] for s in sides]
    lost = [name for name in entries if name in _OF_THE_GRAPH]
    if _OF_THE_PORTS in entries and ports != model.annotations[_PORTS]:
        lost, files = [*lost, _OF_THE_PORTS, *files], {}
    if lost:
        text = f"{', '.join(map(repr, lost))}: dropped, as the graph that they describe has changed"
        diagnostics.note("metadata-dropped", text)
    entries |= {_PROPERTIES: json.dumps(dict(model.metadata)).encode()} if model.metadata else {}
    kept = (each for each in entries.items() if each[0] not in lost)
    return [Metadata(name, np.frombuffer(data, np.uint8)) for name, data in kept], files


def runtime_entry(version: str) -> Metadata:
    """Padded with zeros, as TFLite's converter writes it."""
    return Metadata(
        _RUNTIME, np.frombuffer(version.encode().ljust(_RUNTIME_BYTES, b"\0"), np.uint8)
    )


def append_archive(file: BinaryIO, files: dict[str, bytes]) -> None:
    if files:
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in files.items():
                archive.writestr(zipfile.ZipInfo(name), data)
