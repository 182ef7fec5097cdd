"""The rules that compute, one chunk at a time, each op that works along time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from lstmconv import ops
from lstmconv.errors import UnsupportedError
from lstmconv.ir import F32, Op, OpTable, Value, constant, dims
from lstmconv.ir.dims import replace_at
from lstmconv.passes.stream.buffers import Chunk, farthest_mirrored
from lstmconv.passes.stream.context import StreamContext, UnevenStrideError, needs_whole_sequence

Results: TypeAlias = Sequence[Chunk | Value]
"""A result that is a plain value is not a sequence. It holds the result for the steps so far."""

RULES: OpTable[Callable[[Any, StreamContext], Results]] = OpTable()


def sliding(chunk: Chunk, span: int, step: int, before: int = 0) -> tuple[Chunk, int, int]:
    """Plan an op whose step k reads `span` steps, starting at `k * step - before`.

    Return the chunk of results, still without its value, and the first step and the width of the
    input window that they read.
    """
    stride, rest = divmod(chunk.stride, step)
    if rest:
        raise UnevenStrideError.by(step // math.gcd(step, chunk.stride))
    end = (chunk.end - span + before) // step + 1
    first = min(end - stride, 0)
    result = replace(chunk, stride=stride, first=first, width=end - first)
    return result, first * step - before, (result.width - 1) * step + span


def _overlapping(
    context: StreamContext, span: int, step: int, before: int
) -> tuple[Chunk, Chunk, int]:
    """Plan an op whose input k adds to `span` steps, starting at `k * step - before`.

    Return the chunk of finished results, the inputs that they need, and how many results to crop.
    """
    chunk = context.chunk
    stride, end = chunk.stride * step, chunk.end * step - before
    first = min(end - stride, 0)
    earliest = min((first + before - span) // step + 1, (first + before) // step)
    inputs = context.buffers.window(chunk, earliest, chunk.end - earliest, ops.zero_of(chunk.value))
    result = replace(chunk, stride=stride, first=first, width=end - first)
    return result, inputs, first + before - earliest * step


@RULES.register(ops.Conv, ops.Pool)
def _window(op: ops.Conv | ops.Pool, context: StreamContext) -> Results:
    chunk, buffers, k = context.chunk, context.buffers, context.chunk.axis - 1
    if k == len(op.kernel) or len(context.chunks) > 1 or 0 not in context.chunks:
        raise needs_whole_sequence("a convolution with time as its channels or weights")
    before = context.rate.at_first_call(op.before[k])
    result, first, width = sliding(chunk, op.spans[k], op.strides[k], before)
    valid = op.with_padding(k, 0, 0)
    if before and op.variant == "max" and op.dilations[k] == 1:
        # Repeating step 0 changes no maximum, and keeps the tensor's range fit for quantizing.
        window = buffers.mirrored(chunk, first, width, "edge")
    elif before and op.variant == "max":
        window = buffers.window(chunk, first, width, -np.inf)
    else:
        window = buffers.window(chunk, first, width, ops.zero_of(chunk.value) if before else None)
    y = context.apply(valid, window.value)
    if before and op.variant == "average":
        y = ops.mul(y, _padding_correction(context, op, result, before))
    return [result.with_value(y)]


def _padding_correction(
    context: StreamContext, op: ops.Window, result: Chunk, before: int
) -> Value:
    """Return the factors that take the padding's zeros out of each window's average."""
    k, x = result.axis - 1, context.chunk.value
    calls = -((result.first * op.strides[k] - before) // context.chunk.stride)
    steps = np.arange(calls + 1)[:, None] * result.stride + np.arange(result.first, result.end)
    taps = steps[..., None] * op.strides[k] - before + np.arange(op.kernel[k]) * op.dilations[k]
    factors = constant(op.kernel[k] / np.maximum((taps >= 0).sum(-1), 1), x.dtype)
    row = ops.Gather(0)(factors, ops.minimum(context.buffers.calls(calls), calls))
    return ops.reshape(row, [result.width if a == result.axis else 1 for a in range(x.rank)])


@RULES.register(ops.Frames)
def _frames(op: ops.Frames, context: StreamContext) -> Results:
    result, first, width = sliding(context.chunk, op.length, op.step)
    return [result.with_value(op(context.buffers.window(context.chunk, first, width).value))]


@RULES.register(ops.ConvTranspose)
def _transposed(op: ops.ConvTranspose, context: StreamContext) -> Results:
    k = context.chunk.axis - 1
    span, step = op.spans[k], op.strides[k]
    cropped = context.rate.at_first_call(op.before[k])
    result, inputs, before = _overlapping(context, span, step, cropped)
    after = (inputs.width - 1) * step + span - before - result.width
    return [result.with_value(context.apply(op.with_padding(k, before, after), inputs.value))]


@RULES.register(ops.OverlapAdd)
def _overlap_add(op: ops.OverlapAdd, context: StreamContext) -> Results:
    length = context.chunk.value.shape[-1]
    if context.chunk.axis != context.chunk.value.rank - 2 or not isinstance(length, int):
        raise needs_whole_sequence("adding up frames that are as long as the input")
    result, inputs, before = _overlapping(context, length, op.step, 0)
    return [result.with_value(ops.window_of(op(inputs.value), -1, before, before + result.width))]


@RULES.register(ops.Resize)
def _repeating(op: ops.Resize, context: StreamContext) -> Results:
    chunk, k = context.chunk, op.axes.index(context.chunk.axis)
    (growth,) = dims.static([context.rate.growth(op.sizes[k])])
    times, steps = growth // chunk.stride, np.arange(4, dtype=F32)
    on_vector = replace(op, axes=(0,), sizes=(4 * max(times, 1),), scales=op.scales[k : k + 1])
    is_whole = op.sizes[k] == context.node.input.shape[chunk.axis] * times
    if not is_whole or not np.array_equal(on_vector.evaluate(steps), steps.repeat(times)):
        raise UnsupportedError("only a resize that repeats each step can stream")
    y = context.apply(replace(op, sizes=replace_at(op.sizes, k, chunk.width * times)), chunk.value)
    return [Chunk(y, chunk.axis, chunk.stride * times, chunk.width * times, chunk.first * times)]


def _padded(context: StreamContext, before: int, mode: str, fill: float) -> Chunk:
    """Pad the start of a sequence. A stream never ends, so it needs no padding at the end."""
    chunk, buffers = context.chunk, context.buffers
    if not before:
        return chunk
    first = min(chunk.first, -before)
    if mode == "constant":
        window = buffers.window(chunk, first, chunk.end - first, fill)
    elif mode == "wrap":
        raise needs_whole_sequence("padding that wraps around")
    else:
        waited = (farthest_mirrored(mode, before) - chunk.end) // chunk.stride + 1
        end = chunk.end if waited <= 0 else -before - (waited - 1) * chunk.stride
        first = min(first, end - chunk.stride)
        window = buffers.mirrored(chunk, first, end - first, mode)
    return replace(window, first=first + before)


@RULES.register(ops.Pad)
def _pad(op: ops.Pad, context: StreamContext) -> Results:
    axis = context.chunk.axis
    if context.rate.growth(op.before[axis]) != 0:
        raise needs_whole_sequence("padding up to a length")
    padded = _padded(context, context.rate.at_first_call(op.before[axis]), op.mode, op.value)
    return [padded.with_value(op.with_padding(axis, 0, 0)(padded.value))]


@RULES.register(ops.Concat)
def _concat(op: ops.Concat, context: StreamContext) -> Results:
    leading = [value for value in context.inputs[: min(context.chunks)] if value]
    fills = {ops.uniform_value(value) for value in leading} or {0}
    if len(context.chunks) > 1 or len(fills) > 1 or (fill := fills.pop()) is None:
        raise UnsupportedError("it joins sequences end to end, which a stream has no way to do")
    before = context.rate.at_first_call(sum(value.shape[op.axis] for value in leading))
    return [_padded(context, before, "constant", fill)]


@RULES.register(ops.Slice)
def _slice(op: ops.Slice, context: StreamContext) -> Results:
    chunk, rate, axis = context.chunk, context.rate, context.chunk.axis
    start, count, step = op.starts[axis], op.counts[axis], op.steps[axis]
    if step < 0:
        raise needs_whole_sequence("a backward layer, or any other reversal of time,")
    if rate.growth(start) == 0:
        result, first, width = sliding(chunk, 1, step, -rate.at_first_call(start))
        if rate.growth(count) != result.stride:
            why = "it takes only the first steps, which a stream soon leaves behind"
            raise UnsupportedError(why)
        window = context.buffers.window(chunk, first, width)
        return [result.with_value(op.with_range(axis, 0, result.width)(window.value))]
    if (rate.growth(start), rate.growth(count)) != (chunk.stride, 0):
        raise needs_whole_sequence("a slice whose place is a share of the length")
    first, count = rate.at_first_call(start), rate.at_first_call(count)
    width = (count - 1) * step + 1
    context.lag = max(first + width - chunk.end, 0)
    window = context.buffers.window(chunk, first - context.lag, width, ops.zero_of(chunk.value))
    return [op.with_range(axis, 0, count)(window.value)]


@RULES.register(ops.CumSum)
def _cumulative(op: ops.CumSum, context: StreamContext) -> Results:
    chunk = context.chunk
    window = context.buffers.window(chunk, min(chunk.end - chunk.stride, 0), chunk.stride, 0)
    total = context.buffers.new("sum{}", ops.narrow(window.value, op.axis, 0, 1).type)
    sums = ops.add(op(window.value) if window.width > 1 else window.value, total)
    context.buffers.keep(total, ops.narrow(sums, op.axis, window.width - 1, 1))
    return [window.with_value(sums)]


_DESCRIPTIONS = {
    ops.Softmax: "a softmax over time, as in attention,",
    ops.MatMul: "a product that sums over time, as in attention,",
    ops.Dense: "a dense layer across time",
    ops.LayerNorm: "a normalization over time",
    ops.ArgReduce: "a search over all time",
}


def refusal(op: Op) -> UnsupportedError:
    if isinstance(op, ops.Reduce):
        return needs_whole_sequence(f"a {op.kind} over all time")
    return needs_whole_sequence(_DESCRIPTIONS.get(type(op), f"{op.label} along time"))
