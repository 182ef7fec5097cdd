"""IF and WHILE."""

from collections.abc import Sequence

from lstmconv import ops
from lstmconv.formats.nnapi.document import Operand
from lstmconv.formats.nnapi.reader import Reader, reads
from lstmconv.formats.nnapi.writer import Writer, writes
from lstmconv.ir import Graph, Node, Value
from lstmconv.ir.graph import needed_by
from lstmconv.ops import If, Loop


@reads("IF")
def read_if(r: Reader) -> Sequence[Value]:
    arguments = r.all("arguments")
    return r.context.branch(
        r["condition"],
        lambda: r.trace(r.call["then"], arguments),
        lambda: r.trace(r.call["otherwise"], arguments),
    )


@writes(If)
def write_if(node: Node[If], w: Writer) -> None:
    condition, *outer = node.operands
    (then, otherwise), arguments = _references(node.op.graphs, outer, w)
    inputs = {"then": then, "otherwise": otherwise, "arguments": arguments}
    w.emit("IF", *node.outputs, condition=condition, **inputs)


def _references(
    graphs: Sequence[Graph], arguments: Sequence[Value], w: Writer
) -> tuple[list[Operand], list[Operand]]:
    """Write graphs that share their arguments, and pass each constant result as a further one.

    For a named device, Android cannot compile a part of a graph that reads none of its inputs.
    """
    passed = {
        value: Value(value.type)
        for graph in graphs
        for value in graph.outputs
        if set(graph.inputs).isdisjoint(needed_by([value], set(graph.inputs).__contains__))
    }
    references = [
        w.reference(
            Graph((*g.inputs, *passed.values()), tuple(passed.get(v, v) for v in g.outputs))
        )
        for g in graphs
    ]
    return references, list(map(w.tensor, [*arguments, *passed]))


@reads("WHILE")
def read_while(r: Reader) -> Sequence[Value]:
    """Read WHILE, whose body replaces its leading arguments and leaves the rest unchanged."""
    arguments = r.all("arguments")
    carried = len(r.document.subgraph(r.call["body"]).outputs)
    fixed = arguments[carried:]

    def tested(state: Sequence[Value]) -> list[Value]:
        (flag,) = r.trace(r.call["test"], [*state, *fixed])
        return [ops.reshape(flag, ()), *state]

    def step(state: Sequence[Value]) -> list[Value]:
        return tested(r.trace(r.call["body"], [*state[1:], *fixed]))

    return ops.loop(ops.new_counter(), None, tested(arguments[:carried]), step)[1:]


@writes(Loop)
def write_loop(node: Node[Loop], w: Writer) -> None:
    """Write a loop that ends on a condition. Counted loops were rewritten or unrolled earlier."""
    body = node.op.body
    (test, step), arguments = _references(
        [Graph(body.inputs, body.inputs[:1]), body], node.operands, w
    )
    w.emit("WHILE", *node.outputs, test=test, body=step, arguments=arguments)
