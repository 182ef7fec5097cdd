"""Give a model the types of ports that its runtime's interface can pass."""

from dataclasses import replace

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.hints import Option
from lstmconv.ir import I32, DType, Graph, Model, Value, replay


def with_ports_in(types: tuple[DType, ...], model: Model, diagnostics: Diagnostics) -> Model:
    """Bools and narrow integers become int32."""
    why = f"LiteRT.js passes only {', '.join(map(str, types))}"
    ports = zip(model.inputs + model.outputs, model.input_values + model.output_values)
    changed = [(port.name, value) for port, value in ports if value.dtype not in types]
    for name, value in changed:
        if value.type.quantization:
            hint = Option("float_io", True), Option("quantize", "float32")
            text = f"{hint[0]} where you quantize, or else {hint[1]}"
            raise UnsupportedError(f"{why}, and {name!r} is {value.dtype}", hint=text)
        text = f"{name!r}: {I32} in place of {value.dtype}, as {why}"
        diagnostics.note("type-changed", text, repr(name))
    if not changed:
        return model
    graph, count = model.graph, len(model.outputs)
    inputs = tuple(
        Value(replace(x.type, dtype=I32)) if x.dtype not in types and x in model.input_values else x
        for x in graph.inputs
    )
    results = replay(graph, [ops.cast(new, old.dtype) for new, old in zip(inputs, graph.inputs)])
    outputs = (y if y.dtype in types else ops.cast(y, I32) for y in results[:count])
    return model.with_graph(Graph(inputs, (*outputs, *results[count:])))
