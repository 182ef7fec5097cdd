"""A whole model: a graph, its inputs and outputs, and its state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from lstmconv.errors import UnsupportedError, UsageError
from lstmconv.ir.dims import Symbol, symbols_in
from lstmconv.ir.graph import Graph, Saturation, Value
from lstmconv.ir.types import Array


@dataclass(frozen=True)
class Port:
    """A model input or output."""

    name: str
    alias: str = ""
    """Options accept this second name, such as that of a TFLite signature's tensor."""
    scratch: bool = False
    """The contents of this output mean nothing, so they are never compared."""
    added: bool = field(default=False, compare=False)
    """The conversion added this port, so no option can name it."""

    def answers_to(self, name: str) -> bool:
        return name in (self.name, self.alias or self.name)


@dataclass(frozen=True, eq=False)
class State:
    """A value that the model keeps between calls. `initial` broadcasts to its shape."""

    name: str
    initial: Array
    deliberate: bool = False
    """The source means to keep it. Google's fused LSTMs keep theirs by accident."""


@dataclass(frozen=True, eq=False)
class StatePair:
    """An input, and the output of the call before that the caller feeds to it."""

    input: str
    output: str
    initial: Array | None = None
    """The real numbers for the first call, unless they are zeros. They broadcast to the shape."""


class Axes(NamedTuple):
    """Which axis of an input is time, and which is the batch."""

    time: int | None = None
    batch: int | None = None


@dataclass(frozen=True)
class Interface:
    """What a model's ports mean. It is found on loading, and written into every converted file."""

    state: tuple[StatePair, ...] = ()
    axes: Mapping[str, Axes] = field(default_factory=dict)
    """The keys are the names of inputs."""
    is_stream: bool = False
    """All that must last between calls is state already, so other layers start afresh."""


@dataclass(frozen=True, eq=False)
class Model:
    """The graph's inputs are `inputs`, then one for each of `states`; its outputs likewise."""

    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[State, ...] = ()
    interface: Interface = field(default_factory=Interface)
    metadata: Mapping[str, str] = field(default_factory=dict)
    """These are facts for the application, such as a sample rate."""
    annotations: Mapping[str, Any] = field(default_factory=dict)
    """These hold what only one format understands, under its own keys. Passes hand it on.

    A note names each that another format drops, unless its key starts with an underscore.
    """
    saturation: Saturation = field(default_factory=dict)
    """The file's runtime gives the largest float for an infinity at these places."""

    @property
    def input_values(self) -> tuple[Value, ...]:
        return self.graph.inputs[: len(self.inputs)]

    @property
    def output_values(self) -> tuple[Value, ...]:
        return self.graph.outputs[: len(self.outputs)]

    @property
    def state_values(self) -> list[tuple[Value, Value]]:
        """Give each hidden state's value before a call and after it."""
        graph = self.graph
        return list(zip(graph.inputs[len(self.inputs) :], graph.outputs[len(self.outputs) :]))

    @property
    def state_pairs(self) -> dict[int, int]:
        """Map the position of each state input to that of the output which feeds it."""
        inputs, outputs = (
            {port.name: k for k, port in enumerate(ports)} for ports in (self.inputs, self.outputs)
        )
        pairs = (p for p in self.interface.state if p.input in inputs and p.output in outputs)
        return dict(sorted((inputs[pair.input], outputs[pair.output]) for pair in pairs))

    def axes(self, position: int) -> Axes:
        return self.interface.axes.get(self.inputs[position].name, Axes())

    def initial_input(self, position: int) -> Array:
        """Give the real numbers that a state input takes on the first call."""
        name = self.inputs[position].name
        known = (pair.initial for pair in self.interface.state if pair.input == name)
        start = next((each for each in known if each is not None), np.zeros(()))
        shape = self.input_values[position].shape
        if any(n not in (1, dim) for n, dim in zip(start.shape[::-1], shape[::-1])):
            why = f"the initial state of {name!r} has shape {list(start.shape)}, not {list(shape)}"
            raise UnsupportedError(why, hint="export the model with these sizes")
        return start

    @property
    def symbols(self) -> list[Symbol]:
        """List the dynamic axes."""
        return symbols_in(dim for value in self.graph.inputs for dim in value.shape)

    def with_graph(self, graph: Graph) -> "Model":
        return replace(self, graph=graph)

    def with_interface(self, **changes: Any) -> "Model":
        return replace(self, interface=replace(self.interface, **changes))


def find_port(ports: Sequence[Port], name: str, kind: str) -> int:
    """Return the position of the input or output that the user means."""
    exact = [index for index, port in enumerate(ports) if port.name == name]
    for index in exact or (index for index, port in enumerate(ports) if port.answers_to(name)):
        return index
    listed = ", ".join(repr(port.name) for port in ports)
    raise UsageError(f"the model has no {kind} named {name!r}", hint=f"one of {listed}")
