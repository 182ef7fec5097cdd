"""Finds what cannot bear rounding, and so stays in floats whatever precision is asked for."""

from collections.abc import Collection, Mapping
from typing import Any

from lstmconv import ops
from lstmconv.ir import F32, DType, Graph, Node, Value
from lstmconv.ir.graph import ancestors
from lstmconv.ops import Binary
from lstmconv.ops.spectral import Dft
from lstmconv.passes.naming import is_layer
from lstmconv.passes.quantize.kernels import awaits_activation, kernel_of
from lstmconv.passes.quantize.states import readers

_COMPRESSING = (ops.log, ops.sqrt, ops.rsqrt)
_POW = Binary("pow")
_SPECTRAL = (ops.add, ops.sub, ops.mul, ops.div, ops.sqrt, ops.Unary("abs"), ops.Unary("neg"), _POW)
"""A spectrogram applies only these between its linear layers."""
_EQUALITIES = (Binary("equal"), Binary("not_equal"))
_PASSIVE = (ops.ArgReduce, ops.Quantize, ops.Dequantize)
"""These have no integer kernel of their own, and need no floats either."""


def why_float_input(graph: Graph, value: Value) -> str:
    """Say what the model does with an input that no scale would keep exact, if anything."""
    for user in readers(graph, [value]) if value.type.is_float else ():
        if isinstance(user.op, ops.Cast) and user.output.dtype.kind in "iu":
            return "casts it to integers"
        numbers = (each.data for each in user.operands if each.data is not None)
        if user.op in _EQUALITIES and (data := next(numbers, None)) is not None and data.any():
            return f"compares it with {data.flat[data.astype(bool).argmax()]:g}"
    return ""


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
        """Behind a sum of many numbers, as in a layer norm, their rounding errors cancel."""
        made = value.producer
        if made and isinstance(made.op, ops.Reduce):
            return made.input.type.size != 2 * value.type.size
        return bool(made and is_layer(made) and value not in unbent)

    compressed = (node.input for node in graph.nodes if _compresses(node))
    return [*filter(is_layer, ancestors(compressed, ends_search))]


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
    return any(v.dtype == F32 for v in (*node.operands, *node.outputs)) and not kernel_of(
        node.op, dtype
    )
