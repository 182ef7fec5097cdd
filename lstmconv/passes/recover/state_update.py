"""Matches `keep * old + write * new`, the update of an LSTM's cell and of a GRU's state."""

from collections.abc import Iterator
from dataclasses import dataclass

from lstmconv import ops
from lstmconv.passes.recover.activations import Activated, read_activation
from lstmconv.passes.recover.tracing import Tracer, View


@dataclass(frozen=True)
class StateUpdate:
    """`keep` and `old` are None on a first step whose zero state was folded away."""

    write: Activated
    new: View
    keep: Activated | None = None
    old: View | None = None

    @property
    def is_coupled(self) -> bool:
        return self.keep == ~self.write


def read_state_updates(tracer: Tracer, view: View) -> Iterator[StateUpdate]:
    """Yield every way to read the view as an update. The caller decides which term is old."""
    if choice := tracer.operands(view, ops.where):  # PyTorch's lerp chooses between two formulas
        others = list(_plain_updates(tracer, choice[2]))
        return (update for update in _plain_updates(tracer, choice[1]) if update in others)
    return _plain_updates(tracer, view)


def _plain_updates(tracer: Tracer, view: View) -> Iterator[StateUpdate]:
    for (gate, x), (other_gate, other) in _gated_terms(tracer, view):
        yield StateUpdate(gate, x, other_gate, other)
        yield StateUpdate(other_gate, other, gate, x)
    for gate, x in read_gated(tracer, _without_zero_term(tracer, view)):
        yield StateUpdate(gate, x)


def _without_zero_term(tracer: Tracer, view: View) -> View:
    """Drop a term that is multiplied by 0, as folding may have left its gate unreadable."""
    for term, other in tracer.commuted_operands(view, ops.add):
        if 0 in map(tracer.scalar, tracer.operands(other, ops.mul)):
            return term
    return view


def read_gated(tracer: Tracer, view: View) -> Iterator[tuple[Activated, View]]:
    """Yield the ways to read a view as a gate times something. `x - g * x` is `(1 - g) * x`."""
    yield from _products(tracer, view)
    for base, sign, rest in _sums(tracer, view):
        for gate, x in _products(tracer, rest):
            taken = [x] if sign < 0 else tracer.operands(x, ops.neg)
            if taken and tracer.same(taken[0], base):
                yield ~gate, base


def _gated_terms(tracer: Tracer, view: View) -> Iterator[tuple[tuple[Activated, View], ...]]:
    for base, sign, rest in _sums(tracer, view):
        for gate, x in read_gated(tracer, rest):
            if sign > 0:
                yield from (((gate, x), term) for term in read_gated(tracer, base))
            ends = tracer.operands(x, ops.sub)[::sign]
            if ends and tracer.same(ends[1], base):  # base + gate * (goal - base)
                yield (gate, ends[0]), (~gate, base)


def _sums(tracer: Tracer, view: View) -> Iterator[tuple[View, int, View]]:
    for a, b in tracer.commuted_operands(view, ops.add):
        yield a, 1, b
    if operands := tracer.operands(view, ops.sub):
        yield operands[0], -1, operands[1]


def _products(tracer: Tracer, view: View) -> Iterator[tuple[Activated, View]]:
    for factor, x in tracer.commuted_operands(view, ops.mul):
        if gate := read_activation(tracer, factor):
            yield gate, x
