"""Find the values that each input may hold, by following it through the graph."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Dim, Graph, Node, TensorType, Value
from lstmconv.ir.graph import ancestors
from lstmconv.ops.elementwise import COMPARISONS
from lstmconv.ops.quantization import real_values
from lstmconv.verification.inputs.levels import Level

_PASS_THROUGH = ops.Cast | ops.Clip | ops.TopK | ops.Dequantize


@dataclass
class Domain:
    """What the graph shows about the valid values of one input."""

    extents: list[Dim] = field(default_factory=list)
    """It indexes axes of these sizes."""
    steps: list[Dim] = field(default_factory=list)
    """It holds the lengths of sequences that have these many steps."""
    padding: float = 0
    """A mask looks for this value."""
    is_weight: bool = False
    span: tuple[float, float] | None = None
    """The real numbers that its quantization can hold."""
    level: Level | None = None
    tables: dict[Node[Any], Dim] = field(default_factory=dict)
    """Maps each lookup that it indexes to the offset that is added to it on the way."""


def domain_of(graph: Graph, value: Value) -> Domain:
    domain = Domain(span=span_of(value.type))
    pending: list[tuple[Graph, Value, Dim]] = [(graph, value, 0)]
    seen = set()
    while pending:
        scope, reached, offset = pending.pop()
        if (scope, reached) not in seen:
            seen.add((scope, reached))
            for node in scope.users.get(reached, ()):
                _record_use(domain, node, reached, offset)
                pending += _successors(scope, node, reached, offset)
    return domain


def span_of(type_: TensorType) -> tuple[float, float] | None:
    q = type_.quantization
    if q is None or q.axis is not None:
        return None
    bounds = np.iinfo(type_.dtype)
    low, high = real_values(np.array([bounds.min, bounds.max]), q)
    return float(low), float(high)


def _record_use(domain: Domain, node: Node[Any], value: Value, offset: Dim) -> None:
    op = node.op
    if isinstance(op, ops.Recurrent):
        o = ops.operands_of(node)
        if value is o.lengths:
            domain.steps.append(op.extents(o).steps - offset)
        elif value not in (o.x, o.aux, o.h, o.c):
            domain.is_weight = True
    elif isinstance(op, ops.Weighted):
        domain.is_weight |= value is not node.input
    elif isinstance(op, ops.Gather | ops.Scatter | ops.ScatterReduce) and value is node.inputs[1]:
        extent = node.input.shape[op.axis if isinstance(op, ops.Gather) else 0]
        if offset == -1:  # x[length - 1]
            domain.steps.append(extent)
        else:
            domain.extents.append(extent - offset)
            domain.tables[node] = offset
    elif isinstance(op, ops.Quantize):
        domain.span = domain.span or span_of(node.output.type)
    elif isinstance(op, ops.Binary) and op.kind in COMPARISONS:
        _record_comparison(domain, op, _other_operand(node, value), value)


def _record_comparison(domain: Domain, op: ops.Binary, other: Value, value: Value) -> None:
    data = other.data
    if data is None:
        sources = ancestors([other], lambda each: each.dtype.kind == "b")
        domain.steps += [node.op.count for node in sources[:1] if isinstance(node.op, ops.Iota)]
    elif data.size > 1 and np.array_equal(data.ravel(), np.arange(data.size)):
        # Comparing with every position gives a one-hot code if by equality, or else a length mask.
        (domain.extents if op.kind == "equal" else domain.steps).append(data.size)
    elif data.size == 1 and op.kind in ("equal", "not_equal") and not value.type.quantization:
        domain.padding = data.item()


def _other_operand(node: Node[Any], value: Value) -> Value:
    first, second = node.operands
    return second if value is first else first


def _successors(
    scope: Graph, node: Node[Any], value: Value, offset: Dim
) -> Iterator[tuple[Graph, Value, Dim]]:
    """Yield the values that carry the same numbers onward, each with its added offset."""
    op = node.op
    selects = isinstance(op, ops.Reduce) and op.kind in ("max", "min")
    if op.graphs:
        arguments = node.inputs[1:] if isinstance(op, ops.If) else node.inputs
        for body in op.graphs:
            yield from ((body, p, offset) for p, a in zip(body.inputs, arguments) if a is value)
    elif op.selectors:
        if value in node.data_operands:
            yield scope, node.output, offset
    elif op.moves_only or isinstance(op, _PASS_THROUGH) or selects:
        yield scope, node.output, offset
    elif isinstance(op, ops.Binary) and op.kind in ("add", "sub", "minimum", "maximum", "mod"):
        data = _other_operand(node, value).data
        if value.dtype.kind == "i":
            amount = int(data.max()) if data is not None and data.size else 0
            sign = {"add": 1, "sub": -1 if value is node.input else 0}.get(op.kind, 0)
            yield scope, node.output, offset + sign * amount
