"""From the text of a `.nnapi.json` file to a document. Android's rules are checked later."""

import math

import numpy as np

from lstmconv import limits
from lstmconv.errors import located
from lstmconv.formats.files import Source
from lstmconv.formats.nnapi.codes import (
    OEM_OPERATION,
    OPERATION_CODES,
    RELAXED,
    Lifetime,
    OperandType,
)
from lstmconv.formats.nnapi.document import ChannelQuant, Document, Operand, Operation, Subgraph
from lstmconv.formats.nnapi.fields import Field
from lstmconv.ir import BOOL, F32, U8, Array

FORMAT = "nnapi-graph"
VERSION = 2
"""Version 2 adds `metadata`, and nothing else."""

_TYPES = {each.code: each for each in OperandType}
_TYPE_CODES = {each.name: each.code for each in OperandType} | {"MODEL": OperandType.SUBGRAPH.code}
_LIFETIME_CODES = {each.name: each.value for each in Lifetime} | {
    "MODEL_INPUT": Lifetime.SUBGRAPH_INPUT.value,
    "MODEL_OUTPUT": Lifetime.SUBGRAPH_OUTPUT.value,
}
_OPERATION_CODES = OPERATION_CODES | OEM_OPERATION
_OPERATIONS = {code: name for name, code in _OPERATION_CODES.items()}
_OPERAND_KEYS = ("name", "type", "dimensions", "scale", "zeroPoint", "channelQuant", "lifetime")
_DATA_KEYS = {
    Lifetime.CONSTANT_COPY: "value",
    Lifetime.CONSTANT_REFERENCE: "location",
    Lifetime.SUBGRAPH: "value",
}


class _Pools:
    def __init__(self, names: Field, source: Source) -> None:
        self._files = []
        for name in names.items():
            with located(name.place):
                self._files.append(source.sidecar(name.text()))
        # Constants may overlap, so a small pool could otherwise stand for any amount of data.
        self._max_bytes = limits.STORED_BYTES + sum(map(len, self._files))
        self._bytes = 0

    def elements(self, operand: Operand, location: Field) -> Array:
        location.allow("poolIndex", "offset", "length")
        pool = location["poolIndex"].index(self._files, "pool")
        offset, length = location["offset"].integer(), location["length"].integer()
        if offset + length > len(pool):
            why = f"this ends at byte {offset + length}, and the pool has {len(pool)}"
            location.fail(why, "check that the pool's file is whole")
        if length and length != operand.nbytes:
            location["length"].fail(f"{operand} takes {operand.nbytes} bytes, not {length}")
        self._bytes += length
        with located(location.place):
            limits.check(self._bytes, self._max_bytes, "the size in bytes of all constants")
        stored = np.frombuffer(pool, U8, length, offset)
        return stored != 0 if operand.type.dtype == BOOL else stored.view(operand.type.dtype)


def parse(source: Source) -> Document:
    top = Field.parse(bytes(source.data))
    if top["format"].raw != FORMAT:
        top["format"].expected(f'"{FORMAT}"')
    if (version := top["version"].integer(1)) > VERSION:
        why = f"the file has version {version}, and this lstmconv reads version {VERSION}"
        top["version"].fail(why, "upgrade lstmconv")
    top.allow(
        "format", "version", RELAXED, "pools", "main", "referenced", *["metadata"] * (version > 1)
    )
    pools = _Pools(top.get("pools", []), source)
    graphs = [_subgraph(each, pools) for each in [top["main"], *top.get("referenced", []).items()]]
    metadata = {key: item.text() for key, item in top.get("metadata", {}).entries().items()}
    return Document(graphs[0], graphs[1:], top.get(RELAXED, False).flag(), metadata)


def _subgraph(field: Field, pools: _Pools) -> Subgraph:
    field.allow("operands", "operations", "inputIndexes", "outputIndexes")
    operands = [_operand(item, pools) for item in field["operands"].items()]

    def listed(indexes: Field) -> list[Operand]:
        return [item.index(operands, "operand") for item in indexes.items()]

    def operation(item: Field) -> Operation:
        item.allow("type", "inputs", "outputs")
        name = _OPERATIONS[item["type"].member(_OPERATION_CODES, "an operation type")]
        return Operation(name, listed(item["inputs"]), listed(item["outputs"]), item.place)

    operations = [operation(item) for item in field["operations"].items()]
    inputs, outputs = listed(field["inputIndexes"]), listed(field["outputIndexes"])
    return Subgraph(operands, operations, inputs, outputs)


def _operand(field: Field, pools: _Pools) -> Operand:
    field.allow(*_OPERAND_KEYS, "value", "location")
    dimensions = field.get("dimensions", [])
    operand = Operand(
        _TYPES[field["type"].member(_TYPE_CODES, "an operand type")],
        tuple(item.integer() for item in dimensions.items()),
        Lifetime(field["lifetime"].member(_LIFETIME_CODES, "a lifetime")),
        scale=field.get("scale", 0).real(),
        zero_point=field.get("zeroPoint", 0).integer(-(2**31), 2**31 - 1),
        channels=_channels(field["channelQuant"]) if "channelQuant" in field else None,
        name=field.get("name", "").text(),
    )
    with located(dimensions.place):
        limits.check(len(operand.dimensions), limits.RANK, "a tensor's rank")
    if operand.dimensions and not operand.type.is_tensor:
        dimensions.fail(f"{operand.type} is a scalar type, with no dimensions", "[]")
    key = _DATA_KEYS.get(operand.lifetime)
    for other in ("value", "location"):
        if other != key and other in field:
            field[other].fail(f"an operand with the lifetime {operand.lifetime} has no {other}")
    if key:
        _load(operand, field[key], pools)
    return operand


def _channels(field: Field) -> ChannelQuant:
    field.allow("channelDim", "scales")
    return ChannelQuant(field["channelDim"].integer(), tuple(field["scales"].array(F32).tolist()))


def _load(operand: Operand, field: Field, pools: _Pools) -> None:
    pooled = operand.lifetime is Lifetime.CONSTANT_REFERENCE
    flat = pools.elements(operand, field) if pooled else field.array(operand.type.dtype)
    count = math.prod(operand.dimensions)
    if not flat.size and not (count and operand.dimensions):
        operand.lifetime = Lifetime.NO_VALUE  # how Android's test specs omit an operand
    elif not operand.has_shape:
        field.fail(f"a constant needs every extent to be known, and this is {operand}")
    elif flat.size != count:
        field.fail(f"{operand} has {count} elements, not {flat.size}")
    else:
        operand.data = flat.reshape(operand.dimensions)
