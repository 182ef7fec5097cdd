"""Options, ready to paste, that would get a model past a refusal."""

from collections.abc import Mapping, Sequence

from lstmconv.hints import Advice, Hint, Option
from lstmconv.ir import Model, Value, dims
from lstmconv.ir.graph import ancestors, needed_by
from lstmconv.ops import Binary

_EXAMPLE_LENGTH = 100
_MAX_SETTINGS = 8


def named_inputs(model: Model) -> dict[str, Value]:
    """Return the inputs that the source has, which are those that an option can name."""
    ports = zip(model.inputs, model.input_values)
    return {port.name: value for port, value in ports if not port.added}


def pinning(model: Model) -> Advice:
    """Suggest shapes that would fix every dynamic axis."""
    axes = ((value, model.axes(k).batch) for k, value in enumerate(model.input_values))
    batches = [value.shape[axis] for value, axis in axes if axis is not None]
    state = [dim for k in model.state_pairs for dim in model.input_values[k].shape]
    return example_shapes(named_inputs(model), batches, state)


def example_shapes(
    inputs: Mapping[str, Value], batches: Sequence[dims.Dim] = (), state: Sequence[dims.Dim] = ()
) -> Advice:
    """Suggest shapes with 1 for each batch and each axis of a state, and a round length."""
    batches = batches or [value.shape[0] for value in inputs.values() if value.rank]
    shapes = {
        name: tuple(
            d if isinstance(d, int) else 1 if d in (*batches, *state) else _EXAMPLE_LENGTH
            for d in value.shape
        )
        for name, value in inputs.items()
        if not value.type.is_static
    }
    return Hint("{}, with the sizes that you need", Option("shapes", shapes)) if shapes else ""


def deciding(condition: Value, inputs: Mapping[str, Value]) -> Advice:
    """Suggest the option that would make a value a constant, unless it depends on real data."""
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
        return example_shapes(inputs)
    if len(constants) == len(inputs):  # the model would be left with no input
        return ""
    if not all(dims.at_least(_MAX_SETTINGS, inputs[name].type.size) for name in constants):
        return ""
    return Hint("{}, with the value that you need", Option("constants", constants))
