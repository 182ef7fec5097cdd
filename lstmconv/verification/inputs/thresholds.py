"""Finds the numbers and the sizes at which a graph changes its behaviour."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Dim, Expr, Graph, Node, Symbol, Value
from lstmconv.ops.elementwise import COMPARISONS

Thresholds = Mapping[Value, Iterable[float]]
_MAX_NUMBERS, _MAX_FACTORS = 4096, 8
_TESTS = (*COMPARISONS, "minimum", "maximum", "mod")
# These give the operand for a result y. The other operand, if there is one, is the constant k.
_INVERSES: dict[str, Callable[[Any, Any], Iterable[Any]]] = {
    "add": lambda y, k: [y - k],
    "sub": lambda y, k: [y + k, k - y],
    "mul": lambda y, k: [y / k] if k else [np.sqrt(y)],
    "div": lambda y, k: [y * k, k / y],
    "floor_div": lambda y, k: [y * k],
    "pow": lambda y, k: [y ** (1 / k)],
    "neg": lambda y, k: [-y],
    "abs": lambda y, k: [y, -y],
    "sqrt": lambda y, k: [y * y],
    "log": lambda y, k: [np.exp(y)],
    "exp": lambda y, k: [np.log(y)],
}


def thresholds(graph: Graph, wanted: Thresholds | None = None) -> dict[Value, list[float]]:
    """Map values to the numbers that bring a later value to a threshold, or to a `wanted` one."""
    found = defaultdict(list, {value: [*numbers] for value, numbers in (wanted or {}).items()})

    def visit(graph: Graph) -> None:
        for node in reversed(graph.nodes):
            for body in node.op.graphs:
                visit(body)
            for x in (value for value in node.operands if value.data is None):
                numbers = [*found[x], *_tested(node, x), *_before(node, x, found[node.output])]
                found[x] = [*dict.fromkeys(numbers)][:_MAX_NUMBERS]

    with np.errstate(all="ignore"):
        visit(graph)
    return found


def _constants(node: Node[Any], most: int = _MAX_FACTORS) -> list[float]:
    arrays = (data for value in node.operands if (data := ops.real_data(value)) is not None)
    numbers = [float(number) for data in arrays for number in np.unique(data)]
    return numbers if len(numbers) <= most else [numbers[0], numbers[-1]]


def _tested(node: Node[Any], x: Value) -> list[float]:
    op = node.op
    if isinstance(op, ops.Clip):
        return [bound for bound in (op.low, op.high) if math.isfinite(bound)]
    if not isinstance(op, ops.Binary) or op.kind not in _TESTS:
        return []
    return [math.nan] if node.operands == [x, x] else _constants(node, _MAX_NUMBERS)


def _before(node: Node[Any], x: Value, results: list[float]) -> Iterator[float]:
    op = node.op
    if isinstance(op, ops.Unary | ops.Binary) and results and op.kind in _INVERSES:
        for y, k in itertools.product(
            np.array(results[: _MAX_NUMBERS // _MAX_FACTORS]), np.array(_constants(node) or [0])
        ):
            numbers = _INVERSES[op.kind](y, k) if np.isfinite(y) else [y]
            yield from (float(n) for n in numbers if np.isfinite(n) or not np.isfinite(y))
        yield from () if _constants(node) else results
    elif x in node.data_operands and not isinstance(op, ops.Weighted | ops.MatMul | ops.Recurrent):
        yield from results if node.output.dtype.kind != "b" else ()


def size_thresholds(graph: Graph) -> set[int]:
    """Return the numbers in the graph's size formulas, and those that it compares sizes with."""
    numbers, found = thresholds(graph), set[int]()
    for node in graph.walk():
        attributes = (a if type(a) is tuple else (a,) for a in vars(node.op).values())
        for dim in itertools.chain(node.output.shape, *attributes):
            found.update(_numbers_in(dim) if isinstance(dim, Expr) else ())
        if clip := getattr(node.op, "cell_clip", None):
            found.add(math.ceil(4 * min(clip, 1e6)))  # a cell grows by at most 1 in a step
        if node.op.symbols and not node.operands:
            found.update(math.ceil(n) for n in numbers[node.output] if math.isfinite(n))
    return set(map(abs, found))


def _numbers_in(dim: Dim) -> Iterator[int]:
    for atoms, factor in dim.terms if isinstance(dim, Expr) else [((), dim)]:
        yield factor
        for atom in (each for each in atoms if not isinstance(each, Symbol)):
            yield from (*_numbers_in(atom.left), *_numbers_in(atom.right))
