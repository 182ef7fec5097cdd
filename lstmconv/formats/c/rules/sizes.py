"""Sizes and positions that are computed from a loop's counter, or from the data."""

from lstmconv.formats.c.tensors import Formula, Tensor, literal
from lstmconv.formats.c.writer import Writer, writes
from lstmconv.formats.c_text import c_type
from lstmconv.ir import I64, AsSize, Dim, Node, Sizes, Symbol, dims

_LARGEST = 2**31 - 1
"""A size from the data is clamped to this, so that even a product of two fits int64."""


def size_formula(size: Dim, w: Writer) -> Tensor:
    """Return an int64 scalar."""

    def atom(part: dims.Atom) -> Tensor:
        if isinstance(part, Symbol) and part in w.sizes:
            return Formula((), I64, f"clamp64({{0}}, -{_LARGEST}, {_LARGEST})", (w.sizes[part],))
        if isinstance(part, Symbol):
            return Formula((), I64, "(int64_t){0}", (part.dim,), operations=0)
        if isinstance(part, dims.Quotient):
            template = "divide({0}, {1})" if part.truncates else "floor_divide({0}, {1})"
        else:
            template = "smaller({0}, {1})" if isinstance(part, dims.Min) else "{0} == 1 ? {1} : {0}"
        return Formula((), I64, template, (size_formula(part.left, w), size_formula(part.right, w)))

    if isinstance(size, int):
        return literal(size, I64)
    atoms = [*dict.fromkeys(each for parts, _ in size.terms for each in parts)]
    terms = (
        [f"{{{atoms.index(each)}}}" for each in parts] + [str(factor)] * (factor != 1 or not parts)
        for parts, factor in size.terms
    )
    return Formula((), I64, " + ".join(map(" * ".join, terms)), tuple(map(atom, atoms)))


@writes(Sizes)
def write_sizes(node: Node[Sizes], w: Writer) -> Tensor:
    op = node.op
    cast = f"({c_type(op.dtype)}){{0}}"
    scalars = [Formula((), op.dtype, cast, (size_formula(size, w),), 0) for size in op.dims]
    if len(scalars) == 1:
        return scalars[0].broadcast(op.shape)
    y = w.result(node)
    for k, scalar in enumerate(scalars):
        w.assign(y.reshaped((y.size,)).at(k), scalar)
    return y


@writes(AsSize)
def write_size_definition(node: Node[AsSize], w: Writer, x: Tensor) -> Tensor:
    x = w.reusable(x, "size")
    w.sizes |= dict.fromkeys(node.output.defines, x)
    return x
