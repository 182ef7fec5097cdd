"""Let CompiledModel know the size of each dynamic output before the call.

It offers a buffer of the size that the output has once LiteRT has prepared the graph, up to the
first operator whose shape it cannot foresee. Behind that one the buffer is too small, and the call
corrupts memory. So a FILL at the start of the graph gives the output its shape.

While it prepares, LiteRT multiplies sizes but does not add or divide them. It does infer shapes, so
each sum, quotient and minimum is the length of a vector that is joined or sliced.
"""

from functools import reduce
from typing import Any

from lstmconv import ops
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UnsupportedError
from lstmconv.formats.tflite.rules.layout import FILLED, INT32_CODE
from lstmconv.formats.tflite.writer import Writer, int32s
from lstmconv.ir import I32, DataSymbol, Dim, Model, Symbol, TensorType, Value, dims
from lstmconv.ir.graph import needed_by
from lstmconv.passes import advice

Count = Value | int
"""This is never negative. A `Value` is a vector of one element."""
Difference = tuple[Count, Count]
_LENGTH = Symbol("length").dim


def size_outputs_first(w: Writer, model: Model, diagnostics: Diagnostics) -> None:
    graph, sizes, known = w.graph, _Sizes(w), len(w.graph.operators)
    for port, value, index in zip(model.outputs, model.output_values, graph.outputs):
        if dims.depends_on_data(*value.shape):
            runtime = w.context.profile.runtime
            if runtime and runtime.needs_output_sizes and not _reads_data(value, model):
                why = f"CompiledModel cannot know the size of {port.name!r} before the call"
                raise UnsupportedError(why, hint=advice.pinning(model))
            text = (
                f"only the call shows the size of {port.name!r}, so on CompiledModel pass it a "
                "buffer of your own, with room for the largest result"
            )
            diagnostics.note("buffer-needed", text, repr(port.name))
        elif value in w.sized_first:
            parts = [_tensor(sizes.clamped(sizes.of(dim))) for dim in value.shape]
            shape = sizes.emit("CONCATENATION", parts, value.rank, Axis=0)
            zero = ops.zeros((), value.dtype, value.type.quantization)
            _fill(w, shape, zero, index)
    graph.operators = graph.operators[known:] + graph.operators[:known]


def _reads_data(output: Value, model: Model) -> bool:
    """A size that has no formula may still follow from the inputs' sizes alone."""
    symbols = dims.symbols_in(output.shape)
    origins = [x for each in symbols if isinstance(each, DataSymbol) for x in _deciders(each)]
    read = needed_by(origins, lambda value: False)
    return not model.symbols or not set(model.graph.inputs).isdisjoint([*origins, *read])


def _deciders(size: DataSymbol) -> list[Value]:
    """What grows in a loop depends only on what its condition reads, if no other size varies."""
    value = size.definition.value
    loop = value.made_by(ops.Loop)
    if not loop or any(y.defines for node in loop.op.body.walk() for y in node.outputs):
        return [value]
    given = (dim for x in loop.operands for dim in x.shape)
    if dims.depends_on_data(*given, *(symbol.dim for symbol in loop.op.symbols)):
        return [value]
    body, places = loop.op.body, [0] if loop.op.trips is None else []
    for k in places:
        results = body.outputs[k : k + 1] if k < loop.op.carried else ()
        read = {*results, *needed_by(results, body.inputs.__contains__)}
        places += (n for n, x in enumerate(body.inputs) if x in read and n not in places)
    return [loop.operands[k] for k in places]


def _fill(w: Writer, shape: Value, zero: Value, result: Value | int) -> None:
    if zero.dtype in FILLED and w.context.profile.has_fill:
        w.emit("FILL", [shape, zero], [result])
    else:
        w.emit("BROADCAST_TO", [zero, shape], [result])


def _tensor(count: Count) -> Value:
    return int32s([count]) if isinstance(count, int) else count


