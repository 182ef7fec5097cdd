"""Check operands, and how a graph is wired."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from lstmconv.errors import InvalidModelError, Problem
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.codes import Lifetime, OperandType
from lstmconv.formats.nnapi.document import Document, Operand, Operation, Subgraph
from lstmconv.formats.nnapi.signatures import I32, PER_CHANNEL, SIGNATURES
from lstmconv.formats.nnapi.validate.operations import operation_violations

_MAX_BYTES = 2**32 - 1


def violations(document: Document) -> list[Problem]:
    """Return the rules that a document breaks. Operations are checked once the wiring is sound."""
    graphs = document.subgraphs.items()
    found = [each for place, graph in graphs for each in _graph_violations(document, graph, place)]
    for operation in () if found else document.operations():
        if operation.type in SIGNATURES:
            try:
                found += operation_violations(Call.of(operation), document)
            except InvalidModelError as error:
                found += error.problems
    return found


def execution_order(graph: Subgraph) -> list[Operation]:
    """Sort the operations by their dependencies, leaving out those in or after a cycle."""
    readers: dict[Operand, list[int]] = {}
    for index, operation in enumerate(graph.operations):
        for operand in operation.inputs:
            if operand.is_computed:
                readers.setdefault(operand, []).append(index)
    waiting = Counter(index for indexes in readers.values() for index in indexes)
    ready = [index for index in range(len(graph.operations)) if not waiting[index]]
    order = []
    while ready:
        order.append(graph.operations[heapq.heappop(ready)])
        for index in (k for operand in order[-1].outputs for k in readers.pop(operand, [])):
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    return order


def _graph_violations(document: Document, graph: Subgraph, place: str) -> Iterator[Problem]:
    names: dict[str, int] = {}
    for index, operand in enumerate(graph.operands):
        whys = [*_operand_violations(operand, document), *_scale_violations(operand)]
        if operand.name and (first := names.setdefault(operand.name, index)) != index:
            whys.append(f"operand {first} has the name {operand.name!r} too")
        yield from (Problem(why, f"{place}.operands[{index}]") for why in whys)
    lists = {"operations": graph.operations, "inputs": graph.inputs, "outputs": graph.outputs}
    for what in (what for what, items in lists.items() if not items):
        why = f"a model needs an operation, an input and an output; it has no {what}"
        yield Problem(why, place)
    yield from _port_violations(graph, graph.inputs, Lifetime.SUBGRAPH_INPUT, place, "input")
    yield from _port_violations(graph, graph.outputs, Lifetime.SUBGRAPH_OUTPUT, place, "output")
    yield from _flow_violations(graph, place)


def _operand_violations(operand: Operand, document: Document) -> Iterator[str]:
    if (operand.type is OperandType.SUBGRAPH) != (operand.lifetime is Lifetime.SUBGRAPH):
        yield "the type SUBGRAPH and the lifetime SUBGRAPH go together"
    elif operand.lifetime is Lifetime.SUBGRAPH and operand.index >= len(document.referenced):
        yield f"there is no subgraph referenced[{operand.index}]"
    if operand.nbytes > _MAX_BYTES:
        yield f"{operand} is larger than NNAPI's 4 GiB"


def _scale_violations(operand: Operand) -> Iterator[str]:
    type_, scale = operand.type, operand.scale
    if type_.is_quantized and type_ is not PER_CHANNEL:
        if not 0 < scale < math.inf:
            yield f"{type_} needs a positive scale, even where it is omitted"
    elif scale and not (type_ is I32 and 0 < scale < math.inf):
        yield f"{type_} cannot have the scale {scale:g}"
    bounds = np.iinfo(type_.dtype) if "ASYMM" in type_.name else None
    if operand.zero_point and not (bounds and bounds.min <= operand.zero_point <= bounds.max):
        yield f"{type_} cannot have the zero point {operand.zero_point}"
    if (type_ is PER_CHANNEL) != bool(operand.channels):
        yield f"channelQuant and the type {PER_CHANNEL} go together"
    elif channels := operand.channels:
        if operand.dimensions[channels.axis :][:1] != (len(channels.scales) or None,):
            yield f"{len(channels.scales)} scales do not fit axis {channels.axis} of {operand}"
        if not all(0 < each < math.inf for each in channels.scales):
            yield "each channel needs a positive scale"


def _port_violations(
    graph: Subgraph, ports: list[Operand], lifetime: Lifetime, place: str, kind: str
) -> Iterator[Problem]:
    listed = set()
    for position, operand in enumerate(ports):
        at = f"{place}.{kind}Indexes[{position}]"
        if operand.lifetime is not lifetime:
            why = f"an {kind} must have the lifetime {lifetime}, not {operand.lifetime}"
            yield Problem(why, at)
        if operand in listed:
            yield Problem("this operand is listed twice", at)
        listed.add(operand)
    for index, operand in enumerate(graph.operands):
        if operand.lifetime is lifetime and operand not in listed:
            why = f"this {lifetime} is not in {kind}Indexes"
            yield Problem(why, f"{place}.operands[{index}]")


def _flow_violations(graph: Subgraph, place: str) -> Iterator[Problem]:
    written = set()
    for operation in graph.operations:
        for position, operand in enumerate(operation.outputs):
            at = f"{operation.place}.outputs[{position}]"
            if not operand.is_computed:
                why = f"an operation cannot write an operand with the lifetime {operand.lifetime}"
                yield Problem(why, at, "TEMPORARY_VARIABLE or SUBGRAPH_OUTPUT")
            elif operand in written:
                yield Problem("this operand is written twice", at)
            written.add(operand)
    operands = enumerate(graph.operands)
    unwritten = [k for k, each in operands if each.is_computed and each not in written]
    for index in unwritten:
        yield Problem("no operation writes this operand", f"{place}.operands[{index}]")
    ordered = set(graph.operations if unwritten else execution_order(graph))
    for operation in graph.operations:
        if operation not in ordered:
            yield Problem("this operation waits on a cycle of operations", operation.place)
            break
