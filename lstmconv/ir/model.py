"""A whole model: a graph, the names of its inputs and outputs, and its hidden state."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lstmconv.errors import UsageError
from lstmconv.ir.dims import Symbol, symbols_in
from lstmconv.ir.graph import Graph, Value
from lstmconv.ir.types import Array


@dataclass(frozen=True)
class Port:
    """A model input or output."""

    name: str
    alias: str = ""
    """Another name that it answers to, such as that of a TFLite signature's tensor."""
    scratch: bool = False
    """An output whose contents mean nothing: zeros here, and never compared."""
    initial: Array | None = field(default=None, compare=False)
    """For a state that was made an input: what it starts as. It broadcasts to the shape."""

    def answers_to(self, name: str) -> bool:
        return name in (self.name, self.alias or self.name)


@dataclass(frozen=True, eq=False)
class State:
    """A value that the model keeps between calls. `initial` broadcasts to its shape."""

    name: str
    initial: Array
    streams: bool = False
    """The source meant it to be kept, as with a resource variable."""


@dataclass(frozen=True, eq=False)
class Model:
    """The graph's inputs are `inputs`, then one for each of `states`; its outputs likewise."""

    graph: Graph
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    states: tuple[State, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    """Facts for the application, such as a sample rate."""
    annotations: Mapping[str, Any] = field(default_factory=dict)
    """What only one format understands, under that format's own keys. Passes hand it on.

    A note names each that another format drops, unless its key starts with an underscore.
    """

    @property
    def input_values(self) -> tuple[Value, ...]:
        return self.graph.inputs[: len(self.inputs)]

    @property
    def output_values(self) -> tuple[Value, ...]:
        return self.graph.outputs[: len(self.outputs)]

    @property
    def state_values(self) -> list[tuple[Value, Value]]:
        """Each state's value before a call and after it."""
        graph = self.graph
        return list(zip(graph.inputs[len(self.inputs) :], graph.outputs[len(self.outputs) :]))

    @property
    def symbols(self) -> list[Symbol]:
        """The dynamic axes."""
        return symbols_in(dim for value in self.graph.inputs for dim in value.shape)

    def with_graph(self, graph: Graph) -> "Model":
        return replace(self, graph=graph)


def find_port(ports: Sequence[Port], name: str, kind: str) -> int:
    """The position of the input or output that the user means."""
    exact = [index for index, port in enumerate(ports) if port.name == name]
    for index in exact or (index for index, port in enumerate(ports) if port.answers_to(name)):
        return index
    listed = ", ".join(repr(port.name) for port in ports)
    raise UsageError(f"the model has no {kind} named {name!r}", hint=f"one of {listed}")
