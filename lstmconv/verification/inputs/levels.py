"""The offset and scale at which an input puts the model's first layers in their working range."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lstmconv import ops
from lstmconv.ir import Array, Bindings, Graph, Node, Value
from lstmconv.ops.quantized import Quantized
from lstmconv.ops.quantized.ordinary import unwrapped
from lstmconv.ops.recurrent import present
from lstmconv.verification.inputs.sizing import number

_USUAL_SPREAD = 8
"""Within this factor of 1, standard normal numbers will do."""
_USUAL_BIAS = 8
_MAX_SOLVED_WIDTH = 1024
_MAX_TRACED_SIZE = 1 << 20


class Level(NamedTuple):
    """Arrays that broadcast against a tensor. NaN stands where nothing is known."""

    centre: Array
    spread: Array


STANDARD = Level(np.zeros(()), np.ones(()))
# From the result's level and the constant, to the level of the other operand.
_OF_THE_LEFT: dict[str, Callable[[Level, Array], Level]] = {
    "add": lambda y, k: Level(y.centre - k, y.spread),
    "sub": lambda y, k: Level(y.centre + k, y.spread),
    "mul": lambda y, k: Level(y.centre / k, y.spread / np.abs(k)),
    "div": lambda y, k: Level(y.centre * k, y.spread * np.abs(k)),
}
_OF_THE_RIGHT = {
    "add": _OF_THE_LEFT["add"],
    "mul": _OF_THE_LEFT["mul"],
    "sub": lambda y, k: Level(k - y.centre, y.spread),
}
_OF_THE_ARGUMENT: dict[str, Callable[[Level], Level]] = {
    "neg": lambda y: Level(-y.centre, y.spread),
    "log": lambda y: Level(np.exp(y.centre), np.exp(y.centre) * np.minimum(y.spread, 0.1)),
    "sqrt": lambda y: Level(y.centre**2, y.spread * (2 * np.abs(y.centre) + y.spread)),
    "exp": lambda y: STANDARD,
}


def input_levels(graph: Graph, sizes: Bindings) -> dict[Value, Level]:
    """For the inputs that want other than standard normal numbers. `sizes` are any that fit."""
    levels: dict[Value, Level] = {}
    with np.errstate(all="ignore"):
        for node, x in reversed(list(_front(graph))):
            if level := _wanted(node, x, levels.get(node.output), sizes):
                levels[x] = _merged(levels.get(x), level)
        found = {x: _unusual(levels[x], x) for x in graph.inputs if x in levels}
    return {x: level for x, level in found.items() if level}


def _front(graph: Graph) -> Iterator[tuple[Node[Any], Value]]:
    """The first layers and the nodes before them, each with the operand that is from an input."""
    reached = set(graph.inputs)
    keepers = ops.Cast | ops.Clip | ops.Quantize | ops.Dequantize | Quantized | ops.Elementwise
    for node in graph.nodes:
        fed = [value for value in node.data_operands if value in reached]
        yield from ((node, value) for value in fed)
        if fed and (node.op.moves_only or isinstance(unwrapped(node.op), keepers)):
            reached.add(node.output)


def _wanted(node: Node[Any], x: Value, result: Level | None, sizes: Bindings) -> Level | None:
    op = unwrapped(node.op)
    if isinstance(op, ops.Recurrent) and x is node.input:
        o = ops.operands_of(node)
        return _of_layer(present(o.weights), present(o.bias), x)
    if isinstance(op, ops.Weighted) and x is node.input:
        return _of_layer(node.operands[1:2], node.operands[2:], x)
    if isinstance(op, ops.Binary):
        first, second = map(ops.real_data, node.operands)
        other, inverses = (second, _OF_THE_LEFT) if x is node.input else (first, _OF_THE_RIGHT)
        if x.shape != node.output.shape:
            return None
        if other is None or op.kind not in inverses:
            return result if op.kind in ("add", "sub", "minimum", "maximum") else None
        return result and inverses[op.kind](result, other.astype(float))
    if op in (ops.tanh, ops.sigmoid):
        return STANDARD
    if isinstance(op, ops.Unary):
        return result and _OF_THE_ARGUMENT.get(op.kind, lambda y: y)(result)
    return _moved_back(node, x, result, sizes) if result and op.moves_only else result


def _of_layer(matrices: list[Value], biases: list[Value], x: Value) -> Level | None:
    """Its sums then have a spread of about 1, and are near 0."""
    arrays = [data for each in matrices + biases if (data := ops.real_data(each)) is not None]
    if len(arrays) < len(matrices + biases) or not arrays[0].size:
        return None
    weights = [each.reshape(len(each), -1, each.shape[-1]) for each in arrays[: len(matrices)]]
    squares = np.sum([np.einsum("okf,okf->f", each, each) for each in weights], 0, float)
    width = len(squares)
    spread = np.sqrt(sum(map(len, weights)) / (squares * width))
    centre = np.zeros(width)
    bias = np.concatenate(arrays[len(matrices) :] or [centre])
    if np.abs(bias).max() > _USUAL_BIAS and width <= _MAX_SOLVED_WIDTH:
        centre = _cancelling(np.concatenate([each.sum(1) for each in weights]), bias)
    # A weak feature may just be of little use, unless an offset shows that it was normalized.
    spread = np.where(np.abs(centre) > spread, spread, np.fmin(spread, 2 * np.median(spread)))
    if x.shape[-1] != width:  # a convolution in groups
        return Level(*np.median([centre, spread], 1))
    return Level(centre, spread)


def _cancelling(matrix: Array, bias: Array) -> Array:
    """The input that undoes a bias, if a normalization was folded into the layer."""
    if np.isfinite(matrix).all() and np.isfinite(bias).all():
        centre = np.linalg.lstsq(matrix.astype(float), -bias)[0]
        if np.linalg.norm(matrix @ centre + bias) < np.linalg.norm(bias) / 4:
            return np.asarray(centre)
    return np.zeros(matrix.shape[1])


def _moved_back(node: Node[Any], x: Value, result: Level, sizes: Bindings) -> Level:
    """The op is run on positions, to see where each element of x ends up."""
    shapes = {v: [number(dim, sizes) for dim in v.shape] for v in (*node.operands, node.output)}
    size = int(np.prod(shapes[x]))
    traceable = all(v.data is not None or v in node.data_operands for v in node.operands)
    if not traceable or size > _MAX_TRACED_SIZE or set(node.op.symbols) - set(sizes):
        return Level(
            *(np.ravel(each)[0] if np.isnan(each).all() else np.nanmedian(each) for each in result)
        )

    def positions(value: Value) -> Array | None:
        if value is x:
            return np.arange(1.0, size + 1).reshape(shapes[x])
        return np.zeros(shapes[value]) if value in node.data_operands else value.data

    moved = node.op.bound(sizes).evaluate(*map(positions, node.operands))
    places = np.clip(np.nan_to_num(moved), 0, size).astype(int)
    arrays = np.full((2, size + 1), np.nan)
    for array, part in zip(arrays, result):
        array[places] = part
    return Level(*arrays[:, 1:].reshape(2, *shapes[x]))


def _merged(known: Level | None, new: Level) -> Level:
    return Level(*(np.where(np.isnan(a), b, a) for a, b in zip(known, new))) if known else new


def _unusual(level: Level, x: Value) -> Level | None:
    """With size 1 on each dynamic axis, and the standard level wherever that is near enough."""
    both = np.stack(np.broadcast_arrays(*level, np.zeros((1,) * x.rank))[:2])
    both = np.where(np.isfinite(both).all(0) & (both[1] > 0), both, np.nan)
    free = tuple(1 + axis for axis, dim in enumerate(x.shape) if dim != both.shape[1 + axis])
    centre, spread = np.fmax.reduce(both, free, keepdims=True)
    is_far = np.abs(centre) > 2 * np.maximum(spread, 1)
    is_unusual = is_far | (np.abs(np.log(spread)) > np.log(_USUAL_SPREAD))
    if not is_unusual.any():
        return None
    return Level(np.where(is_unusual, centre, 0), np.where(is_unusual, spread, 1))