class _Sizes:
    """Computes formulas with only the operators that LiteRT evaluates while it prepares."""

    def __init__(self, w: Writer) -> None:
        self.w = w
        self.made: dict[object, Value] = {}
        self.known: dict[Dim, Difference] = {}

    def emit(self, name: str, inputs: list[Value], length: Dim, **options: Any) -> Value:
        key = (name, *map(self.w.ref, inputs))
        if key not in self.made:
            self.made[key] = Value(TensorType(I32, (length,)))
            self.w.emit(name, inputs, [self.made[key]], **options)
        return self.made[key]

    def of(self, dim: Dim) -> Difference:
        """At most one part of the result is above 0, so nested formulas make no vast vector."""
        if dim not in self.known:
            total = self.polynomial(dim)
            below = 0 if dims.at_least(dim, 0) else self.clamped(total[::-1])
            self.known[dim] = self.clamped(total), below
        return self.known[dim]

    def polynomial(self, dim: Dim) -> Difference:
        terms = dim.terms if isinstance(dim, dims.Expr) else [((), dim)]
        total: Difference = 0, 0
        for atoms, factor in terms:
            first: Difference = max(factor, 0), max(-factor, 0)
            total = self.plus(total, reduce(self.times, map(self.atom, atoms), first))
        return total

    def atom(self, atom: dims.Atom) -> Difference:
        if isinstance(atom, Symbol):
            x = next(x for x in self.w.sources if atom.dim in x.shape)
            shape, axis = self.shape(x), x.shape.index(atom.dim)
            return self.slice(shape, axis, axis + 1, 1, length=1), 0
        if isinstance(atom, dims.Broadcasted):
            both = atom.left, atom.right
            return self.of(dims.maximum(*both) * dims.minimum(dims.minimum(*both), 1))
        (a, b), right = self.of(atom.left), self.of(atom.right)
        if isinstance(atom, dims.Min):  # min(left, right) = left - max(left - right, 0)
            return a, self.sum(b, self.clamped(self.plus((a, b), right[::-1])))
        by = self.clamped(right)
        above = self.quotient(self.clamped((a, b)), by, up=False)
        return above, self.quotient(self.clamped((b, a)), by, up=not atom.truncates)

    def plus(self, left: Difference, right: Difference) -> Difference:
        return self.sum(left[0], right[0]), self.sum(left[1], right[1])

    def times(self, left: Difference, right: Difference) -> Difference:
        (a, b), (c, d), product = left, right, self.product
        return self.plus((product(a, c), product(a, d)), (product(b, d), product(b, c)))

    def product(self, a: Count, b: Count) -> Count:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        if 0 in (a, b) or 1 in (a, b):
            return 0 if 0 in (a, b) else a if b == 1 else b
        return self.emit("MUL", [_tensor(a), _tensor(b)], 1, FusedActivationFunction=0)

    def sum(self, a: Count, b: Count) -> Count:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        if 0 in (a, b):
            return a if b == 0 else b
        return self.shape(self.emit("CONCATENATION", [*map(self.vector, (a, b))], _LENGTH, Axis=0))

    def clamped(self, difference: Difference) -> Count:
        a, b = difference
        if isinstance(a, int) and isinstance(b, int):
            return max(a - b, 0)
        return a if 0 in (a, b) else self.shape(self.slice(self.vector(a), b, a, 1))

    def quotient(self, a: Count, by: Count, up: bool) -> Count:
        if a == 0:
            return 0
        start = 0 if up else self.clamped((by, 1))
        return self.shape(self.slice(self.vector(a), start, a, by))

    def vector(self, length: Count) -> Value:
        if length not in self.made:
            self.made[length] = Value(TensorType(I32, (_LENGTH,)))
            _fill(self.w, _tensor(length), int32s(0), self.made[length])
        return self.made[length]

    def slice(self, x: Value, *bounds: Count, length: Dim = _LENGTH) -> Value:
        return self.emit("STRIDED_SLICE", [x, *map(_tensor, bounds)], length, EndMask=0)

    def shape(self, x: Value) -> Value:
        return self.emit("SHAPE", [x], x.rank, OutType=INT32_CODE)
