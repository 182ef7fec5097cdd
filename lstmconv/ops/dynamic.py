"""Ops whose output has a size that depends on the data, and tensors that are read as sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from lstmconv import limits
from lstmconv.errors import UnsupportedError, require
from lstmconv.ir import BOOL, I64, Array, Dim, TensorType, dims
from lstmconv.ir.graph import AsSize, Op, Value, defined_size, fresh_size, sizes
from lstmconv.ops import elementwise as e
from lstmconv.ops.elementwise import Cast, Unary, add, cast, div, maximum, mul, neg, sub, where
from lstmconv.ops.indexing import Gather, Iota
from lstmconv.ops.layout import Concat, Reshape, reshape
from lstmconv.ops.slicing import pick


@dataclass(frozen=True)
class NonZero(Op):
    """Finds the coordinates of the true elements, in row-major order, as int64 [count, rank]."""

    defines_sizes = True
    finds_positions = (0,)

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == BOOL and x.rank, f"cannot find the true elements of {x}")
        return TensorType(I64, (fresh_size(), x.rank))

    def evaluate(self, x: Array) -> Array:
        return np.argwhere(x)


def nonzero(x: Value) -> Value:
    return NonZero()(x if x.dtype == BOOL else e.not_equal(x, 0))


def compress(x: Value, condition: Value, axis: int) -> Value:
    """Compute `np.compress`."""
    require(condition.rank == 1, f"the condition must be a vector, not {condition.type}")
    return Gather(axis)(x, reshape(nonzero(condition), [-1]))


def as_sizes(x: Value) -> list[Dim]:
    """Return an integer tensor's elements as sizes. Each unknown one becomes a new symbol."""
    known = x.contents if x.data is None else x.data
    count = x.type.size
    if not isinstance(count, int):
        raise UnsupportedError(f"the number of sizes in {x.type} is known only at run time")
    limits.check(count, limits.UNROLLED_NODES, "the number of sizes")
    if known is not None:
        return known.ravel().tolist()
    if (node := x.made_by(Concat)) and node.op.axis == 0:
        return [size for part in node.operands for size in as_sizes(part)]
    moved = x.producer
    if moved and isinstance(moved.op, Reshape | Cast) and _is_lossless(x, moved.input):
        return as_sizes(moved.input)
    return [defined_size(AsSize()(pick(reshape(x, [count]), 0, k))) for k in range(count)]


def _is_lossless(x: Value, source: Value) -> bool:
    return source.dtype.kind == "i" and np.can_cast(source.dtype, x.dtype)


def reshape_to(x: Value, shape: Sequence[Dim], zero_copies: bool = False) -> Value:
    """Reshape x. One size may be -1, and with `zero_copies` a 0 keeps the size of that axis.

    For a size that depends on the data, both cases are tested at run time.
    """
    require(not zero_copies or 0 not in shape[x.rank :], f"cannot reshape {x.type} to {shape}")
    shape = [x.shape[k] if zero_copies and dim == 0 else dim for k, dim in enumerate(shape)]
    signed = [k for k, d in enumerate(shape) if dims.depends_on_data(d) and not dims.at_least(d, 0)]
    if not signed:
        return reshape(x, shape)
    entries = [sizes(dim) for dim in shape]
    for k in signed:
        if zero_copies and k < x.rank:
            entries[k] = where(e.equal(entries[k], 0), sizes(x.shape[k]), entries[k])
    rest = div(sizes(x.type.size), maximum(neg(reduce(mul, entries)), 1))
    for k in signed:
        entry = entries[k] if -1 in shape else where(e.less(entries[k], 0), rest, entries[k])
        shape[k] = defined_size(AsSize(minimum=0)(entry))
    return reshape(x, shape)


def arange(start: Value, stop: Value, step: Value) -> Value:
    require(start.type.size == stop.type.size == step.type.size == 1, "a range takes 3 numbers")
    start, stop, step = (reshape(value, ()) for value in (start, stop, step))
    steps = cast(Iota(_range_length(start, stop, step))(), start.dtype)
    steps = steps if step.data == 1 else mul(steps, step)
    return steps if start.data == 0 else add(steps, start)


def _range_length(start: Value, stop: Value, step: Value) -> Dim:
    known = [value.contents if value.data is None else value.data for value in (start, stop, step)]
    numbers: list[Any] = [None if each is None else each.item() for each in known]
    first, last, stride = numbers
    if step.data is not None:
        require(stride and math.isfinite(stride), f"a range has a step of {stride}")
    if all(isinstance(each, float) for each in (first, last, stride)):
        require(math.isfinite(last - first), "a range has no end")
        return max(math.ceil((last - first) / stride), 0)
    # Writers clamp a size from the data, which suits the length of a range and not its ends.
    is_integral = all(v.contents is not None or v.dtype.kind == "i" for v in (start, stop, step))
    if is_integral and step.data is not None and (None not in numbers or abs(stride) == 1):
        ends = [cast(value, I64) for value in (start, stop)]
        if None in numbers and first != 0:
            ends = [sizes(0), sub(ends[1], ends[0])]
        first, last = (as_sizes(end)[0] for end in ends)
        stride = int(stride)
        count: Dim = ((last - first) * (1 if stride > 0 else -1) + abs(stride) - 1) // abs(stride)
        return dims.maximum(count, 0)
    span = sub(stop, start)
    if start.type.is_float:
        length = cast(Unary("ceil")(div(span, step)), I64)
    else:
        length = div(add(span, sub(step, Unary("sign")(step))), step)
    return defined_size(AsSize(minimum=0)(maximum(length, 0)))
