"""Options, ready to paste, that would get a model past a refusal."""

from collections.abc import Mapping

from lstmconv.hints import Hint, Option
from lstmconv.ir import Model, Value, dims
from lstmconv.ir.graph import ancestors, needed_by
from lstmconv.ops import Binary, Recurrent, operands_of

_EXAMPLE_LENGTH = 100


def named_inputs(model: Model) -> dict[str, Value]:
    return {port.name: value for port, value in zip(model.inputs, model.input_values)}


def pinning(model: Model) -> Hint:
    """The shapes that would fix every dynamic axis."""
    layers = model.graph.find(Recurrent)
    batches = [node.op.extents(operands_of(node)).batch for node in layers]
    return _example_shapes(named_inputs(model), batches)


def _example_shapes(inputs: Mapping[str, Value], batches: list[dims.Dim]) -> Hint:
    """1 for a batch, and a round number for a length."""
    batches = batches or [value.shape[0] for value in inputs.values() if value.rank]
    shapes = {
        name: tuple(
            d if isinstance(d, int) else 1 if d in batches else _EXAMPLE_LENGTH for d in value.shape
        )
        for name, value in inputs.items()
        if not value.type.is_static
    }
    return Hint("{}, with the sizes that you need", Option("shapes", shapes))


def deciding(condition: Value, inputs: Mapping[str, Value]) -> Hint:
    """The option that would make a value a constant."""
    nodes = ancestors([condition], lambda value: False)
    read = set(needed_by([condition], lambda value: False))
    compared = [
        value.data.item()
        for node in nodes
        for value in (node.operands if isinstance(node.op, Binary) else ())
        if value.data is not None and value.data.size == 1
    ]
    example = compared[-1] if compared else 1
    constants = {name: example for name, value in inputs.items() if value in read}
    if not constants:
        return _example_shapes(inputs, [])
    return Hint("{}, with the value that you need", Option("constants", constants))
