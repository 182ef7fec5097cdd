"""Match the inputs and outputs of one model with those of another."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from lstmconv.ir import Model, Port, TensorType, Value, dims

_MAX_GUESSES = 24


@dataclass(frozen=True)
class PortRef:
    """An input or an output, with its position among them."""

    index: int
    port: Port
    type: TensorType

    def __str__(self) -> str:
        return repr(self.port.name)


Match = list[tuple[PortRef, PortRef]]

# These tests for the same name run in order, from the most certain to the least.
_SAME_NAME: tuple[Callable[[Port, Port], bool], ...] = (
    lambda a, b: a.name == b.name,
    lambda a, b: a.name == b.name.removesuffix("_out") or b.name == a.name.removesuffix("_out"),
    lambda a, b: b.answers_to(a.name) or b.answers_to(a.alias or a.name),
)


def inputs_of(model: Model) -> list[PortRef]:
    return _refs(model.inputs, model.input_values)


def _refs(ports: Sequence[Port], values: Sequence[Value]) -> list[PortRef]:
    return [PortRef(k, port, value.type) for k, (port, value) in enumerate(zip(ports, values))]


def compared_outputs(ours: Model, theirs: Model) -> tuple[list[PortRef], list[PortRef]]:
    """Return each model's outputs, without NNAPI's scratch output or its counterpart."""
    scratch = {port.name for port in ours.outputs + theirs.outputs if port.scratch}
    first, second = (
        [ref for ref in _refs(model.outputs, model.output_values) if ref.port.name not in scratch]
        for model in (ours, theirs)
    )
    return first, second


def shapes_agree(a: TensorType, b: TensorType) -> bool:
    """Return whether the shapes can be equal. A scalar matches [1], as NNAPI has no rank 0."""
    if {a.shape, b.shape} == {(), (1,)}:
        return True
    pairs = zip(a.shape, b.shape)
    return a.rank == b.rank and all(m == n or not dims.is_static((m, n)) for m, n in pairs)


def by_name(ours: Sequence[PortRef], theirs: Sequence[PortRef]) -> Match:
    match: Match = []
    for same in _SAME_NAME:
        free, offered = unmatched(ours, theirs, match)
        for ref in free:
            if partner := next((each for each in offered if same(ref.port, each.port)), None):
                offered.remove(partner)
                match.append((ref, partner))
    return match


def by_shape(ours: Sequence[PortRef], theirs: Sequence[PortRef]) -> Iterator[Match]:
    """Yield the ways to pair each of `ours`, where possible, with a port of the same shape."""

    def extend(rest: Sequence[PortRef], offered: list[PortRef]) -> Iterator[Match]:
        if not rest:
            yield []
            return
        options = [each for each in offered if shapes_agree(rest[0].type, each.type)]
        if not options:
            yield from extend(rest[1:], offered)
        for partner in options:
            for tail in extend(rest[1:], [each for each in offered if each is not partner]):
                yield [(rest[0], partner), *tail]

    return itertools.islice(extend(ours, list(theirs)), _MAX_GUESSES)


def unmatched(
    ours: Sequence[PortRef], theirs: Sequence[PortRef], match: Match
) -> tuple[list[PortRef], list[PortRef]]:
    left, right = {a.index for a, _ in match}, {b.index for _, b in match}
    return [e for e in ours if e.index not in left], [e for e in theirs if e.index not in right]
