"""A whole model in integers: its inputs, outputs and state around the quantized graph."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lstmconv.ir import F32, DType, Graph, Model, Node, Value, rewrite, rule
from lstmconv.ops import dequantize
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.naming import INPUTS, OUTPUTS
from lstmconv.passes.plan import INTEGERS, Precisions
from lstmconv.passes.quantize.fusion import fuse_qdq, round_once, stored
from lstmconv.passes.quantize.integer import Quantizer
from lstmconv.passes.quantize.states import readers
from lstmconv.passes.simplify.loops import inline_single_trip


def _fed_by(model: Model) -> dict[int, int]:
    """Map each state among the graph's inputs to the output that feeds it."""
    hidden = {len(model.inputs) + k: len(model.outputs) + k for k in range(len(model.states))}
    return model.state_pairs | hidden


def input_types(
    model: Model, layers: Mapping[Node[Any], str], precisions: Precisions, float_io: bool
) -> dict[Value, DType]:
    """Give the type of each input that is quantized. A state is as wide as its widest reader."""
    graph, state, types = model.graph, _fed_by(model), {}
    for k, value in enumerate(graph.inputs):
        users = readers(graph, [value]) if k in state else ()
        names = {layers[user] for user in users if not user.op.moves_only} or {INPUTS}
        wanted = [INTEGERS.get(precisions[name], F32) for name in names if name in precisions]
        dtype = max(wanted, key=lambda each: each.itemsize, default=F32)
        if value.dtype == F32 != dtype and not (float_io and k < len(model.inputs)):
            types[value] = dtype
    return types


def quantized(model: Model, quantizer: Quantizer, layers: Mapping[Node[Any], str]) -> Model:
    graph, fed_by, context = model.graph, _fed_by(model), quantizer.context
    types, precisions = context.ports, context.plan.precisions
    entries = {
        k: quantizer.entry(old, graph.outputs[fed_by[k]] if k in fed_by else old, types[old])
        for k, old in enumerate(graph.inputs)
        if old in types
    }
    inputs = [
        Value(entries[k].infer(v.type)) if v in types else v for k, v in enumerate(graph.inputs)
    ]
    reals = [dequantize(value) if k in entries else value for k, value in enumerate(inputs)]
    exits, wanted = {o: entries.get(k) for k, o in fed_by.items()}, precisions.get(OUTPUTS, "")

    def output(k: int, old: Value, new: Value) -> Value:
        if k in exits:
            return quantize(new) if (quantize := exits[k]) else new
        if old.dtype != F32 or wanted not in INTEGERS:
            return new
        layer = layers[old.producer] if old.producer else INPUTS
        own = stored(new) if precisions.get(layer) == wanted else None
        return own or quantizer.quantizer_for(old, INTEGERS[wanted])(new)

    outputs = map(output, range(len(graph.outputs)), graph.outputs, quantizer.outputs(reals))
    states = tuple(
        replace(state, initial=entries[k].evaluate(state.initial).astype(entries[k].dtype))
        if k in entries
        else state
        for k, state in enumerate(model.states, len(model.inputs))
    )
    once = rule(Quantized)(lambda node, uses: round_once(node, uses, context.trained))
    graph = rewrite(fuse_qdq(Graph(tuple(inputs), tuple(outputs))), [inline_single_trip, once])
    return replace(model, graph=graph, states=states)
