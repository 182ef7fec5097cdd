"""Ops that combine the elements along an axis."""

from lstmconv import ops
from lstmconv.formats.c.rules.elementwise import template_of
from lstmconv.formats.c.tensors import Formula, Reduction, Tensor, literal
from lstmconv.formats.c.writer import Writer, writes
from lstmconv.ir import I32, Node
from lstmconv.ops.reduction import identity
from lstmconv.passes.legalize.decompositions.reduction import COMBINE


def reduced(x: Tensor, kind: str, axes: tuple[int, ...]) -> Tensor:
    x, kept = x.with_last(*axes), len(x.shape) - len(axes)
    counters = [(ops.new_counter(), size) for size in x.shape[kept:]]
    term = x.at(*(counter.dim if size > 1 else 0 for counter, size in counters), axis=kept)
    if not (loops := tuple(each for each in counters if each[1] > 1)):
        return term
    start = literal(identity(kind, x.dtype), x.dtype, term.shape)
    template = template_of(COMBINE[kind].kind, x.dtype)
    return Reduction(term.shape, x.dtype, template, (start, term), counters=loops)


@writes(ops.Reduce)
def write_reduce(node: Node[ops.Reduce], w: Writer, x: Tensor) -> Tensor:
    return reduced(x, node.op.kind, node.op.axes).reshaped(node.output.type.static_shape)


@writes(ops.MatMul)
def write_matmul(node: Node[ops.MatMul], w: Writer, a: Tensor, b: Tensor) -> Tensor:
    *batch, rows, columns = node.output.type.static_shape
    shape = (*batch, rows, a.shape[-1], columns)
    a, b = w.reusable(a), w.reusable(b)
    factors = a.reshaped((*a.shape, 1)), b.reshaped((*b.shape[:-2], 1, *b.shape[-2:]))
    operands = tuple(each.broadcast(shape) for each in factors)
    products = Formula(shape, a.dtype, template_of("mul", a.dtype), operands)
    return reduced(products, "sum", (len(shape) - 2,))


@writes(ops.ArgReduce)
def write_arg_reduce(node: Node[ops.ArgReduce], w: Writer, x: Tensor) -> Tensor:
    x, y = w.reusable(x).with_last(node.op.axis), w.result(node)
    test = "if ({0} > {1}) {2} = {3};" if node.op.kind == "max" else "if ({0} < {1}) {2} = {3};"
    with w.positions(y.shape) as at:
        row, best = x.at(*at), w.variable("best", literal(0, I32))
        if row.varies_along(0):
            with w.repeat(row.size) as k:
                w.line(test, row.at(k), row.at(best), best, k)
        w.assign(y.at(*at), Formula((), y.dtype, "{0}", (best,)))
    return y


@writes(ops.TopK)
def write_top_k(node: Node[ops.TopK], w: Writer, x: Tensor) -> list[Tensor]:
    """Each element is inserted into the sorted ones, behind any that equal it."""
    values, indices = w.result(node), w.result(node, 1)
    count = values.shape[-1]
    with w.positions(x.shape) as (*at, k):
        place = w.variable("place", Formula((), I32, f"{{0}} < {count} ? {{0}} : {count}", (k,)))
        new, rows = w.copy(x.at(*at, k), "element"), (values.at(*at), indices.at(*at))
        here, above = ([row.at(index) for row in rows] for index in (place, place - 1))
        store = f"if ({{0}} < {count}) {{1}} = {{2}}, {{3}} = {{4}};"
        with w.block("for (; {0} > 0 && {1} < {2}; {0}--)", place, above[0], new):
            w.line(store, place, here[0], above[0], here[1], above[1], writes=rows)
        w.line(store, place, here[0], new, here[1], k, writes=rows)
    return [values, indices]


@writes(ops.CumSum)
def write_cumsum(node: Node[ops.CumSum], w: Writer, x: Tensor) -> Tensor:
    y, axis = w.copy(x, "sums"), node.op.axis
    with w.repeat(y.shape[axis] - 1) as k:
        before, row = y.at(k, axis=axis), y.at(k + 1, axis=axis)
        w.assign(row, Formula(row.shape, y.dtype, template_of("add", y.dtype), (before, row)))
    return y
