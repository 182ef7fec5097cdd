"""Loops, branches, sizes and state: what a target may lack, apart from its kernels."""

from collections.abc import Iterable, Iterator

from lstmconv.errors import Problem
from lstmconv.hints import Hint, Option
from lstmconv.ir import DataSymbol, Model, Value, dims
from lstmconv.ops import If, Loop
from lstmconv.passes import advice
from lstmconv.passes.target import Target


def obstacles(model: Model, target: Target) -> Iterator[Problem]:
    if model.symbols and not target.dynamic_shapes:
        listed = ", ".join(map(str, model.symbols))
        why = f"{target.name} needs fixed sizes, and these are dynamic: {listed}"
        yield Problem(why, "the model's inputs", advice.pinning(model))
    if model.states and not target.hidden_state:
        why = f"{target.name} keeps no state between calls"
        yield Problem(
            why,
            "the model's state",
            Hint("{} or {}", Option("state", "explicit"), Option("state", "reset")),
        )
    for branch in () if target.branches else model.graph.find(If):
        hint = advice.deciding(branch.input, advice.named_inputs(model))
        yield Problem(f"lstmconv writes no branches for {target.name}", branch.place, hint)
    for loop in () if target.loops or target.whiles else model.graph.find(Loop):
        if loop.op.trips is None:
            why = f"this loop ends on a condition, so it cannot be unrolled for {target.name}"
            yield Problem(why, loop.place, "export the model with a fixed number of steps")


def changing_sizes(model: Model, target: Target) -> Iterator[Problem]:
    """Find the sizes that change, once the loops for a target of fixed sizes are unrolled."""
    inputs = advice.named_inputs(model)
    for node in () if target.dynamic_shapes else model.graph.walk():
        inherited = _data_sizes(node.operands[:1])
        if symbols := [s for s in _data_sizes(node.outputs) if s not in inherited]:
            why = (
                f"{target.name} needs fixed sizes, and the size of this result depends on the data"
            )
            yield Problem(why, node.place, advice.deciding(symbols[0].definition.value, inputs))
        elif node.resizes:
            why = f"{target.name} lets no tensor change shape, as {node.output.type} does"
            yield Problem(why, node.place, Option("lstm", "unrolled"))


def _data_sizes(values: Iterable[Value]) -> list[DataSymbol]:
    symbols = dims.symbols_in(dim for value in values for dim in value.shape)
    return [symbol for symbol in symbols if isinstance(symbol, DataSymbol)]
