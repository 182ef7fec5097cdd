"""Build a model of one LSTM layer from NumPy arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import get_args

from numpy.typing import ArrayLike

from lstmconv import ops
from lstmconv.errors import InvalidModelError, UsageError, located, require
from lstmconv.formats.nnapi.codes import RELAXED
from lstmconv.ir import F16, F32, I32, Graph, Model, Port, Shape, TensorType, Value, constant
from lstmconv.ir.graph import Origin, check_type, next_serial, stamp
from lstmconv.maker.choices import ActivationName, Gate
from lstmconv.ops import Lstm, Operands
from lstmconv.ops.recurrent import PER_GATE, present


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One direction's parameters. Each mapping is by gate: input, forget, cell and output.

    Leaving the input gate out of every mapping gives CIFG. I is the input's width, U the units,
    and O the output's width, which is U without a projection.
    """

    weights: Mapping[Gate, ArrayLike]
    """[U, I]"""
    recurrent: Mapping[Gate, ArrayLike]
    """[U, O]"""
    bias: Mapping[Gate, ArrayLike] = field(default_factory=dict)
    """[U]"""
    peephole: Mapping[Gate, ArrayLike] = field(default_factory=dict)
    """[U]; the cell gate has none."""
    norm: Mapping[Gate, ArrayLike] = field(default_factory=dict)
    """[U], the scale of layer normalization."""
    aux_weights: Mapping[Gate, ArrayLike] = field(default_factory=dict)
    """[U, A], for an auxiliary input that is A wide."""
    projection: ArrayLike | None = None
    """[O, U]"""
    projection_bias: ArrayLike | None = None
    """[O]"""


@dataclass(frozen=True, kw_only=True)
class Layer:
    """An LSTM layer: one step if `steps` is None, and bidirectional if there is a `backward`."""

    forward: Cell
    backward: Cell | None = None
    steps: int | None = None
    batch: int = 1
    activation: ActivationName = "tanh"
    cell_clip: float | None = None
    projection_clip: float | None = None
    gate_clip: float | None = None
    batch_major: bool = False
    reverse: bool = False
    """The single direction runs from the last step to the first."""
    parallel_linking: bool = False
    """The backward direction reads the input `aux`, and not `x`."""
    merged: bool = False
    lengths: bool = False
    h_input: bool = False
    c_input: bool = False
    state_outputs: bool = False
    weight_inputs: bool = False
    """Parameters are model inputs, and their arrays give only the shapes."""
    float16: bool = False
    relaxed: bool = False


def layer_model(layer: Layer) -> Model:
    try:
        _check(layer)
        return _ModelBuilder(layer).model()
    except InvalidModelError as error:
        raise UsageError.of(error.problems) from error


def parameters(layer: Layer) -> dict[str, ArrayLike]:
    """Return every array, keyed by the name that it has as an input with `weight_inputs`."""
    arrays: dict[str, ArrayLike] = {}
    for prefix, cell in _directions(layer).items():
        for name, given in vars(cell).items():
            if name in PER_GATE:
                arrays |= {f"{prefix}{gate}_{name}": array for gate, array in given.items()}
            elif given is not None:
                arrays[prefix + name] = given
    return arrays


def _directions(layer: Layer) -> dict[str, Cell]:
    """Return each direction's cell, keyed by the prefix of its names."""
    return {"fw_": layer.forward, "bw_": layer.backward} if layer.backward else {"": layer.forward}


def _check(layer: Layer) -> None:
    activations = get_args(ActivationName)
    require(layer.activation in activations, f"the activation must be one of {activations}")
    require(layer.batch > 0 and (layer.steps is None or layer.steps > 0), "sizes must be positive")
    for name in ("backward", "batch_major", "reverse", "lengths"):
        require(layer.steps or not getattr(layer, name), f"a single step cannot have {name}")
    for name in ("parallel_linking", "merged"):
        require(layer.backward or not getattr(layer, name), f"{name} needs two directions")
    require(not (layer.reverse and layer.backward), "reverse needs one direction")
    for cell in _directions(layer).values():
        require(not (cell.aux_weights and layer.parallel_linking), "choose one kind of linking")
        require(cell.projection is not None or not layer.projection_clip, "nothing is projected")
        for gate in (gate for name in PER_GATE for gate in getattr(cell, name)):
            require(gate in get_args(Gate), f"the gates are {get_args(Gate)}, and not {gate!r}")


