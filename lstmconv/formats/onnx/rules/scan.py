"""`Scan` is a counted loop over sequences. It is faster than `Loop`, and tract supports it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import Dim, Graph, Inputs, Node, Op, Shape, Symbol, Value, dims, sizes, transform
from lstmconv.ir.types import I32, I64, TensorType
from lstmconv.ops import Dense, Iota, Loop, Reshape, Slice
from lstmconv.passes.legalize.idioms import Pick, Split

_OPSET = 11
"""This is the first opset with `Range`, which supplies the trip number."""
_MAX_SPLIT_UNITS = 128
"""Wider gates gain nothing from having a product each."""


@reads("Scan")
def read_scan(node: SourceNode) -> Sequence[Value]:
    if node.opset < 9:
        raise UnsupportedError("opset 8's Scan is not supported", hint="export with a later opset")
    count = len(node.inputs) - node.integer("num_scan_inputs")
    require(0 <= count < len(node.inputs), "num_scan_inputs does not fit the inputs")

    def layouts(side: str, length: int) -> Iterable[tuple[int, int]]:
        axes, backwards = (
            node.integers(f"scan_{side}_{key}", [0] * length) for key in ("axes", "directions")
        )
        require(len(axes) == len(backwards) == length, f"the scan's {side} axes do not fit")
        return zip(axes, backwards)

    scanned = list(zip(node.inputs[count:], layouts("input", len(node.inputs) - count)))
    trips, *others = (x.shape[ops.axis_of(axis, x.rank)] for x, (axis, _) in scanned)
    for length in others:
        dims.unify(trips, length, "the scanned inputs differ in length")
    counter = ops.new_counter()

    def row(x: Value, axis: int, backwards: int) -> Value:
        time = trips - 1 - counter.dim if backwards else counter.dim
        return sizes(time, x.dtype) if _is_trip_numbers(x) else ops.pick(x, axis, time)

    def step(state: Sequence[Value]) -> Sequence[Value]:
        return node.call("body", [*state, *(row(x, *layout) for x, layout in scanned)])

    results = ops.loop(counter, trips, node.inputs[:count], step)
    return *results[:count], *(
        ops.move_axis(ops.reverse(y, 0) if backwards else y, 0, axis)
        for y, (axis, backwards) in zip(results[count:], layouts("output", len(results) - count))
    )


def _is_trip_numbers(x: Value) -> bool:
    """Return whether `x` is 0, 1, 2 and so on, so that each element is its trip's number."""
    if x.rank != 1 or x.dtype not in (I32, I64):
        return False
    if cast := x.made_by(ops.Cast):
        return _is_trip_numbers(cast.input)
    return bool(x.made_by(Iota)) if x.data is None else np.array_equal(x.data, range(len(x.data)))


@dataclass(frozen=True)
class _Scanned:
    sequence: Value
    """Its first axis is time."""
    backwards: bool = False


@dataclass(frozen=True)
class Gemm(Op):
    """Computes x W' + terms, where the terms have the shape of the result."""

    folds = False

    def infer(self, x: TensorType, weights: TensorType, terms: TensorType) -> TensorType:
        return terms


@writes(Gemm)
def write_gemm(node: Node[Gemm], w: Writer) -> None:
    w.emit("Gemm", node.inputs, node.outputs, transB=1)


def write_as_scan(node: Node[Loop], w: Writer) -> bool:
    """Write the loop as `Scan` if possible. That takes no empty sequence and no changing size."""
    op = node.op
    if op.trips is None or w.opset < _OPSET or _may_be_skipped(node, op.trips) or op.varying:
        return False
    if op.body.defined_symbols or not (scans := _scan_inputs(op)):
        return False
    body = _with_sums_fused(Graph((*op.body.inputs, *scans), op.body.outputs), scans)
    scans = {row: scan for row, scan in scans.items() if body.uses[row]}
    shapes = (dim for each in body.nodes for value in each.outputs for dim in value.shape)
    counters = {}
    if op.counter in (*body.free_symbols, *dims.symbols_in(shapes)):
        counters[op.counter] = trip = Value(TensorType(I64, ()))
        scans[trip] = _Scanned(Iota(op.trips, I64)())
    parameters = [*op.body.inputs[: op.carried], *scans]
    directions = [int(each.backwards) for each in scans.values()]
    w.emit(
        "Scan",
        [*node.inputs[: op.carried], *(each.sequence for each in scans.values())],
        node.outputs,
        body=w.body(op.body, parameters, body.outputs, counters),
        num_scan_inputs=len(scans),
        scan_input_directions=directions if any(directions) else None,
    )
    return True


