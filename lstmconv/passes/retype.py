"""Changing an element type throughout a model, for targets that lack it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.ir import F16, F32, F64, DType, Graph, Inputs, Model, Node, Value, constant, replay
from lstmconv.ops import Dequantize
from lstmconv.ops.elementwise import COMPARISONS

_F16_OVERFLOW = 65520


def retype(model: Model, old: DType, new: DType, diagnostics: Diagnostics, why: str) -> Model:
    """Inputs and outputs that change are noted, with `why`. float16 weights stay stored so."""
    if not uses_dtype(model, old):
        return model

    def convert(value: Value) -> Value:
        if value.dtype != old or value.data is None or value.type.quantization:
            return value
        if (old, new) == (F16, F32) and value.data.size > 1:
            return ops.dequantize(value)
        with np.errstate(all="ignore"):
            return constant(value.data.astype(new))

    def visit(node: Node[Any], inputs: Inputs) -> Sequence[Value] | None:
        if isinstance(node.op, Dequantize) and node.input.dtype == old == F16:
            return [value for value in inputs if value]
        if old == F16 and _tests_infinity(node):
            return [node.op(*(value and _overflowed(value) for value in inputs))]
        if getattr(node.op, "dtype", None) is not None and node.op.dtype == old:
            return replace(node.op, dtype=new).apply(*inputs)  # type: ignore[no-any-return]
        return None

    inputs = tuple(
        Value(replace(value.type, dtype=new)) if value.dtype == old else value
        for value in model.graph.inputs
    )
    ports = zip(model.inputs + model.outputs, model.input_values + model.output_values)
    if changed := [repr(port.name) for port, value in ports if value.dtype == old]:
        diagnostics.note("type-changed", f"{', '.join(changed)}: {new} in place of {old}, as {why}")
    elif old == F64 and _computes_in(model.graph, old):
        diagnostics.note("type-changed", f"the model computes in {new} in place of {old}, as {why}")
    states = tuple(
        replace(state, initial=state.initial.astype(new)) if state.initial.dtype == old else state
        for state in model.states
    )
    outputs = replay(model.graph, inputs, visit=visit, constants=convert)
    return replace(model, graph=Graph(inputs, outputs), states=states)


def _tests_infinity(node: Node[Any]) -> bool:
    compares = isinstance(node.op, ops.Binary) and node.op.kind in COMPARISONS
    known = (value.data for value in node.operands if value.data is not None)
    return compares and node.input.dtype == F16 and any(np.isinf(data).any() for data in known)


def _overflowed(x: Value) -> Value:
    """Give an infinity for each number that float16 rounds to one."""
    x = ops.where(ops.less_equal(_F16_OVERFLOW, x), np.inf, x)
    return ops.where(ops.less_equal(x, -_F16_OVERFLOW), -np.inf, x)


def uses_dtype(model: Model, dtype: DType) -> bool:
    return any(value.dtype == dtype for value in _values(model.graph))


def _computes_in(graph: Graph, dtype: DType) -> bool:
    kinds = ops.Binary | ops.Reduce | ops.CumSum | ops.MatMul | ops.Weighted | ops.Recurrent
    return any(isinstance(n.op, kinds) and n.output.dtype == dtype for n in graph.walk())


def _values(graph: Graph) -> list[Value]:
    """All but the compact weights, which need no change."""
    read = (
        v for node in graph.walk() if not isinstance(node.op, Dequantize) for v in node.operands
    )
    made = (value for node in graph.walk() for value in node.outputs)
    return [*graph.inputs, *graph.outputs, *read, *made]
