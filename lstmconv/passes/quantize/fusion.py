"""Fuse Dequantize, a float op and Quantize into one integer op."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from lstmconv import ops
from lstmconv.ir import Graph, Node, Op, Replacement, Uses, Value, constant, rewrite, rule
from lstmconv.ir.graph import stamp
from lstmconv.ir.types import F32, F64, I8, I16, I32, I64, U8, DType, Quantization
from lstmconv.ops import Quantize
from lstmconv.ops.quantization import real_values
from lstmconv.ops.quantized import Quantized
from lstmconv.ops.quantized.ordinary import UNBOUNDED
from lstmconv.passes.quantize.kernels import ACTIVATIONS, kernel_of
from lstmconv.passes.quantize.scales import Range

Supports = Callable[[Node[Quantized]], bool]
"""Returns whether the target has this integer operator."""


def fuse_qdq(graph: Graph, takes: Supports = lambda node: True) -> Graph:
    """Fuse each op that has an integer kernel. The rest stays between Dequantize and Quantize."""
    if not graph.find(ops.Dequantize) and not graph.find(Quantize):
        return graph

    @rule(Quantize)
    def fuse(node: Node[Quantize], uses: Uses) -> Replacement:
        result = _quantized(node.op, node.input, uses)
        made = result and result.made_by(Quantized)
        while made and made.op.inner is None and made.input.made_by(Quantized) and takes(made):
            made = made.input.made_by(Quantized)
        return result if not made or takes(made) else None

    return rewrite(graph, [fuse, _arg_reduce_on_integers, _fold_zero_operand])


@rule(ops.ArgReduce)
def _arg_reduce_on_integers(node: Node[ops.ArgReduce], uses: Uses) -> Replacement:
    x = stored(node.input)
    return node.op(x) if x and x.dtype.itemsize == 1 and is_uniform(x) else None


@rule(Quantized)
def _fold_zero_operand(node: Node[Quantized], uses: Uses) -> Replacement:
    """Fold x + 0 * y, which TFLite graphs use to make x wait for y."""
    op, result = node.op, node.output.type
    if op.inner not in (ops.add, ops.mul) or op.activation != UNBOUNDED:
        return None
    x, other = node.operands
    if not ops.is_zero(other):
        return None
    if op.inner == ops.mul:
        return ops.zeros(result.shape, result.dtype, result.quantization)
    return x if x.type == result else None


def round_once(node: Node[Quantized], uses: Uses, trained: Collection[Quantize]) -> Replacement:
    """Compute a requantized value directly in its final scale, if that needs no further op.

    A trained scale stays, as the model may rely on its limits.
    """
    chain, result = [node.input], node.op.result
    while (made := chain[-1].producer) and isinstance(made.op, ops.Reshape | ops.Transpose):
        chain.append(made.input)
    if not made or not _only_rescales(node.op) or quantizer_of(node.input) in trained:
        return None
    has_one_use, own = max(uses[each] for each in chain) <= 1, chain[-1].dtype
    can_bypass = has_one_use or own.itemsize < result.dtype.itemsize
    if isinstance(made.op, Quantize) and can_bypass:
        x = result(made.input)
    elif _only_rescales(made.op) and can_bypass:
        x = requantized(made.input, result)
    elif has_one_use and own == result.dtype and _takes_any_scale(made.op, own):
        x = replace(made.op, result=result)(*made.inputs)
    else:
        return None
    moves = [each.producer.op for each in chain[:-1] if each.producer]
    return reduce(lambda value, move: move(value), reversed(moves), x)


def _only_rescales(op: Op) -> bool:
    return isinstance(op, Quantized) and not op.inner and op.activation == UNBOUNDED


def _takes_any_scale(op: Op, dtype: DType) -> bool:
    kernel = isinstance(op, Quantized) and op.inner and kernel_of(op.inner, dtype)
    return bool(kernel and kernel.rescales and not kernel.outputs)


def stored(x: Value) -> Value | None:
    """Return the quantized tensor behind `x`, if only Dequantize and data movement lie between."""
    node = x.producer
    if node and isinstance(node.op, ops.Dequantize):
        return node.input if node.input.type.quantization else None
    if not node or not node.op.moves_only or not x.type.is_float:
        return None
    parts = {v: stored(v) for v in node.operands if v.type.is_float}
    zeros = [v for v, part in parts.items() if not part and v.data is not None and ops.is_zero(v)]
    types = {part and part.type.with_shape(()) for v, part in parts.items() if v not in zeros}
    type_ = types.pop() if types else None
    if types or not type_ or not type_.quantization or type_.quantization.axis is not None:
        return None
    if isinstance(node.op, ops.Pad) and node.op.value:
        return None
    quantize = Quantize(type_.dtype, type_.quantization)
    parts |= {zero: quantize(zero) for zero in zeros}  # which every quantization holds exactly
    return _on_integers(node.op, quantize)(*(parts.get(value, value) for value in node.operands))


def quantizer_of(x: Value) -> Quantize:
    assert x.type.quantization
    return Quantize(x.dtype, x.type.quantization)


def with_sign_flipped(x: Value) -> Value:
    """Convert a uint8 constant to int8, or the reverse, keeping its real values."""
    q, dtype = quantizer_of(x).quantization, I8 if x.dtype == U8 else U8
    zero_points = np.add(q.zero_points, 128 if dtype == U8 else -128)
    data = (np.asarray(x.data).view(U8) ^ 128).view(dtype)
    return constant(data, q=Quantization.of(q.scales, zero_points, q.axis))


def requantized(x: Value, result: Quantize) -> Value:
    return x if quantizer_of(x) == result else Quantized(None, result)(x)


def is_uniform(x: Value) -> bool:
    return bool(x.type.quantization and x.type.quantization.axis is None)


def _on_integers(op: Op, quantize: Quantize) -> Op:
    if isinstance(op, ops.Pad):
        with np.errstate(over="ignore"):
            return replace(op, value=int(quantize.evaluate(np.array(op.value, F32))))
    return op


def _quantized(result: Quantize, x: Value, uses: Uses) -> Value | None:
    """Return `result(x)` with part of its computation moved into integers, or None."""
    node = x.producer
    if not node or result.quantization.axis is not None or result.dtype not in (I8, U8, I16):
        return None
    if source := stored(x):
        return requantized(source, result) if is_uniform(source) else None
    if node.op.moves_only:
        parts = [v for v in node.operands if v.type.is_float]
        shared = (part for part in parts if uses[part] > 1 and not stored(part))
        if any(part.producer or isinstance(node.op, ops.Slice) for part in shared):
            return None
        operands = (result(v) if v in parts else v for v in node.operands)
        return _on_integers(node.op, result)(*operands)
    if isinstance(node.op, ops.Clip) and (clipped := _fused_clip(result, node, uses)):
        return clipped
    return _fused_op(result, node)


def _fused_clip(result: Quantize, clip: Node[ops.Clip], uses: Uses) -> Value | None:
    before = clip.input.producer
    if not before or stored(clip.input):
        return None
    if isinstance(before.op, ops.Reshape | ops.Transpose) and uses[clip.input] <= 1:
        return before.op(result(clip.op(before.input)))
    kernel = kernel_of(before.op, result.dtype)
    if kernel and kernel.activates and clip.op in ACTIVATIONS:
        return _fused_op(result, before, clip.op)
    ends = result.evaluate(np.array([clip.op.low, clip.op.high], F32))
    saturates = list(ends) == [np.iinfo(result.dtype).min, np.iinfo(result.dtype).max]
    return result(clip.input) if saturates else None


def _fused_op(result: Quantize, node: Node[Any], activation: ops.Clip = UNBOUNDED) -> Value | None:
    weighted = isinstance(node.op, ops.Weighted)
    found = [stored(value) for value in node.operands[:2]]
    is_max_pool = isinstance(node.op, ops.Pool) and node.op.kind == "max"
    if is_max_pool and (pad := node.input.made_by(ops.Pad)) and not found[0]:
        x = stored(pad.input)  # saturating the padding changes no maximum that is in range
        found = [x and _on_integers(pad.op, quantizer_of(x))(x) if pad.op.value < 0 else None]
    if found[:1] and found[0] and not weighted:
        found = [kept or _exact_scalar(v, found[0].dtype) for kept, v in zip(found, node.operands)]
    inputs = [value for value in found if value]
    if not inputs or len(inputs) < len(found):
        return None
    dtype = inputs[0].dtype
    if weighted and dtype != U8 == inputs[1].dtype and inputs[1].data is not None:
        inputs[1] = with_sign_flipped(inputs[1])
    kernel = kernel_of(node.op, dtype)
    if not kernel or not _kernel_accepts(inputs, weighted):
        return None
    own = result if result.dtype == dtype else None
    if kernel.outputs:
        own = Quantize(dtype, kernel.outputs[dtype])
    elif not kernel.rescales and len(inputs) == 1:
        own = quantizer_of(inputs[0])
    if own is None or (node.op == ops.mul and _overflows(inputs, own)):
        return None
    if not kernel.rescales:
        inputs = [requantized(value, own) for value in inputs]
    arguments: list[Value | None] = [*inputs]
    if weighted:
        bias = node.inputs[2]
        arguments.append(bias and integer_bias(bias, product_scales(*inputs), dtype))
        if bias and arguments[2] is None:
            return None
    fused = Quantized(node.op, own, activation)(*arguments)
    if weighted:  # the layer keeps its name, although an activation may follow it
        stamp([fused], node.origin)
    return requantized(fused, result)


def _overflows(factors: Sequence[Value], result: Quantize) -> bool:
    """The kernel scales a product up within 32 bits, which a mask's huge factor would exceed."""
    gain = math.prod(quantizer_of(x).quantization.scale for x in factors)
    room = 2 if factors[0].dtype == I16 else 2**15
    return bool(gain >= room * result.quantization.scale > 0)


