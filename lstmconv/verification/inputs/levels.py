"""Find the offset and scale of an input that keep the first layers out of saturation."""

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
"""If the spread is within this factor of 1, standard normal numbers are good enough."""
_USUAL_BIAS = 8
_MAX_SOLVED_WIDTH = 1024
_MAX_TRACED_SIZE = 1 << 20


class Level(NamedTuple):
    """A mean and a spread that broadcast against a tensor. They are NaN where unknown."""

    centre: Array
    spread: Array


STANDARD = Level(np.zeros(()), np.ones(()))
# These map the result's level and the constant operand to the other operand's level.
_LEFT_INVERSES: dict[str, Callable[[Level, Array], Level]] = {
    "add": lambda y, k: Level(y.centre - k, y.spread),
    "sub": lambda y, k: Level(y.centre + k, y.spread),
    "mul": lambda y, k: Level(y.centre / k, y.spread / np.abs(k)),
    "div": lambda y, k: Level(y.centre * k, y.spread * np.abs(k)),
}
_RIGHT_INVERSES = {
    "add": _LEFT_INVERSES["add"],
    "mul": _LEFT_INVERSES["mul"],
    "sub": lambda y, k: Level(k - y.centre, y.spread),
}
_UNARY_INVERSES: dict[str, Callable[[Level], Level]] = {
    "neg": lambda y: Level(-y.centre, y.spread),
    "log": lambda y: Level(np.exp(y.centre), np.exp(y.centre) * np.minimum(y.spread, 0.1)),
    "sqrt": lambda y: Level(y.centre**2, y.spread * (2 * np.abs(y.centre) + y.spread)),
    "exp": lambda y: STANDARD,
}


def input_levels(graph: Graph, sizes: Bindings) -> dict[Value, Level]:
    """Return a level for each input that standard normal numbers do not suit."""
    levels: dict[Value, Level] = {}
    with np.errstate(all="ignore"):
        for node, x in reversed(list(_leading_nodes(graph))):
            if level := _operand_level(node, x, levels.get(node.output), sizes):
                levels[x] = _merged(levels.get(x), level)
        found = {x: _nonstandard_level(levels[x], x) for x in graph.inputs if x in levels}
    return {x: level for x, level in found.items() if level}


def _leading_nodes(graph: Graph) -> Iterator[tuple[Node[Any], Value]]:
    """Yield the first layers and the nodes before them, each with its input-derived operand."""
    reached = set(graph.inputs)
    pass_through = ops.Cast | ops.Clip | ops.Quantize | ops.Dequantize | Quantized | ops.Elementwise
    for node in graph.nodes:
        fed = [value for value in node.data_operands if value in reached]
        yield from ((node, value) for value in fed)
        if fed and (node.op.moves_only or isinstance(unwrapped(node.op), pass_through)):
            reached.add(node.output)


def _operand_level(
    node: Node[Any], x: Value, result: Level | None, sizes: Bindings
) -> Level | None:
    op = unwrapped(node.op)
    if isinstance(op, ops.Recurrent) and x is node.input:
        o = ops.operands_of(node)
        return _layer_input_level(present(o.weights), present(o.bias), x)
    if isinstance(op, ops.Weighted) and x is node.input:
        return _layer_input_level(node.operands[1:2], node.operands[2:], x)
    if isinstance(op, ops.Binary):
        first, second = map(ops.real_data, node.operands)
        other, inverses = (second, _LEFT_INVERSES) if x is node.input else (first, _RIGHT_INVERSES)
        if x.shape != node.output.shape:
            return None
        if other is None or op.kind not in inverses:
            return result if op.kind in ("add", "sub", "minimum", "maximum") else None
        return result and inverses[op.kind](result, other.astype(float))
    if op in (ops.tanh, ops.sigmoid):
        return STANDARD
    if isinstance(op, ops.Unary):
        return result and _UNARY_INVERSES.get(op.kind, lambda y: y)(result)
    return _level_before_move(node, x, result, sizes) if result and op.moves_only else result


def _layer_input_level(matrices: list[Value], biases: list[Value], x: Value) -> Level | None:
    """Return the input level at which a layer's sums are near 0, with a spread of about 1."""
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
        centre = _cancelling_input(np.concatenate([each.sum(1) for each in weights]), bias)
    # A weak feature may just be of little use, unless an offset shows that it was normalized.
    spread = np.where(np.abs(centre) > spread, spread, np.fmin(spread, 2 * np.median(spread)))
    if x.shape[-1] != width:  # a convolution in groups
        return Level(*np.median([centre, spread], 1))
    return Level(centre, spread)


def _cancelling_input(matrix: Array, bias: Array) -> Array:
    """Return the input that cancels a bias, if a normalization was folded into the layer."""
    if np.isfinite(matrix).all() and np.isfinite(bias).all():
        centre = np.linalg.lstsq(matrix.astype(float), -bias)[0]
        if np.linalg.norm(matrix @ centre + bias) < np.linalg.norm(bias) / 4:
            return np.asarray(centre)
    return np.zeros(matrix.shape[1])


def _level_before_move(node: Node[Any], x: Value, result: Level, sizes: Bindings) -> Level:
    """Map a level back through a data movement, by running the op on element positions."""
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


def _nonstandard_level(level: Level, x: Value) -> Level | None:
    """Reduce a level to size 1 on dynamic axes. Return None if it is near enough to standard."""
    both = np.stack(np.broadcast_arrays(*level, np.zeros((1,) * x.rank))[:2])
    both = np.where(np.isfinite(both).all(0) & (both[1] > 0), both, np.nan)
    free = tuple(1 + axis for axis, dim in enumerate(x.shape) if dim != both.shape[1 + axis])
    centre, spread = np.fmax.reduce(both, free, keepdims=True)
    is_far = np.abs(centre) > 2 * np.maximum(spread, 1)
    is_unusual = is_far | (np.abs(np.log(spread)) > np.log(_USUAL_SPREAD))
    if not is_unusual.any():
        return None
    return Level(np.where(is_unusual, centre, 0), np.where(is_unusual, spread, 1))
