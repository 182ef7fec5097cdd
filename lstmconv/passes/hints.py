"""Options, ready to paste, that would get a model past a refusal."""

import shlex
from collections.abc import Mapping

from lstmconv.ir import Model, Value, dims
from lstmconv.ir.graph import ancestors
from lstmconv.ops import Binary, Recurrent, operands_of

_EXAMPLE_LENGTH = 100


def named_inputs(model: Model) -> dict[str, Value]:
    return {port.name: value for port, value in zip(model.inputs, model.input_values)}


def pinning(model: Model) -> str:
    layers = model.graph.find(Recurrent)
    batches = [node.op.extents(operands_of(node)).batch for node in layers]
    return _shape_options(named_inputs(model), batches)


def _shape_options(inputs: Mapping[str, Value], batches: list[dims.Dim]) -> str:
    """Example sizes: 1 for a batch, and a round number for a length."""
    batches = batches or [value.shape[0] for value in inputs.values() if value.rank]
    options = []
    for name, value in inputs.items():
        if not value.type.is_static:
            sizes = (
                d if isinstance(d, int) else 1 if d in batches else _EXAMPLE_LENGTH
                for d in value.shape
            )
            options.append("--shape " + shlex.quote(f"{name}={','.join(map(str, sizes))}"))
    return " ".join(options) + ", with the sizes that you need"


def deciding(condition: Value, inputs: Mapping[str, Value]) -> str:
    """The option that would decide a branch."""
    nodes = ancestors([condition], lambda value: False)
    read = {condition, *(value for node in nodes for value in node.operands)}
    compared = [
        value.data.item()
        for node in nodes
        for value in (node.operands if isinstance(node.op, Binary) else ())
        if value.data is not None and value.data.size == 1
    ]
    example = compared[-1] if compared else 1
    options = [f"--set {shlex.quote(f'{n}={example}')}" for n, v in inputs.items() if v in read]
    return (
        " ".join(options) + ", with the value that you need"
        if options
        else _shape_options(inputs, [])
    )
