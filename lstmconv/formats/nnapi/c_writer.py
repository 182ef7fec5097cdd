"""Write a document as C for the NDK: tables, and the fixed code that reads them.

Names from the model appear only inside string literals.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np

from lstmconv.formats.c_text import c_numbers, c_string, header_beside, identifier
from lstmconv.formats.nnapi.codes import Lifetime
from lstmconv.formats.nnapi.document import Document, Operand, Subgraph
from lstmconv.formats.nnapi.pool import write_pool
from lstmconv.formats.nnapi.validate import feature_level
from lstmconv.ir import BOOL, F16, F32, Array


def c_source(name: str, /, **values: object) -> str:
    """Return a template from the package's C folder, with its `$names` filled in."""
    text = (files(__package__) / "c" / f"{name}.in").read_text("utf-8")
    return Template(text).substitute(values)


def write_c(document: Document, path: Path) -> None:
    header, weights = header_beside(path), path.with_suffix(".weights.bin")
    offsets = write_pool(document, weights)
    name, main = identifier(path.stem), document.main
    graphs = [*document.referenced, main]
    values = {
        "name": name,
        "NAME": name.upper(),
        "header": header.name,
        "level": feature_level(document),
        "weights_file": c_string(weights.name if offsets else ""),
        "weights_bytes": weights.stat().st_size if offsets else 0,
        "ports": "\n".join(_ports(name.upper(), main)).rstrip(),
        "builder": builder_source([document]),
        "loops": int(any(each.type == "WHILE" for each in document.operations())),
        "tables": "\n".join(line for k, g in enumerate(graphs) for line in tables(k, g, offsets)),
        "graphs": "\n".join(
            f"    {graph_entry(k, g, document.relaxed)}," for k, g in enumerate(graphs)
        ),
        "input_bytes": _joined(operand.nbytes for operand in main.inputs),
        "output_bytes": _joined(operand.nbytes for operand in main.outputs),
    }
    for template, file in (("model.h", header), ("model.c", path)):
        file.write_text(c_source(template, **values), "utf-8", "surrogateescape", newline="\n")


def builder_source(documents: Sequence[Document]) -> str:
    """Return the C types of the tables, and the code that builds these models from them."""
    return c_source(
        "builder.c",
        relaxed=int(any(each.relaxed for each in documents)),
        channels=int(any(operand.channels for each in documents for operand in each.operands())),
        subgraphs=int(any(each.referenced for each in documents)),
    )


def _joined(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _ports(prefix: str, graph: Subgraph) -> Iterator[str]:
    for kind, operands in (("INPUT", graph.inputs), ("OUTPUT", graph.outputs)):
        yield f"#define {prefix}_{kind}S {len(operands)}"
        for k, operand in enumerate(operands):
            type_ = f"{operand}, {operand.quantization}" if operand.quantization else operand
            yield f"#define {prefix}_{kind}_{k}_NAME {c_string(operand.name)}"
            yield f"#define {prefix}_{kind}_{k}_BYTES {operand.nbytes}u /* {type_} */"
        yield ""


def _list(operands: list[Operand], indexes: Mapping[Operand, int]) -> str:
    return f"LIST({_joined(indexes[operand] for operand in operands)})"


def graph_entry(number: int, graph: Subgraph, relaxed: bool) -> str:
    indexes = graph.indexes()
    lists = (f"COUNT({table}_{number}), {table}_{number}" for table in ("operands", "operations"))
    ports = (_list(operands, indexes) for operands in (graph.inputs, graph.outputs))
    return f"{{{_joined([*lists, *ports, str(relaxed).lower()])}}}"


def tables(number: int, graph: Subgraph, offsets: Mapping[Operand, int]) -> Iterator[str]:
    indexes = graph.indexes()
    yield f"static const struct operand operands_{number}[] = {{"
    for operand, index in indexes.items():
        yield f"    /* {index} */ {{{_joined(_members(operand, offsets.get(operand)))}}},"
    yield f"}};\n\nstatic const struct operation operations_{number}[] = {{"
    for each in graph.operations:
        lists = _joined(_list(operands, indexes) for operands in (each.inputs, each.outputs))
        yield f"    {{ANEURALNETWORKS_{each.type}, {lists}}},"
    yield "};"


def _members(operand: Operand, offset: int | None) -> Iterator[str]:
    shape = f"LIST({_joined(operand.dimensions)})" if operand.dimensions else "NO_SHAPE"
    (scale,) = c_numbers(np.array(operand.scale, F32))
    code = f"ANEURALNETWORKS_{operand.type.c_name}"
    yield f".type = {{{code}, {shape}, {scale}, {operand.zero_point}}}"
    if operand.is_omitted:
        yield ".source = OMITTED"
    elif operand.lifetime is Lifetime.SUBGRAPH:
        yield f".source = SUBGRAPH, .place = {operand.data}"
    elif offset is not None:
        yield f".source = WEIGHTS, .place = {offset}u, .length = {operand.nbytes}u"
    elif operand.data is not None:
        yield f".source = INLINE, .value = {c_array(operand.data)}, .length = {operand.nbytes}"
    if channels := operand.channels:
        scales = c_array(np.array(channels.scales, F32))
        yield f".channel_axis = {channels.axis}, .channel_scales = {scales}"


def c_array(data: Array) -> str:
    """Return a C array literal. float16 is written as bits, since C has no portable type for it."""
    if data.dtype == F32:
        return f"(const float[]){{{_joined(c_numbers(data))}}}"
    stored = data.view({F16: np.uint16, BOOL: np.uint8}.get(data.dtype, data.dtype))
    return f"(const {stored.dtype}_t[]){{{_joined(stored.flat)}}}"
