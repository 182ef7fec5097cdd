"""A small graph for each op that a target can list, in any element type and at any rank."""

import math

import numpy as np

from lstmconv import ops
from lstmconv.errors import require
from lstmconv.ir import BOOL, F32, I32, Quantization, TensorType, Value, Variant, constant
from lstmconv.ops import Binary, Unary
from lstmconv.ops.elementwise import BINARY, UNARY
from lstmconv.ops.quantized import Quantized
from lstmconv.ops.reduction import REDUCTIONS
from lstmconv.passes.kernels import ELEMENT_TYPES
from lstmconv.passes.legalize.idioms import Pick, Split, Stack
from lstmconv.passes.quantize.kernels import kernel_of

POSITIVE = {"log", "sqrt", "rsqrt", "pow"}
RANGES = {
    "asin": (-0.99, 0.99),
    "acos": (-0.99, 0.99),
    "atanh": (-0.9, 0.9),
    "tan": (-1.4, 1.4),
    "acosh": (1.1, 3),
}


class Tensors:
    """Makes a graph's inputs, of one element type, and keeps an array for each."""

    def __init__(self, type_, rank):
        self.type, self.rank = type_, rank
        self.shape = (*[2] * (rank - 1), 4)
        self.arrays = {}
        self.rng = np.random.default_rng(rank)

    def quantization(self, reach):
        dtype = self.type.dtype
        middle = (np.iinfo(dtype).max + 1) // 2 if dtype.kind == "u" else 0
        return Quantization.of(reach / 2 ** (8 * min(dtype.itemsize, 2) - 1), middle)

    def new(self, *shape, low=None, high=None):
        """Plain integers span their whole type unless they are bounded, and none is 0."""
        shape, dtype = shape or self.shape, self.type.dtype
        q = self.quantization(4) if self.type.quantized else None
        if dtype == BOOL:
            array = self.rng.random(shape) < 0.5
        elif dtype.kind == "f" or q:
            array = self.rng.uniform(-3 if low is None else low, min(high or 3, 3), shape)
            array = ops.Quantize(dtype, q).evaluate(array) if q else array
        else:
            bounds = np.iinfo(dtype)
            low = bounds.min + 1 if low is None else max(low, bounds.min)
            array = self.rng.integers(low, min(math.ceil(high or bounds.max), bounds.max), shape)
            array[array == 0] = 1
        return self.given(array.astype(dtype), q)

    def small(self, *shape, low=-9):
        return self.new(
            *shape,
            low=low if self.type.dtype.kind != "f" and not self.type.quantized else max(low, -3),
            high=9,
        )

    def given(self, array, q=None):
        value = Value(TensorType(array.dtype, array.shape, q))
        self.arrays[value] = array
        return value

    def row(self, **bounds):
        """It broadcasts against the others, on every second axis."""
        shape = [1 if (self.rank - axis) % 2 == 0 else n for axis, n in enumerate(self.shape)]
        return self.small(*shape, **bounds)

    def weights(self, *shape):
        data = self.rng.uniform(-1, 1, shape)
        if not self.type.quantized:
            return constant(data if self.type.dtype.kind == "f" else data * 3, self.type.dtype)
        dtype, zero = ("uint8", 128) if self.type.dtype == "uint8" else ("int8", 0)
        return constant(np.round(data * 127) + zero, dtype, Quantization.of(1 / 127, zero))

    def computed(self, op, *inputs):
        """On quantized tensors, the op goes between Dequantize and Quantize."""
        if not self.type.quantized:
            return op(*inputs)
        kernel = kernel_of(op, self.type.dtype)
        keeps = not kernel or not kernel.rescales or isinstance(op, ops.Clip | ops.Reduce)
        keeps = keeps and op.variant != "sum"  # older LiteRT sums only into another scale
        q = kernel.outputs.get(self.type.dtype) if kernel else None
        reals = (x and ops.dequantize(x) for x in inputs)
        return ops.Quantize(self.type.dtype, q or self.quantization(4 if keeps else 16))(op(*reals))


def unary(kind):
    low, high = RANGES.get(kind, (0.1 if kind in POSITIVE else None, None))
    return lambda t: t.computed(Unary(kind), t.new(low=low, high=high))


