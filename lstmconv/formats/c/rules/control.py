"""Loops and branches."""

from contextlib import AbstractContextManager

from lstmconv import ops
from lstmconv.formats.c.rules.sizes import size_formula
from lstmconv.formats.c.tensors import Tensor
from lstmconv.formats.c.writer import Writer, writes
from lstmconv.ir import Dim, Node, dims


@writes(ops.Loop)
def write_loop(node: Node[ops.Loop], w: Writer, *inputs: Tensor) -> list[Tensor]:
    op, count = node.op, node.op.carried
    outer = [w.reusable(x) for x in inputs[count:]]
    carried = [w.copy(x, "state") for x in inputs[:count]]
    stacks = [w.result(node, k) for k in range(count, len(node.outputs))]
    loop: AbstractContextManager[object]
    if op.trips is None:
        head = "for (int {0} = 0; {1}; {0}++)"
        loop = w.block(head, op.counter.dim, carried[0], counter=op.counter)
    else:
        loop = w.repeat(_trips(op.trips, w), op.counter)
    with loop:
        results = w.graph(op.body, [*carried, *outer])
        for stack, row in zip(stacks, results[count:]):
            w.assign(stack.at(op.counter.dim), row)
        w.update(zip(carried, results))
    return [*carried, *stacks]


def _trips(size: Dim, w: Writer) -> int | Tensor:
    """A number from the data is limited to what the counter can reach."""
    return size if isinstance(size, int) else size_formula(dims.minimum(size, 2**31 - 1), w)


@writes(ops.If)
def write_branches(
    node: Node[ops.If], w: Writer, condition: Tensor, *outer: Tensor
) -> list[Tensor]:
    results = [w.result(node, k) for k in range(len(node.outputs))]
    for block, graph in zip((w.block("if ({0})", condition), w.block("else")), node.op.graphs):
        with block:
            for result, x in zip(results, w.graph(graph, outer)):
                w.assign(result, x)
    return [*results]
