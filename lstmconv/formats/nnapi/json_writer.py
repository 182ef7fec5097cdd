"""From a document to a `.nnapi.json` file and its pool: an operand or an operation a line."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from textwrap import indent
from typing import Any

import numpy as np

from lstmconv.formats.nnapi.codes import RELAXED, Lifetime
from lstmconv.formats.nnapi.document import Document, Operand, Subgraph
from lstmconv.formats.nnapi.json_reader import FORMAT, VERSION
from lstmconv.formats.nnapi.pool import write_pool
from lstmconv.ir import F32, Array


def write_json(document: Document, path: Path, pooled: bool = True) -> None:
    pool = path.with_suffix(".bin")
    offsets = write_pool(document, pool) if pooled else {}
    members = {
        "format": json.dumps(FORMAT),
        "version": json.dumps(VERSION if document.metadata else 1),
        RELAXED: json.dumps(document.relaxed),
        "pools": json.dumps([pool.name] if offsets else []),
        **({"metadata": json.dumps(document.metadata)} if document.metadata else {}),
        "main": _subgraph(document.main, offsets),
        "referenced": _block("[]", (_subgraph(graph, offsets) for graph in document.referenced)),
    }
    path.write_text(_object(members) + "\n", "ascii", newline="\n")


def _block(brackets: str, items: Iterable[str]) -> str:
    body = indent(",\n".join(items), "  ")
    return f"{brackets[0]}\n{body}\n{brackets[1]}" if body else brackets


def _object(members: Mapping[str, str]) -> str:
    return _block("{}", (f'"{key}": {text}' for key, text in members.items()))


def _subgraph(graph: Subgraph, offsets: Mapping[Operand, int]) -> str:
    indexes = graph.indexes()

    def listed(operands: list[Operand]) -> list[int]:
        return [indexes[operand] for operand in operands]

    operations = (
        {"type": each.type, "inputs": listed(each.inputs), "outputs": listed(each.outputs)}
        for each in graph.operations
    )
    operands = (_operand(operand, offsets.get(operand)) for operand in graph.operands)
    members = {
        "operands": _block("[]", map(json.dumps, operands)),
        "operations": _block("[]", map(json.dumps, operations)),
        "inputIndexes": json.dumps(listed(graph.inputs)),
        "outputIndexes": json.dumps(listed(graph.outputs)),
    }
    return _object(members)


def _operand(operand: Operand, offset: int | None) -> dict[str, Any]:
    members: dict[str, Any] = {"name": operand.name} if operand.name else {}
    members |= {"type": operand.type.name, "dimensions": operand.dimensions}
    if operand.scale:
        (scale,) = _elements(np.array(operand.scale, F32))
        members |= {"scale": scale, "zeroPoint": operand.zero_point}
    if channels := operand.channels:
        scales = _elements(np.array(channels.scales, F32))
        members["channelQuant"] = {"channelDim": channels.axis, "scales": scales}
    if offset is not None:
        location = {"poolIndex": 0, "offset": offset, "length": operand.nbytes}
        return members | {"lifetime": Lifetime.CONSTANT_REFERENCE.name, "location": location}
    if operand.data is None:
        return members | {"lifetime": operand.lifetime.name}
    lifetime = (
        Lifetime.SUBGRAPH if operand.lifetime is Lifetime.SUBGRAPH else Lifetime.CONSTANT_COPY
    )
    return members | {"lifetime": lifetime.name, "value": _elements(operand.data)}


def _elements(data: Array) -> list[Any]:
    """Floats get the fewest digits that read back exactly."""
    if data.dtype.kind != "f":
        return list(data.ravel().tolist())
    return [float(str(item)) if math.isfinite(item) else str(item) for item in data.flat]