def binary(kind):
    if kind in ("add", "sub", "mul", "pow", "prelu"):  # C leaves an overflow undefined
        low = 1 if kind in POSITIVE else -9
        return lambda t: t.computed(Binary(kind), t.small(low=low), t.row(low=low))
    return lambda t: t.computed(Binary(kind), t.new(), t.row())


def reduction(kind):
    def build(t):
        x = t.new() if kind in ("max", "min") else t.small()
        return t.computed(ops.Reduce(kind, (0, t.rank - 1)[kind == "prod" :]), x)

    return build


def pad(mode):
    def build(t):
        x, widths = t.new(), (*[0] * (t.rank - 2), 1, 2)
        return ops.Pad(widths, widths, mode, int(mode == "constant"))(x)

    return build


def window(op, weighted=True):
    def build(t):
        parameters = (t.weights(2, 2, 2, 3), None) if weighted else ()
        return t.computed(op, t.small(1, 5, 6, 3), *parameters)

    return build


def indices(t, *numbers):
    return t.given(np.array(numbers, I32))


def cast_to(dtype):
    return lambda t: ops.cast(t.new(low=0, high=100), dtype)


def floats(t, *shape):
    require(t.type.dtype.kind == "f", "this example is of floats")
    return t.new(*shape)


def off_center(t):
    return t.given(
        np.arange(4).astype(t.type.dtype), Quantization.of(0.1, 5) if t.type.quantized else None
    )


def requantize_to(type_):
    q = Tensors(type_, 1).quantization(5)
    return lambda t: ops.Quantize(type_.dtype, q)(ops.dequantize(t.new()))


