"""Turn a float LSTM step into one of NNAPI's two integer LSTMs.

Scales follow from bounds, and not from calibration, so a case depends only on its seed.
"""

from dataclasses import replace

import numpy as np

from lstmconv import ops
from lstmconv.ir import Graph, Model, Value, constant
from lstmconv.ir.graph import Origin, stamp
from lstmconv.ir.types import F32, I8, I16, I32, U8, Array, DType, Quantization
from lstmconv.ops import Lstm, Operands, Quantize, operands_of
from lstmconv.ops.quantized import IntegerLstm
from lstmconv.ops.quantized.lstm import NORM_BIAS_SCALE
from lstmconv.ops.recurrent import present

_CELL = Quantize(I16, Quantization.of(2**-11))
_UNIT = {I8: Quantization.of(2**-7), U8: Quantization.of(2**-7, 128)}
"""These quantizations cover -1 to 1."""
# Zero points are nonzero wherever the operation allows it, as a driver may overlook them.
_INT8_INPUT = Quantization.of(1 / 120, 6)
_PROJECTED = Quantization.of(1 / 80, -9)


def in_integers(
    model: Model, feeds: dict[str, Array], dtype: DType
) -> tuple[Model, dict[str, Array]]:
    """Quantize a model and its feeds. Inputs must lie in [-1, 1], and parameters be constant."""
    (node,) = model.graph.find(Lstm)
    o = operands_of(node)
    x = Quantize(dtype, _INT8_INPUT if dtype == I8 else _UNIT[U8])
    h = Quantize(dtype, _PROJECTED if o.projection else _UNIT[dtype])
    quantizers = {"x": x, "h": h, "c": _CELL}
    inputs = {
        port.name: Value(quantizers[port.name].infer(value.type))
        for port, value in zip(model.inputs, model.input_values)
    }
    op = IntegerLstm(
        hidden=h.quantization,
        cell_scale=_CELL.quantization.scale,
        cell_clip=node.op.cell_clip,
        single_step=True,
        product=_UNIT[I8] if o.projection else None,
    )
    stored = (_int8_parameters if dtype == I8 else _uint8_parameters)(o, x.quantization.scale)
    stored = replace(stored, x=ops.unsqueeze(inputs["x"], 0), h=inputs.get("h"), c=inputs.get("c"))
    y, *states = replace(op, gate_scales=_gate_scales(o) or op.gate_scales).on(stored)
    results = dict(zip(model.outputs, (ops.squeeze(y, 0), *states)))
    # The uint8 operation gives h only once, as its output.
    outputs = {port: v for port, v in results.items() if (dtype, port.name) != (U8, "h_out")}
    stamp(outputs.values(), Origin("the LSTM"))
    graph = Graph(tuple(inputs.values()), tuple(outputs.values()))
    rounded = {name: np.asarray(quantizers[name](constant(a)).data) for name, a in feeds.items()}
    return replace(model, graph=graph, outputs=tuple(outputs)), rounded


def _data(value: Value) -> Array:
    return np.asarray(value.data)


def _peak(*values: Value) -> float:
    return max(float(np.abs(_data(each)).max()) for each in values)


def _symmetric(value: Value, dtype: DType) -> Value:
    return Quantize(dtype, Quantization.of(_peak(value) / np.iinfo(dtype).max))(value)


def _scale(value: Value) -> float:
    assert value.type.quantization
    return value.type.quantization.scale


def _bias(bias: Value | None, weights: Value, scale: float) -> Value:
    """Quantize a bias. Both operations require one, so an absent bias becomes zeros."""
    q = Quantization.of(scale)
    reals = _data(bias) if bias else np.zeros(len(_data(weights)))
    return constant(np.round(reals / q.scale), I32, q)


def _int8_parameters(o: Operands[Value], x_scale: float) -> Operands[Value]:
    weights, recurrent, norm = (
        tuple(each and _symmetric(each, dtype) for each in gates)
        for gates, dtype in ((o.weights, I8), (o.recurrent, I8), (o.norm, I16))
    )
    bias = tuple(
        w and _bias(b, w, _scale(n) * NORM_BIAS_SCALE if n else _scale(w) * x_scale)
        for b, w, n in zip(o.bias, weights, norm)
    )
    stored = replace(o, weights=weights, recurrent=recurrent, bias=bias, norm=norm)
    if not o.projection:
        return stored
    projection = _symmetric(o.projection, I8)
    offset = _bias(o.projection_bias, projection, _scale(projection) * _UNIT[I8].scale)
    return replace(stored, projection=projection, projection_bias=offset)


def _uint8_parameters(o: Operands[Value], x_scale: float) -> Operands[Value]:
    """Quantize all eight matrices with one scale, and a zero point that is off centre."""
    scale = _peak(*present(o.weights + o.recurrent)) / 120
    matrix = Quantize(U8, Quantization.of(scale, 123))
    weights, recurrent = (tuple(map(matrix, present(each))) for each in (o.weights, o.recurrent))
    bias = tuple(_bias(b, w, _scale(w) * x_scale) for b, w in zip(o.bias, weights))
    return replace(o, weights=weights, recurrent=recurrent, bias=bias)


def _gate_scales(o: Operands[Value]) -> tuple[float, ...]:
    """With layer norm, return a scale for each gate at which int16 holds it for inputs up to 2."""

    def scale(*matrices: Value | None) -> float:
        row_sums = sum(np.abs(_data(each)).sum(1) for each in present(matrices))
        return float(F32.type((np.max(row_sums) or 1) * 2 / np.iinfo(I16).max))

    return tuple(map(scale, o.weights, o.recurrent)) if o.has("norm") else ()
