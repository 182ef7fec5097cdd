"""Read-only descriptions of a model's parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from lstmconv import ir
from lstmconv.api.parameters import Parameters, StoredParameters
from lstmconv.executor import stored
from lstmconv.formats.reading import ImportContext
from lstmconv.ir import dims
from lstmconv.ops import Recurrent, operands_of
from lstmconv.ops.recurrent import FORGET, INPUT, Lstm
from lstmconv.passes.naming import kind_of
from lstmconv.passes.recurrent.pair import opposites
from lstmconv.passes.state.modes import with_all_state_hidden

Size = int | str
"""A size is a number, the name of a dynamic axis, or `?` for a size that depends on the data."""

_OPTIONAL = {
    "bias": "bias",
    "peephole": "peephole",
    "projection": "projection",
    "projection_bias": "projection_bias",
    "norm": "layer_norm",
    "aux": "aux_input",
    "h": "initial_h",
    "c": "initial_c",
    "lengths": "sequence_lengths",
}


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """An input or an output. A quantized one means `scale * (stored - zero_point)`."""

    name: str
    dtype: str
    shape: tuple[Size, ...]
    scale: float | tuple[float, ...] | None = None
    zero_point: int | tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class InnerTensorInfo:
    """A tensor that a model can be cut at. What is not known is None."""

    name: str
    dtype: str | None
    shape: tuple[Size, ...] | None
    origin: str
    """This node makes it."""


@dataclass(frozen=True, kw_only=True)
class StateInfo(TensorInfo):
    """One state. Its name is that of the input, or of the one that `state="explicit"` adds."""

    kind: str
    """`hidden` is kept inside, `explicit` is passed in and out, and `reset` starts afresh."""
    initial: object
    """This is a number that fills it, or nested lists that broadcast to its shape."""
    output: str | None = None
    """This output is to be fed back into an explicit state."""


@dataclass(frozen=True, kw_only=True)
class LayerInfo:
    """One direction of a recurrent layer."""

    name: str
    kind: str
    origin: str
    direction: str
    partner: str | None
    """This names the other direction of a bidirectional layer."""
    time_major: bool
    steps: Size
    batch: Size
    input_size: Size
    units: Size
    output_size: Size
    dtype: str
    present: frozenset[str]
    """These optional inputs exist."""
    activations: tuple[str, ...]
    cell_clip: float | None
    projection_clip: float | None
    gate_clip: float | None

    @property
    def parameters(self) -> Parameters | None:
        """Return the weights, or None if the model takes them as inputs or computes them."""
        stored: StoredParameters | None = vars(self).get("_stored")
        return stored.read() if stored else None


def _size(dim: ir.Dim) -> Size:
    if dim == -1 or dims.depends_on_data(dim):
        return "?"
    return dim if isinstance(dim, int) else dims.as_declared(dim)


def tensor_info(name: str, type_: ir.TensorType) -> TensorInfo:
    q, info = (
        type_.quantization,
        TensorInfo(name=name, dtype=type_.dtype.name, shape=tuple(map(_size, type_.shape))),
    )
    if q is None:
        return info
    if q.axis is None:
        return replace(info, scale=q.scale, zero_point=q.zero_point)
    return replace(info, scale=q.scales, zero_point=q.zero_points)


def port_infos(ports: Sequence[ir.Port], values: Sequence[ir.Value]) -> tuple[TensorInfo, ...]:
    return tuple(tensor_info(port.name, value.type) for port, value in zip(ports, values))


def inner_tensor_infos(context: ImportContext) -> tuple[InnerTensorInfo, ...]:
    """List the tensors that depend on an input, with the inputs first."""
    name_graph = context.name_graph
    live = name_graph.downstream(name_graph.inputs.values())
    origins = dict.fromkeys(name_graph.inputs.values(), "input") | {
        name: context.main_places.get(ref.index, ref.kind)
        for ref in name_graph.nodes
        if ref in live
        for name in ref.outputs
    }
    return tuple(
        InnerTensorInfo(
            name=name,
            dtype=known.dtype,
            shape=None if known.shape is None else tuple(map(_size, known.shape)),
            origin=origin,
        )
        for name, origin in origins.items()
        if (known := context.tensors.get(name))
    )


def state_infos(model: ir.Model) -> tuple[StateInfo, ...]:
    def describe(
        name: str, value: ir.Value, kind: str, start: ir.Array, output: str | None = None
    ) -> StateInfo:
        uniform = start.size and (start == start.flat[0]).all()
        initial = start.flat[0].item() if uniform else start.tolist()
        info = vars(tensor_info(name, value.type))
        return StateInfo(**info, kind=kind, initial=initial, output=output)

    found = []
    for index, position in model.state_pairs.items():
        value, names = model.input_values[index], (model.inputs[index], model.outputs[position])
        start = stored(model.initial_input(index), value.type)
        start = start if start.any() else np.array(0)
        found.append(describe(names[0].name, value, "explicit", start, names[1].name))
    hidden, opened = {before for before, _ in model.state_values}, with_all_state_hidden(model)
    for state, (value, _) in zip(opened.states, opened.state_values):
        kind = "hidden" if value in hidden else "reset"
        found.append(describe(state.name, value, kind, state.initial))
    return tuple(found)


def layer_infos(model: ir.Model) -> tuple[LayerInfo, ...]:
    partners = {a: b.place for pair in opposites(model.graph) for a, b in (pair, pair[::-1])}
    return tuple(_layer_info(node, partners.get(node)) for node in model.graph.find(Recurrent))


def _layer_info(node: ir.Node[Recurrent], partner: str | None) -> LayerInfo:
    op, o = node.op, operands_of(node)
    n = op.extents(o)
    present = {label for operand, label in _OPTIONAL.items() if o.has(operand)}
    if isinstance(op, Lstm):
        present |= {f"{op.gates[k]}_gate" for k in (INPUT, FORGET) if o.weights[k]}
    info = LayerInfo(
        name=node.origin.layer,
        kind=kind_of(op).upper(),
        origin=node.origin.place or op.label,
        direction="backward" if op.reverse else "forward",
        partner=partner,
        time_major=op.time_major,
        steps=_size(n.steps),
        batch=_size(n.batch),
        input_size=_size(n.inputs),
        units=_size(n.units),
        output_size=_size(n.outputs),
        dtype=o.x.dtype.name,
        present=frozenset(present),
        activations=tuple(map(str, op.activations)),
        cell_clip=getattr(op, "cell_clip", None),
        projection_clip=getattr(op, "projection_clip", None),
        gate_clip=op.gate_clip,
    )
    vars(info)["_stored"] = StoredParameters.of(node)  # no field, so that `asdict` stays plain data
    return info