WINDOW = (2, 2), (1, 2), (1, 1), (0, 0), (0, 0)
EXAMPLES = {
    **{Variant(Unary, kind): unary(kind) for kind in UNARY},
    **{Variant(Binary, kind): binary(kind) for kind in BINARY},
    **{Variant(ops.Reduce, kind): reduction(kind) for kind in REDUCTIONS},
    **{
        Variant(ops.Pad, mode): pad(mode)
        for mode in ("constant", "reflect", "symmetric", "edge", "wrap")
    },
    **{
        Variant(ops.ArgReduce, kind): lambda t, kind=kind: ops.ArgReduce(kind, t.rank - 1)(t.new())
        for kind in ("max", "min")
    },
    **{
        Variant(ops.Softmax, name): lambda t, name=name: t.computed(
            ops.Softmax(t.rank - 1, name == "log"), t.new()
        )
        for name in ("plain", "log")
    },
    **{
        Variant(ops.Pool, kind): window(ops.Pool(*WINDOW, kind), False)
        for kind in ("max", "average")
    },
    **{
        Variant(ops.Cast, name): cast_to(type_.dtype)
        for name, type_ in ELEMENT_TYPES.items()
        if not type_.quantized
    },
    ops.Clip: lambda t: t.computed(ops.relu6, t.new()),
    Variant(ops.Clip, "relu1"): lambda t: t.computed(ops.relu1, t.new()),
    Variant(ops.Clip, "rescaled"): lambda t: ops.Quantize(t.type.dtype, t.quantization(7))(
        ops.relu6(ops.dequantize(t.new()))
    ),
    Variant(ops.Reduce, "three axes"): lambda t: t.computed(
        ops.Reduce("mean", (0, 1, 2)), t.small(2, 3, 2, 4)
    ),
    Variant(ops.Pad, "off center"): lambda t: ops.Pad((1,), (2,), value=5)(off_center(t)),
    Variant(ops.Concat, "off center"): lambda t: ops.concat([off_center(t), off_center(t)], 0),
    **{
        Variant(Quantized, name): requantize_to(ELEMENT_TYPES[name])
        for name in ("qi8", "qu8", "qi16")
    },
    ops.Where: lambda t: ops.where(t.given(t.rng.random(t.shape) < 0.5), t.new(), t.row()),
    ops.Reshape: lambda t: ops.reshape(t.new(), (2, -1, 1)),
    ops.Transpose: lambda t: ops.transpose(t.new(), range(t.rank)[::-1]),
    ops.Slice: lambda t: ops.narrow(t.new(), -1, 1, 2),
    Variant(ops.Slice, "strided"): lambda t: ops.narrow(t.new(), -1, 3, 2, -2),
    Variant(ops.Slice, "reversed"): lambda t: ops.reverse(t.new(), -1),
    Variant(ops.Slice, "stepped"): lambda t: stepped(t.new(), 1),
    Variant(ops.Slice, "windowed"): lambda t: stepped(t.new(), 2),
    ops.Concat: lambda t: ops.concat([t.new() for _ in range(10)], -1),
    Variant(ops.Concat, "long"): lambda t: ops.concat([t.new() for _ in range(23)], 0),
    ops.Gather: lambda t: ops.Gather(t.rank - 1)(t.new(), indices(t, 3, 0, 1)),
    ops.Scatter: lambda t: ops.Scatter()(
        t.new(5), ops.TopK(2).apply(t.given(np.float32([1, 0, 2, 9])))[1], t.new(2)
    ),
    Variant(ops.Scatter, "repeated"): lambda t: ops.Scatter()(
        t.new(5), indices(t, 3, 0, 3), t.new(3)
    ),
    ops.Broadcast: lambda t: ops.broadcast(t.row(), t.shape),
    ops.Tile: lambda t: ops.Tile((*[1] * (t.rank - 1), 3))(t.new()),
    Pick: lambda t: ops.pick(t.new(), -1, 2),
    Stack: lambda t: ops.stack([t.new(*t.shape[1:]) for _ in range(12)], 1),
    Variant(Split, "split"): lambda t: ops.split(t.new(), -1, 2),
    Variant(Split, "unstack"): lambda t: [ops.pick(x, -1, k) for x in [t.new()] for k in range(4)],
    ops.TopK: lambda t: ops.TopK(3)(t.new()),
    Variant(ops.TopK, "indices"): lambda t: ops.TopK(3).apply(t.new()),
    ops.NonZero: lambda t: ops.NonZero()(t.new()),
    ops.Iota: lambda t: ops.Iota(*ops.as_sizes(indices(t, 5)), t.type.dtype)(),
    ops.CumSum: lambda t: t.computed(ops.CumSum(t.rank - 1), t.small()),
    ops.LayerNorm: lambda t: t.computed(ops.LayerNorm(1e-5), t.new(), t.weights(4), None),
    ops.Dense: lambda t: t.computed(ops.Dense(), t.small(), t.weights(3, 4), None),
    ops.MatMul: lambda t: t.computed(ops.MatMul(), t.small(), t.small(*t.shape[:-2], 4, 3)),
    ops.Conv: window(ops.Conv(*WINDOW)),
    Variant(ops.Conv, "grouped"): lambda t: t.computed(
        ops.Conv(*WINDOW, groups=2), t.small(1, 5, 6, 4), t.weights(6, 2, 2, 2), None
    ),
    Variant(ops.Conv, "depthwise"): lambda t: t.computed(
        ops.Conv(*WINDOW, groups=3), t.small(1, 5, 6, 3), t.weights(6, 2, 2, 1), None
    ),
    ops.ConvTranspose: window(ops.ConvTranspose(*WINDOW)),
    **{
        Variant(ops.ScatterReduce, kind): lambda t, kind=kind: ops.ScatterReduce(kind)(
            t.small(5), indices(t, 3, 0, 3), t.small(3)
        )
        for kind in ("sum", "prod", "max", "min")
    },
    Variant(ops.Gather, "wrapping"): lambda t: ops.Gather(0, wraps=True)(
        t.new(), indices(t, -1, 0)
    ),
    ops.Resize: lambda t: ops.Resize((1, 2), (4, 9), "linear", "half_pixel")(floats(t, 1, 3, 5, 2)),
    ops.GridSample: lambda t: ops.GridSample("linear", "zeros", False)(
        floats(t, 1, 2, 3, 4), floats(t, 1, 5, 6, 2)
    ),
    ops.Dequantize: lambda t: ops.dequantize(t.new()),
    ops.Quantize: lambda t: ops.Quantize(t.type.dtype, t.quantization(4))(
        t.given(t.rng.uniform(-3, 3, t.shape).astype(F32))
    ),
    ops.Loop: lambda t: ops.loop(
        ops.new_counter(), 3, [t.new(), t.new()], lambda s: [s[1], s[0], s[0]]
    ),
    ops.If: lambda t: chosen(t.given(np.array([True])), t.new(), t.new()),
}


def stepped(x, count):
    counter = ops.new_counter()
    return ops.loop(counter, 3, [], lambda state: [ops.narrow(x, -1, counter.dim, count)])


def chosen(flag, a, b):
    return ops.branch(ops.reshape(flag, ()), lambda: [a], lambda: [b])
