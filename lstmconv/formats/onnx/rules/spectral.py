"""Fourier transforms, and the operators that surround them in audio models."""

import numpy as np

from lstmconv import limits, ops
from lstmconv.errors import UnsupportedError, require
from lstmconv.formats.onnx.reader import SourceNode, reads
from lstmconv.formats.onnx.tensors import dtype_of
from lstmconv.ir import Dim, Value, constant, dims, sizes


def _fixed(node: SourceNode, length: Dim) -> int:
    if not isinstance(length, int):
        hint = node.context.hint_to_fix(sizes(length))
        raise UnsupportedError("a Fourier transform needs a fixed length", hint=hint)
    return length


@reads("DFT")
def read_dft(node: SourceNode) -> Value:
    x, inverse, onesided = node.input(), node.flag("inverse"), node.flag("onesided")
    default_axis = 1 if node.opset < 20 else -2
    axis = node.integer_at(2) if node.optional(2) else node.integer("axis", default_axis)
    axis = ops.axis_of(axis, x.rank)
    require(axis < x.rank - 1, "the last axis holds the parts of complex numbers")
    own = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = _fixed(node, node.integer_at(1) if node.optional(1) else own)
    if not (inverse and onesided):
        return ops.dft(x, axis, length, onesided, inverse)
    # Only the real part is wanted, so each bin can count for its mirror image too.
    bins = np.arange(length // 2 + 1)
    counts = np.where((bins == 0) | (2 * bins == length), 1, 2)
    counts = counts.reshape(-1, *[1] * (x.rank - axis - 1))
    doubled = ops.mul(ops.window_of(x, axis, 0, len(bins)), constant(counts, x.dtype))
    return ops.narrow(ops.dft(doubled, axis, length, inverse=True), -1, 0, 1)


@reads("STFT")
def read_stft(node: SourceNode) -> Value:
    x, window = node.input(), node.optional(2)
    x = ops.unsqueeze(x, 2) if x.rank == 2 else x
    require(x.rank == 3 and (not window or window.rank == 1), f"cannot take the STFT of {x.type}")
    default_length = window.shape[0] if window else x.shape[1]
    length = _fixed(node, node.integer_at(3) if node.optional(3) else default_length)
    frames = ops.Frames(length, node.integer_at(1))(ops.move_axis(x, 1, 2))
    frames = ops.move_axis(ops.mul(frames, window) if window else frames, 1, 3)
    return ops.dft(frames, 2, length, onesided=node.flag("onesided", True))


@reads("MelWeightMatrix")
def read_mel_filters(node: SourceNode) -> Value:
    """Build triangular filters, with corners evenly spaced in mels and rounded down to bins."""
    count, length, rate = map(node.integer_at, range(3))
    require(min(count, length, rate) > 0, "the numbers of bins and the rate must be positive")
    limits.check(count * length * 4, limits.FOLDED_BYTES, "the size in bytes of the matrix")
    low, high = (np.log1p(node.number(position) / 700) for position in (3, 4))
    hertz = 700 * np.expm1(np.linspace(low, high, count + 2, endpoint=False))
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    below = (peak - bins) / np.maximum(peak - left, 1)
    distance = np.maximum(below, (bins - peak) / np.maximum(right - peak, 1))
    return constant(np.maximum(1 - distance, 0), dtype_of(node.integer("output_datatype", 1)))


@reads("Col2Im")
def read_fold(node: SourceNode) -> Value:
    """Add up the blocks where they overlap, one axis after another."""
    x, image, block = node.input(), node.sizes(1), node.integers_at(2)
    rank = len(block)
    strides, dilations = (node.integers(name, [1] * rank) for name in ("strides", "dilations"))
    pads = node.integers("pads", [0] * 2 * rank)
    fits = x.rank == 3 and len(image) == len(strides) == len(dilations) == len(pads) / 2 == rank
    require(fits and min(*block, *strides, *dilations) > 0, f"these blocks do not fit {x.type}")
    axes = list(zip(image, block, strides, dilations, pads, pads[rank:]))
    counts = [
        (n + before + after - (size - 1) * gap - 1) // step + 1
        for n, size, step, gap, before, after in axes
    ]
    batch, channels = x.shape[0], x.shape[1] // dims.product(block)
    x = ops.reshape(x, (batch * channels, *block, *counts))
    for done, (n, _, step, gap, before, _) in enumerate(axes):
        frames = ops.move_axis(ops.move_axis(x, 1 + rank - done, -1), 1, -1)
        added = ops.OverlapAdd(step)(ops.dilate(frames, x.rank - 1, gap))
        x = ops.window_of(added, -1, before, before + n)
    return ops.reshape(x, (batch, channels, *image))
