"""Write hybrid layers: in onnxruntime's integer products where those are faster, else in floats.

Those products fit one scale to their whole input, and are fastest with int8 weights. On x86 without
VNNI they add each two neighbouring terms in 16 bits, so weights that could saturate become uint8.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.formats.onnx.tensors import CODES
from lstmconv.formats.onnx.writer import Writer, writes
from lstmconv.ir import (
    F32,
    I8,
    U8,
    Array,
    Model,
    Node,
    Op,
    Replacement,
    TensorType,
    Uses,
    Value,
    constant,
    dims,
    rewrite,
    rule,
)
from lstmconv.ops import Dense, Lstm, operands_of
from lstmconv.ops.quantized import Rounded
from lstmconv.ops.recurrent import present
from lstmconv.passes.legalize.decompositions.quantization import skip_rounding
from lstmconv.passes.quantize.fusion import quantizer_of, stored
from lstmconv.passes.quantize.scales import pair_peaks

DOMAIN, LSTM = "com.microsoft", "DynamicQuantizeLSTM"
OPERATORS = {Dense: ("DynamicQuantizeLinear", "MatMulInteger", "Cast", "Mul"), Lstm: (LSTM,)}
OPSET = 11
# Below these sizes, rounding the input takes more time than the integer product saves.
_LEAST_WIDTH = 48
_MANY_ROWS = 8
_LEAST_WEIGHTS = {"many rows": 1 << 14, "unknown": 1 << 15, "few rows": 40_000}


def objection(node: Node[Any], lacking: Collection[str] = ()) -> str:
    """Say why a layer does not become an integer product, or nothing if it does."""
    kind = next((each for each in OPERATORS if isinstance(node.op, each)), None)
    if kind is None or not set(OPERATORS[kind]).isdisjoint(lacking):
        return f"ONNX has no hybrid operator for this {node.op.label}"
    matrices = node.operands[1:2]
    if kind is Lstm:
        o = operands_of(node)
        matrices = present((*o.weights, *o.recurrent))
        if len(matrices) < 8 or matrices[-1].rank < 2 or o.aux or o.projection or o.has("norm"):
            return f"{LSTM} takes only four gates with plain matrices"
    if not all(each.data is not None or _symmetric(each) for each in matrices):
        return "onnxruntime's hybrid operators take only stored weights with no zero point"
    rows, weights = dims.product(node.input.shape[:-1]), sum(each.type.size for each in matrices)
    key = "many rows" if dims.at_least(rows, _MANY_ROWS) else "few rows"
    least = _LEAST_WEIGHTS[key if key == "many rows" or isinstance(rows, int) else "unknown"]
    is_large = min(matrices[-1].type.static_shape) >= _LEAST_WIDTH and dims.at_least(weights, least)
    return "" if is_large else "that is faster on onnxruntime for so small a layer"


def _symmetric(real: Value) -> tuple[Array, Array] | None:
    """Return a stored matrix as int8, with the scale of each row."""
    weights = stored(real)
    if not weights or weights.data is None or weights.dtype not in (I8, U8):
        return None
    q, middle = quantizer_of(weights).quantization, 128 * (weights.dtype == U8)
    if set(q.zero_points) != {middle} or q.axis not in (None, 0):
        return None
    steps = (weights.data.view(U8) ^ middle).view(I8)
    return steps, np.resize(np.array(q.scales, F32), len(steps))


def packed(*operands: Sequence[Value], count: int = 1) -> list[tuple[Array, Array, Array]]:
    """Give each operand's weights as [count, inputs, outputs], with scales and zero points.

    An operand is a list of matrices, whose rows are joined.
    """
    parts = [zip(*filter(None, map(_symmetric, matrices))) for matrices in operands]
    joined = [(np.concatenate(steps), np.concatenate(scales)) for steps, scales in parts]
    middle = 128 * any(pair_peaks(steps).max() > 128 for steps, _ in joined)
    found = []
    for steps, scales in joined:
        weights = (steps.view(U8) ^ middle) if middle else steps
        scales = scales.reshape(count, -1)
        scales = scales[:, 0] if np.all(scales == scales[:, :1]) else scales
        by_input = weights.reshape(count, -1, steps.shape[1]).swapaxes(1, 2)
        found.append((by_input, scales, np.full(scales.shape, middle, weights.dtype)))
    return found


@dataclass(frozen=True)
class IntegerProduct(Op):
    """Rounds x to uint8, and multiplies it by weights with these scales and this zero point."""

    folds = False

    def infer(self, x: TensorType, weights: TensorType, *_: TensorType) -> TensorType:
        return x.with_shape((*x.shape[:-1], weights.shape[1]))


def with_integer_products(
    model: Model, diagnostics: Diagnostics, lacking: Collection[str] = ()
) -> Model:
    """Give each dense layer the `Rounded` before it, and drop those that none takes."""

    @rule(Dense)
    def absorb(node: Node[Dense], uses: Uses) -> Replacement:
        source, (_, real, bias) = node.input, node.inputs
        while source.producer and source.producer.op.moves_only:
            source = source.producer.input
        if not source.made_by(Rounded) or not real or not _symmetric(real):
            return None
        if objection(node, lacking):
            return None
        ((weights, scales, zero_points),) = packed([real])
        given = map(constant, (weights[0], scales[0], zero_points.flat[0]))
        product = IntegerProduct()(node.input, *given)
        return ops.add(product, bias) if bias else product

    if not model.graph.find(Rounded):
        return model
    drop = rule(Rounded)(lambda node, uses: skip_rounding(node))
    return model.with_graph(rewrite(rewrite(model.graph, [absorb]), [drop]))


def unshared(constants: Iterable[Value], w: Writer) -> list[str]:
    """Store constants anew. With `x64quantprecision`, onnxruntime fails on a shared zero point."""
    return [w.write_constant(each) for each in constants]


@writes(IntegerProduct)
def write_product(node: Node[IntegerProduct], w: Writer) -> None:
    """These are the standard's operators, which onnxruntime fuses when it loads them."""
    x, weights, scales, zero_point = node.operands
    steps, scale, own_zero_point = (Value(TensorType(each, ())) for each in (U8, F32, U8))
    w.emit("DynamicQuantizeLinear", [x], [steps, scale, own_zero_point])
    sums = w.emit("MatMulInteger", [steps, weights, own_zero_point, *unshared([zero_point], w)])
    factors = [w.emit("Cast", [sums], to=CODES[F32]), w.emit("Mul", [scale, scales])]
    w.emit("Mul", factors, node.outputs)
