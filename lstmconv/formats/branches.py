"""Reads the two branches of an `If`. Axes that only one of them ties may differ in the other."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import product

from lstmconv import ops
from lstmconv.ir import Dim, EnsureSize, Graph, Symbol, Value, dims, replay
from lstmconv.ir.graph import next_serial
from lstmconv.ops.control import Branch, join_branches, outer_values

Accepts = Callable[[Symbol, Dim], bool]


def read_branches(
    condition: Value, then: Branch, otherwise: Branch, accepts: Accepts
) -> Sequence[Value]:
    """`accepts` is asked about an axis that a branch ties to a number."""
    if condition.data is not None:
        return ops.branch(condition, then, otherwise)
    mark = next_serial()
    a, b = (_Ties(accepts, lambda value: value.serial < mark) for _ in range(2))
    try:
        first, second = a.traced(then), b.traced(otherwise)
        first = a.applied(first, _symbols(second))
        second = b.applied(second, _symbols(first))
        results = join_branches(condition, first, second, a.is_outer)
    except Exception:  # the branches may be readable if the whole graph has these ties
        for group in (*a.groups, *b.groups):
            _tie(group, is_checked=True)
        raise
    for ours, theirs in product(a.groups, b.groups):
        _tie([s for s in ours if s in theirs], a.is_checked(ours) or b.is_checked(theirs))
    return results


class _Ties:
    """Gathers the axes that one branch ties to each other."""

    def __init__(self, accepts: Accepts, is_outer: Callable[[Value], bool]) -> None:
        self._accepts, self.is_outer = accepts, is_outer
        self.groups: list[list[Symbol]] = []
        self._checked: set[Symbol] = set()
        self._is_pending = False

    def is_checked(self, group: Sequence[Symbol]) -> bool:
        """Say whether the source lets some of these axes differ, even in this branch."""
        return not self._checked.isdisjoint(group)

    def traced(self, branch: Branch) -> tuple[Value, ...]:
        with dims.accepting_implied(self._gather):
            return tuple(branch())

    def _gather(self, symbol: Symbol, size: Dim) -> bool:
        if not (other := dims.as_symbol(size)):
            return self._accepts(symbol, size)
        met = [group for group in self.groups if symbol in group or other in group]
        joined = [*dict.fromkeys([*(each for group in met for each in group), other, symbol])]
        self.groups = [*(group for group in self.groups if group not in met), joined]
        self._checked |= {other} if other.is_checked else set()
        self._is_pending |= [joined] != met
        return True

    def applied(self, outputs: tuple[Value, ...], wanted: Collection[Symbol]) -> tuple[Value, ...]:
        """Trace the branch again with one symbol for each group, which is `wanted` if one is."""
        while self._is_pending:
            self._is_pending = False
            outer = outer_values(outputs, self.is_outer)
            held = {dims.as_symbol(dim) for value in outer for dim in value.shape}
            sizes: dict[Symbol, Dim] = {}
            for group in self.groups:
                # Only a tensor's axis can be checked, so a size that is no axis here is kept.
                unheld = [s for s in group if s not in held and self.is_checked(group)]
                _tie(unheld, is_checked=True)
                kept, *_ = *unheld, *(s for s in group if s in wanted), *group
                sizes |= {symbol: kept.dim for symbol in group if symbol != kept}
            inputs = [_ensured(value, sizes) for value in outer]
            outputs = self.traced(partial(replay, Graph(outer, outputs), inputs, sizes))
        return outputs


def _tie(symbols: Sequence[Symbol], is_checked: bool) -> None:
    """Tie axes in the graph around the `If`."""
    for symbol in symbols[1:]:
        why = f"the sizes {symbols[0]} and {symbol} must be equal"
        dims.unify(symbols[0].dim, symbol.dim, why, is_checked)


def _ensured(x: Value, sizes: dims.Bindings) -> Value:
    for axis, dim in enumerate(x.shape):
        x = EnsureSize(axis, dims.substitute(dim, sizes))(x)
    return x


def _symbols(values: Sequence[Value]) -> list[Symbol]:
    return dims.symbols_in(dim for value in values for dim in value.shape)
