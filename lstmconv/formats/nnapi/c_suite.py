"""Write one C program that runs many models on a device, and checks their outputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lstmconv.formats.c_text import c_string
from lstmconv.formats.nnapi.c_writer import (
    builder_source,
    c_array,
    c_source,
    graph_entry,
    tables,
)
from lstmconv.formats.nnapi.document import Document
from lstmconv.formats.nnapi.validate import feature_level
from lstmconv.ir import F16, F32, Array, DType

# These absolute and relative tolerances are those of Android's compatibility tests.
_TOLERANCES = {F32: (1e-5, 5 * 2**-23), F16: (5 * 2**-10, 5 * 2**-10)}
_ONE_STEP = (1, 0)


@dataclass(frozen=True)
class Vector:
    """A test vector: a model with no subgraphs, with its inputs and expected outputs by name."""

    name: str
    document: Document
    inputs: Mapping[str, Array]
    expected: Mapping[str, Array]


def write_program(vectors: Sequence[Vector], path: Path) -> None:
    text = c_source(
        "suite.c",
        builder=builder_source([each.document for each in vectors]),
        tables="\n".join(line for k, each in enumerate(vectors) for line in _tables(k, each)),
        cases="\n".join(map(_case, range(len(vectors)), vectors)),
    )
    path.write_text(text, "ascii", newline="\n")


def _tables(number: int, vector: Vector) -> Iterator[str]:
    graph = vector.document.main
    yield from tables(number, graph, {})
    yield f"\nstatic const void* const inputs_{number}[] = {{"
    yield from (f"    {c_array(vector.inputs[each.name])}," for each in graph.inputs)
    yield f"}};\n\nstatic const struct output outputs_{number}[] = {{"
    for each in graph.outputs:
        absolute, relative = tolerance(each.type.dtype, vector.document.relaxed)
        expected = c_array(vector.expected[each.name])
        yield f"    {{{c_string(each.name)}, {expected}, {absolute}, {relative}}},"
    yield "};\n"


def tolerance(dtype: DType, relaxed: bool) -> tuple[float, float]:
    """Return the absolute and the relative tolerance of an output."""
    return _TOLERANCES.get(F16 if relaxed and dtype == F32 else dtype, _ONE_STEP)


def _case(number: int, vector: Vector) -> str:
    document = vector.document
    names = ", ".join(c_string(each.type) for each in document.main.operations)
    return (
        f"    {{{c_string(vector.name)}, {feature_level(document)},\n"
        f"        {graph_entry(number, document.main, document.relaxed)},\n"
        f"        (const char* const[]){{{names}}}, inputs_{number}, outputs_{number}}},"
    )
