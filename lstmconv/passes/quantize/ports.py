"""A whole model in integers: its inputs, outputs and state around the quantized graph."""

from dataclasses import replace

from lstmconv import ops
from lstmconv.ir import F32, Graph, Model, Value, rewrite, rule
from lstmconv.ops import dequantize
from lstmconv.ops.quantized import Quantized
from lstmconv.passes.quantize.fusion import fuse_qdq, round_once, stored
from lstmconv.passes.quantize.integer import Quantizer
from lstmconv.passes.quantize.states import readers
from lstmconv.passes.simplify.loops import inline_single_trip


def holds_indices(graph: Graph, value: Value) -> bool:
    """Keras takes the indices of an embedding as floats, and rounding would change them."""
    casts = (user for user in readers(graph, [value]) if isinstance(user.op, ops.Cast))
    return value.type.is_float and any(cast.output.dtype.kind in "iu" for cast in casts)


def quantized(model: Model, quantizer: Quantizer, float_io: bool) -> Model:
    graph = model.graph
    ports_in, ports_out = len(model.inputs), len(model.outputs)
    fed_by = model.state_pairs | {ports_in + k: ports_out + k for k in range(len(model.states))}
    entries = {
        k: quantizer.entry(old, graph.outputs[fed_by[k]] if k in fed_by else old)
        for k, old in enumerate(graph.inputs)
        if old.dtype == F32 and old not in quantizer.unrounded and not holds_indices(graph, old)
    }
    inputs, reals = list(graph.inputs), list(graph.inputs)
    for k, entry in entries.items():
        if float_io and k < ports_in:
            reals[k] = dequantize(entry(inputs[k]))
        else:
            inputs[k] = Value(entry.infer(inputs[k].type))
            reals[k] = dequantize(inputs[k])
    outputs = list(quantizer.outputs(reals))
    exits = {fed_by[k]: entry for k, entry in entries.items() if k in fed_by}
    floats = {fed_by[k] for k in fed_by if k not in entries}
    for k, (old, new) in enumerate(zip(graph.outputs, outputs)):
        if old.dtype == F32 and k not in floats and not (float_io and k < ports_out):
            outputs[k] = (
                exits[k](new) if k in exits else stored(new) or quantizer.quantizer_for(old)(new)
            )
    states = tuple(
        replace(state, initial=entries[k].evaluate(state.initial).astype(entries[k].dtype))
        if k in entries
        else state
        for k, state in enumerate(model.states, ports_in)
    )
    once = rule(Quantized)(lambda node, uses: round_once(node, uses, quantizer.trained))
    graph = rewrite(fuse_qdq(Graph(tuple(inputs), tuple(outputs))), [inline_single_trip, once])
    return replace(model, graph=graph, states=states)
