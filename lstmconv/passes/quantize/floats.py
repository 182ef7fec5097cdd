"""Finds what cannot bear rounding, and so stays in floats whatever precision is asked for."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import F32, Array, DType, Graph, Node, Value
from lstmconv.ir.graph import ancestors
from lstmconv.ops import Binary
from lstmconv.ops.recurrent import present
from lstmconv.ops.spectral import Dft
from lstmconv.passes.float_flow import FloatFlow
from lstmconv.passes.naming import INPUTS, assign_layers, is_layer
from lstmconv.passes.quantize.calibration import MASKED
from lstmconv.passes.quantize.kernels import awaits_activation, kernel_of
from lstmconv.passes.quantize.scales import Range
from lstmconv.passes.quantize.states import readers

_COMPRESSING = (ops.log, ops.sqrt, ops.rsqrt)
_POW = Binary("pow")
_SPECTRAL = (ops.add, ops.sub, ops.mul, ops.div, ops.sqrt, ops.Unary("abs"), ops.Unary("neg"), _POW)
"""A spectrogram applies only these between its linear layers."""
_POSITIVE = (ops.sigmoid, ops.Unary("exp"), ops.Unary("softplus"))
_EQUALITIES = (Binary("equal"), Binary("not_equal"))
_FEW_FEATURES, _UNLIKE = 64, 32
_PASSIVE = (ops.ArgReduce, ops.Quantize, ops.Dequantize)
"""These have no integer kernel of their own, and need no floats either."""


def why_float_input(graph: Graph, value: Value, samples: Sequence[Array], dtype: DType) -> str:
    """Say what the model does with an input that no scale would keep exact, if anything."""
    for user in readers(graph, [value]) if value.type.is_float else ():
        if isinstance(user.op, ops.Cast) and user.output.dtype.kind in "iu":
            return "casts it to integers"
        numbers = (each.data for each in user.operands if each.data is not None)
        if user.op in _EQUALITIES and (data := next(numbers, None)) is not None:
            if data.any():
                return f"compares it with {data.flat[data.astype(bool).argmax()]:g}"
            if _rounds_to_padding(samples, dtype):
                return "compares it with 0, which some steps of the samples would round to"
    return ""


def _rounds_to_padding(samples: Sequence[Array], dtype: DType) -> bool:
    quantize = reduce(or_, map(Range.of, samples), Range()).with_headroom(dtype)
    peaks = (np.abs(np.atleast_1d(x)).max(-1, initial=0) for x in samples)
    return any(((each > 0) & (each < quantize.quantization.scale / 2)).any() for each in peaks)


def on_raw_units(graph: Graph) -> list[Node[Any]]:
    """List the first layers whose few features differ so much in size that no scale suits all."""
    layers, found = assign_layers(graph), []
    for node in filter(is_layer, graph.nodes):
        is_first = not node.input.producer or layers[node.input.producer] == INPUTS
        if isinstance(node.op, ops.Recurrent):
            matrices = present(ops.operands_of(node).weights)
        else:
            matrices = node.operands[1:2] * isinstance(node.op, ops.Weighted)
        arrays = [each.data for each in matrices if each.data is not None]
        if is_first and arrays and arrays[0].shape[-1] <= _FEW_FEATURES:
            peaks = np.abs(np.concatenate(arrays)).reshape(-1, arrays[0].shape[-1]).max(0)
            found += [node] * bool(
                peaks.max() > _UNLIKE * peaks.min(initial=np.inf, where=peaks > 0)
            )
    return found


def front_end(graph: Graph) -> list[Node[Any]]:
    """List the linear layers between the inputs and a logarithm or a root, as in a spectrogram.

    Such a function makes small numbers count as much as large ones, which rounding does not.
    """
    unbent = set(graph.inputs)
    for node in graph.nodes:
        is_linear = isinstance(node.op, ops.Weighted | ops.MatMul | ops.Reduce | Dft | ops.Pool)
        keeps = is_linear or node.op.moves_only or node.op in _SPECTRAL
        sources = [v for v in node.data_operands if not ops.is_constant(v)]
        if keeps and sources and unbent.issuperset(sources):
            unbent.update(node.outputs)

    def ends_search(value: Value) -> bool:
        made = value.producer
        return _is_long_sum(value) or bool(made and is_layer(made) and value not in unbent)

    compressed = (node.input for node in graph.nodes if _compresses(node))
    return [*filter(is_layer, ancestors(compressed, ends_search))]


def before_poles(graph: Graph) -> list[Node[Any]]:
    """List the layers whose result, if rounded to 0, would give a NaN or an infinity."""
    divisors = [value for value in FloatFlow(graph).divisors if not _is_positive(value)]

    def ends_search(value: Value) -> bool:
        return not value.producer or _is_long_sum(value) or _is_boundary(value.producer)

    read = (value for node in ancestors(divisors, ends_search) for value in node.operands)
    makers = dict.fromkeys(value.producer for value in (*divisors, *read))
    return [n for n in makers if n and isinstance(n.op, ops.Weighted) and is_layer(n)]


def _is_positive(value: Value) -> bool:
    op = value.producer and value.producer.op
    return isinstance(op, ops.Softmax) or op in _POSITIVE


def _is_long_sum(value: Value) -> bool:
    """In a sum of many numbers, as in a layer norm, their rounding errors cancel."""
    made = value.made_by(ops.Reduce)
    return bool(made and made.input.type.size != 2 * value.type.size)


def _compresses(node: Node[Any]) -> bool:
    if node.op == _POW and (exponent := node.operands[1].data) is not None:
        return bool((exponent < 1).all())
    return node.op in _COMPRESSING


def float_nodes(
    graph: Graph, dtypes: Mapping[Node[Any], DType], float_inputs: Collection[Value]
) -> set[Node[Any]]:
    """Find the ops between layers that stay in floats, although their layer has a type in `dtypes`.

    Nothing is rounded on its way to a float operator, nor behind one until a layer needs it.
    """
    lacking = [n for n in graph.nodes if n in dtypes and _lacks_kernel(n, dtypes[n])]

    def is_computed_anyway(value: Value) -> bool:
        node = value.producer
        before = node and node.operands and node.input.producer
        is_fused = before and _multiplies(before) and awaits_activation(graph, before)
        return not node or not value.type.is_float or _is_boundary(node) or bool(is_fused)

    read = (value for node in lacking for value in node.operands)
    found = {*lacking, *ancestors(read, is_computed_anyway)}
    floats = set(float_inputs)
    for node in graph.nodes:
        sources = [v for v in node.operands if v.type.is_float and not ops.is_constant(v)]
        is_behind = floats.issuperset(sources) and not _is_boundary(node)
        if is_behind or (node in found and not node.op.moves_only):
            found.add(node)
            floats.update(node.outputs)
    return found


def _multiplies(node: Node[Any]) -> bool:
    return isinstance(node.op, ops.Weighted | ops.MatMul | ops.Recurrent)


def _is_boundary(node: Node[Any]) -> bool:
    """Say whether a node keeps its own precision, whatever its neighbours have."""
    is_table = isinstance(node.op, ops.Gather) and ops.is_constant(node.input)
    return _multiplies(node) or is_table or bool(node.op.graphs) or isinstance(node.op, _PASSIVE)


def _lacks_kernel(node: Node[Any], dtype: DType) -> bool:
    if node.op.moves_only or _is_boundary(node) or isinstance(node.op, ops.Clip):
        return False
    numbers = (value.data for value in node.operands if value.data is not None)
    if node.op == ops.mul and any(each.size == 1 and each <= MASKED for each in numbers):
        return True  # it makes a mask, and would magnify the least error
    return any(v.dtype == F32 for v in (*node.operands, *node.outputs)) and not kernel_of(
        node.op, dtype
    )
