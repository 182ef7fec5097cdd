"""Reading `keep * old + write * new`, the update of an LSTM's cell and of a GRU's state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from lstmconv import ops
from lstmconv.passes.recover.activations import Activated, read_activation
from lstmconv.passes.recover.tracing import Tracer, View


@dataclass(frozen=True)
class StateUpdate:
    """`keep` and `old` are absent on a first step that has lost them to zero state."""

    write: Activated
    new: View
    keep: Activated | None = None
    old: View | None = None

    @property
    def is_coupled(self) -> bool:
        return self.keep == ~self.write


def read_state_updates(tracer: Tracer, view: View) -> Iterator[StateUpdate]:
    """Every way to read the view. Which share is the old one is for the caller to judge."""
    if choice := tracer.operands(view, ops.where):  # PyTorch's lerp chooses between two formulas
        others = list(_plain_updates(tracer, choice[2]))
        return (
            state_update
            for state_update in _plain_updates(tracer, choice[1])
            if state_update in others
        )
    return _plain_updates(tracer, view)


def _plain_updates(tracer: Tracer, view: View) -> Iterator[StateUpdate]:
    for (gate, x), (other_gate, other) in _shares(tracer, view):
        yield StateUpdate(gate, x, other_gate, other)
        yield StateUpdate(other_gate, other, gate, x)
    for gate, x in read_gated(tracer, _without_zero_share(tracer, view)):
        yield StateUpdate(gate, x)


def _without_zero_share(tracer: Tracer, view: View) -> View:
    """A zero state may have swallowed its gate's last factor, so that the gate is unreadable."""
    for share, other in tracer.either_way(view, ops.add):
        if 0 in map(tracer.scalar, tracer.operands(other, ops.mul)):
            return share
    return view


def read_gated(tracer: Tracer, view: View) -> Iterator[tuple[Activated, View]]:
    """The ways to read a view as a gate times something. `x - g * x` is `(1 - g) * x`."""
    yield from _products(tracer, view)
    for base, sign, rest in _sums(tracer, view):
        for gate, x in _products(tracer, rest):
            taken = [x] if sign < 0 else tracer.operands(x, ops.neg)
            if taken and tracer.same(taken[0], base):
                yield ~gate, base


def _shares(tracer: Tracer, view: View) -> Iterator[tuple[tuple[Activated, View], ...]]:
    for base, sign, rest in _sums(tracer, view):
        for gate, x in read_gated(tracer, rest):
            if sign > 0:
                yield from (((gate, x), share) for share in read_gated(tracer, base))
            ends = tracer.operands(x, ops.sub)[::sign]
            if ends and tracer.same(ends[1], base):  # base + gate * (goal - base)
                yield (gate, ends[0]), (~gate, base)


def _sums(tracer: Tracer, view: View) -> Iterator[tuple[View, int, View]]:
    for a, b in tracer.either_way(view, ops.add):
        yield a, 1, b
    if operands := tracer.operands(view, ops.sub):
        yield operands[0], -1, operands[1]


def _products(tracer: Tracer, view: View) -> Iterator[tuple[Activated, View]]:
    for factor, x in tracer.either_way(view, ops.mul):
        if gate := read_activation(tracer, factor):
            yield gate, x