def _may_be_skipped(node: Node[Loop], trips: Dim) -> bool:
    """Return whether there may be no trips. A count such as half the steps can be 0."""
    is_extent = any(trips in each.shape for each in node.operands)
    return dims.may_be_zero(trips) or not (is_extent or dims.at_least(trips, 1))


def _scan_inputs(op: Loop) -> dict[Value, _Scanned]:
    """Map each body value that is a row of an outer value, or part of one, to its scan input."""
    assert op.trips is not None
    outer, found = set(op.body.inputs[op.carried :]), {}
    for node in op.body.nodes:
        source = node.input.producer if isinstance(node.op, Reshape) else node
        part = source and _as_slice(source)
        if source and part and (source.input in outer or source.input.data is not None):
            scan = _as_scanned(source.input, part, op.counter, op.trips, node.output.shape)
            found.update({node.output: scan} if scan else {})
    return found


def _as_scanned(
    x: Value, part: Slice, counter: Symbol, trips: Dim, shape: Shape
) -> _Scanned | None:
    """Return a scan input with rows of `shape`, if the slice moves by one step each trip."""
    axes = [k for k, start in enumerate(part.starts) if counter in dims.symbols_in([start])]
    if len(axes) != 1 or counter in dims.symbols_in(part.counts + shape):
        return None
    spans, (axis,) = [*zip(part.starts, part.counts, part.steps)], axes
    start, count, _ = spans[axis]
    if count != 1 or start not in (counter.dim, trips - 1 - counter.dim):
        return None
    spans[axis] = (0, trips, 1)
    sequence = ops.move_axis(Slice(*zip(*spans))(x), axis, 0)
    return _Scanned(ops.reshape(sequence, (trips, *shape)), start != counter.dim)


def _as_slice(node: Node[Any]) -> Slice | None:
    if not isinstance(node.op, Pick):
        return node.op if isinstance(node.op, Slice) else None
    picked = dict(zip(node.op.axes, node.op.indices))
    axes = enumerate(node.input.shape)
    return Slice(*zip(*((picked[k], 1, 1) if k in picked else (0, n, 1) for k, n in axes)))


def _with_sums_fused(body: Graph, scans: dict[Value, _Scanned]) -> Graph:
    """Fuse each product with the row added to it, as a small step's cost is per node.

    onnxruntime also merges a `Gemm` with its activation, so narrow gates get one each, and no
    `Split`. Their rows are added to `scans`.
    """

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        x = inputs[0] if inputs else None
        if isinstance(node.op, Split) and x and (total := x.made_by(Gemm)):
            return _gate_gemms(total, node.op.parts, scans) if _feeds_gates(body, node) else None
        for side in (0, 1) if node.op == ops.add else ():
            product, row = (value for value in (inputs[side], inputs[1 - side]) if value)
            dense = product.made_by(Dense) if body.uses[node.operands[side]] == 1 else None
            if dense and not dense.inputs[2] and row in scans and row.type == product.type:
                return [Gemm()(*dense.operands, row)]
        return None

    outputs = transform(body, visit).outputs
    return Graph((*body.inputs, *scans), outputs)


def _feeds_gates(body: Graph, split: Node[Split]) -> bool:
    readers = [user.op for part in split.outputs for user in body.users.get(part, [])]
    is_narrow = dims.at_least(_MAX_SPLIT_UNITS, split.outputs[0].shape[1])
    only_gates = set(readers) <= {ops.sigmoid, ops.tanh}
    return split.op.axis == 1 and body.uses[split.input] == 1 and is_narrow and only_gates


def _gate_gemms(total: Node[Gemm], count: int, scans: dict[Value, _Scanned]) -> list[Value] | None:
    h, weights, row = total.operands
    scan, gates = scans[row], []
    if weights.data is None:
        return None
    parts = Split(2, count).apply(scan.sequence)
    for matrix, part in zip(ops.split(weights, 0, count), parts):
        terms = Value(row.type.with_shape((row.shape[0], matrix.shape[0])))
        scans[terms] = replace(scan, sequence=part)
        gates.append(Gemm()(h, matrix, terms))
    return gates