def _exact_scalar(x: Value, dtype: DType) -> Value | None:
    """Quantize a single constant number without loss, by giving it a scale of its own."""
    if x.data is None or x.data.size != 1 or x.dtype != F32 or dtype not in (I8, I16):
        return None
    return Range.of(x.data).quantizer(dtype)(x) if np.isfinite(x.data).all() else None


def _kernel_accepts(inputs: Sequence[Value], weighted: bool) -> bool:
    x, last = inputs[0], inputs[-1]
    q = last.type.quantization
    assert q
    if not is_uniform(x) or (x.dtype == I16 and any(quantizer_of(x).quantization.zero_points)):
        return False
    if not weighted:
        return last.dtype == x.dtype and q.axis is None and (x.dtype != I16 or not q.zero_point)
    if x.dtype == U8:
        return last.dtype == U8 and q.axis is None
    return last.dtype == I8 and q.axis in (None, 0) and not any(q.zero_points)


def product_scales(x: Value, weights: Value) -> Quantization:
    """Return the quantization of the accumulators that sum `x` times `weights`."""
    of_x, of_weights = quantizer_of(x).quantization, quantizer_of(weights).quantization
    return Quantization.of(np.multiply(of_x.scale, of_weights.scales), 0, 0)


def integer_bias(bias: Value, q: Quantization, activations: DType) -> Value | None:
    """Return a bias in the accumulators' scale. One that is already stored so is kept."""
    if (kept := stored(bias)) and kept.dtype in (I32, I64 if activations == I16 else I32):
        own = quantizer_of(kept).quantization
        if len(own.scales) == len(q.scales) and np.allclose(own.scales, q.scales, 1e-3, 0):
            return kept
    data = bias.data
    if kept and kept.data is not None:
        data = real_values(kept.data, kept.type.quantization)
    if data is None:
        return None
    dtype, largest = (I64, 2**39 - 1) if activations == I16 else (I32, 2**31 - 1)
    scales = np.array(q.scales, F64)
    steps = np.divide(data, scales, np.zeros(data.shape), where=scales > 0)
    return constant(np.clip(np.round(steps), -largest, largest), dtype, q)
