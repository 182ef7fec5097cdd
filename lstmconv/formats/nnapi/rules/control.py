"""IF and WHILE."""

from collections.abc import Sequence

from lstmconv import ops
from lstmconv.formats.nnapi.reader import Reader, reads
from lstmconv.formats.nnapi.writer import Writer, writes
from lstmconv.ir import Graph, Node, Value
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
    arguments = tuple(outer or [condition])  # a subgraph needs an input
    then, otherwise = (w.reference(Graph(g.inputs or arguments, g.outputs)) for g in node.op.graphs)
    inputs = {"then": then, "otherwise": otherwise, "arguments": list(map(w.tensor, arguments))}
    w.emit("IF", *node.outputs, condition=condition, **inputs)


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
    test = w.reference(Graph(body.inputs, body.inputs[:1]))
    arguments = list(map(w.tensor, node.operands))
    w.emit("WHILE", *node.outputs, test=test, body=w.reference(body), arguments=arguments)