class _ModelBuilder:
    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.dtype = F16 if layer.float16 else F32
        self.inputs: dict[str, Value] = {}
        self.parameters = {k: self._parameter(k, array) for k, array in parameters(layer).items()}

    def model(self) -> Model:
        layer, op = self.layer, self._op()
        sequences: dict[str, Value] = {}
        states: dict[str, Value] = {}
        for prefix in _directions(layer):
            with located(f"the {'backward' if prefix == 'bw_' else 'forward'} cell"):
                half = replace(op, reverse=op.reverse or prefix == "bw_")
                y, h, c = half.on(self._operands(prefix))
            sequences[f"{prefix}y"] = y if layer.steps else ops.squeeze(y, 0)
            states |= {f"{prefix}h_out": h, f"{prefix}c_out": c} if layer.state_outputs else {}
        if layer.merged:
            sequences = {"y": ops.concat(list(sequences.values()), 2)}
        inputs = self.inputs | (self.parameters if layer.weight_inputs else {})
        inputs = {name: inputs[name] for name in ("x", "aux") if name in inputs} | inputs
        outputs = sequences | states
        stamp(outputs.values(), Origin("the LSTM"))
        graph = Graph(tuple(inputs.values()), tuple(outputs.values()))
        ports = tuple(map(Port, inputs)), tuple(map(Port, outputs))
        return Model(graph, *ports, (), annotations={RELAXED: layer.relaxed})

    def _op(self) -> Lstm:
        layer, activation = self.layer, ops.Activation(self.layer.activation)
        clips = ("cell_clip", "projection_clip", "gate_clip")
        bounds = (float(self.dtype.type(getattr(layer, name) or 0)) or None for name in clips)
        return Lstm(
            candidate=activation,
            output=activation,
            time_major=not layer.batch_major,
            reverse=layer.reverse,
            single_step=not layer.steps,
            partner=next_serial() if layer.backward else None,
            **dict(zip(clips, bounds)),  # type: ignore[arg-type]
        )

    def _parameter(self, name: str, array: ArrayLike) -> Value:
        try:
            value = constant(array, self.dtype)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name} is not an array of numbers: {error}") from error
        rank = 2 if name.endswith(("weights", "recurrent", "projection")) else 1
        require(value.rank == rank, f"{name} must have rank {rank}, not be {value.type}")
        return Value(value.type) if self.layer.weight_inputs else value

    def _input(self, name: str, shape: Shape) -> Value:
        type_ = TensorType(I32 if name == "lengths" else self.dtype, shape)
        check_type(type_)
        return self.inputs.setdefault(name, Value(type_))

    def _sequence(self, name: str, weights: list[Value]) -> Value:
        layer, width = self.layer, weights[0].shape[1]
        if not layer.steps:
            return ops.unsqueeze(self._input(name, (layer.batch, width)), 0)
        leading = (layer.batch, layer.steps) if layer.batch_major else (layer.steps, layer.batch)
        return self._input(name, (*leading, width))

    def _operands(self, prefix: str) -> Operands[Value]:
        layer, given = self.layer, self.parameters.get
        gates = {name: tuple(given(f"{prefix}{g}_{name}") for g in Lstm.gates) for name in PER_GATE}
        weights, aux_weights = present(gates["weights"]), present(gates["aux_weights"])
        require(weights, "there are no weights")
        projection, units = given(f"{prefix}projection"), weights[0].shape[0]
        outputs = projection.shape[0] if projection else units
        return Operands(
            x=self._sequence("aux" if prefix == "bw_" and layer.parallel_linking else "x", weights),
            aux=self._sequence("aux", aux_weights) if aux_weights else None,
            projection=projection,
            projection_bias=given(f"{prefix}projection_bias"),
            h=self._input(f"{prefix}h", (layer.batch, outputs)) if layer.h_input else None,
            c=self._input(f"{prefix}c", (layer.batch, units)) if layer.c_input else None,
            lengths=self._input("lengths", (layer.batch,)) if layer.lengths else None,
            **gates,  # type: ignore[arg-type]
        )
