"""Symbolic sizes. A size is an `int`, or a polynomial in symbols, quotients and minima."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, reduce
from types import MappingProxyType
from typing import Any, TypeAlias, TypeVar

from lstmconv import limits
from lstmconv.errors import InvalidModelError, require

T = TypeVar("T")
_PROOF_DEPTH = 4


@dataclass(frozen=True)
class Symbol:
    """A size that is known only at run time. This base class stands for an input's dynamic axis."""

    name: str
    minimum: float = 0
    declared_as: str = field(default="", compare=False)
    """Holds the file's name for the axis, if another axis has the same name."""
    is_checked: bool = field(default=False, compare=False)
    """The source lets the axes with this size differ, so a call must fail where they do."""

    def __str__(self) -> str:
        return self.name

    @property
    def dim(self) -> Expr:
        return _atom(self)


@dataclass(frozen=True)
class LoopCounter(Symbol):
    """The number of a loop's trip. While the body is traced, `counting` bounds it."""


@dataclass(frozen=True)
class DataSymbol(Symbol):
    """A size that depends on the data. A value defines it, and whatever uses it depends on that."""

    definition: Definition = field(default_factory=lambda: Definition(), compare=False, repr=False)


@dataclass
class Definition:
    value: Any = None
    """The defining `Value` sets this when it is created, which is after its type is inferred."""
    axis: int | None = None
    """The size is that of this axis. If it is None, the size is the value's only element."""


@dataclass(frozen=True)
class Quotient:
    left: Dim
    right: Dim
    truncates: bool = False
    """If set, the quotient is rounded towards zero instead of down."""

    def __str__(self) -> str:
        left, right = self.left, self.right
        return f"trunc(({left})/({right}))" if self.truncates else f"(({left})//({right}))"


@dataclass(frozen=True)
class Min:
    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"min({self.left},{self.right})"


@dataclass(frozen=True)
class Broadcasted:
    """The size that two sizes broadcast to. If one is 1, it is the other, even if that is 0."""

    left: Dim
    right: Dim

    def __str__(self) -> str:
        return f"broadcast({self.left},{self.right})"


Atom: TypeAlias = Symbol | Quotient | Min | Broadcasted
Term: TypeAlias = tuple[tuple[Atom, ...], int]


@dataclass(frozen=True)
class Expr:
    """A sum of terms, each a product of atoms times a coefficient. Never a plain number."""

    terms: tuple[Term, ...]

    def __add__(self, other: Dim) -> Dim:
        return self if other == 0 else _sum([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        if isinstance(other, int) and all(0 < abs(m * other) < 2**63 for _, m in self.terms):
            return Expr(tuple((atoms, m * other) for atoms, m in self.terms))  # stays sorted
        return _sum((a + b, m * n) for a, m in self.terms for b, n in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    @cached_property
    def _text(self) -> str:
        products = (
            "*".join(map(str, atoms if factor == 1 and atoms else (factor, *atoms)))
            for atoms, factor in self.terms
        )
        return "+".join(products).replace("+-", "-")

    def __repr__(self) -> str:
        return self._text


Dim: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Dim, ...]
Bindings: TypeAlias = Mapping[Symbol, Dim]


class ImpliedSizeError(InvalidModelError):
    """The graph works only if `symbol` equals `size`. Importers bind it and start again."""

    symbol: Symbol
    size: Dim


def _atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def _terms(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Expr) else (((), int(dim)),)


def _atoms(dim: Dim) -> list[Atom]:
    return [atom for atoms, _ in _terms(dim) for atom in atoms]


def _sum(terms: Iterable[Term]) -> Dim:
    factors: dict[tuple[Atom, ...], int] = defaultdict(int)
    for atoms, factor in terms:
        factors[tuple(sorted(atoms, key=str)) if len(atoms) > 1 else atoms] += factor
    kept = [term for term in factors.items() if term[1]]
    if not any(atoms for atoms, _ in kept):
        return factors[()]
    if len(kept) > 1:
        kept.sort(key=lambda term: (not term[0], [*map(str, term[0])]))
    result = Expr(tuple(kept))
    what, hint = "the length of a size's formula", "export the model with fixed sizes"
    limits.check(len(str(result)), limits.FORMULA, what, hint)
    return result


def divide(left: Dim, right: Dim) -> Dim | None:
    """Return the quotient if the division provably leaves no remainder, and otherwise None."""
    if right == 0:
        return None
    if isinstance(left, int) and isinstance(right, int):
        return None if left % right else left // right
    right_atoms, right_factor = _terms(right)[0]
    parts = [
        (tuple((Counter(atoms) - Counter(right_atoms)).elements()), factor // right_factor)
        for atoms, factor in _terms(left)
        if Counter(right_atoms) <= Counter(atoms)
    ]
    return next((q for q in (_sum(parts), _sum(parts[:1])) if q * right == left), None)


def floor_divide(left: Dim, right: Dim) -> Dim:
    require(right != 0, "a size is divided by zero")
    if isinstance(left, int) and isinstance(right, int):
        return left // right
    if (exact := divide(left, right)) is not None:
        return exact
    # Multiples of the divisor move out of the constant term, so equal quotients have one form.
    whole = dict(_terms(left)).get((), 0) // right if isinstance(right, int) else 0
    return _atom(Quotient(left - whole * right, right)) + whole


def truncating_divide(left: Dim, right: Dim) -> Dim | None:
    """Divide and round towards zero. Return None if the divisor's sign is unknown."""
    require(right != 0, "a size is divided by zero")
    if (exact := divide(left, right)) is not None:
        return exact
    if at_least(-right, 1):
        return truncating_divide(-left, -right)
    if not at_least(right, 0):
        return None
    if at_least(0, left):
        return -(-left // right)
    return left // right if at_least(left, 0) else _atom(Quotient(left, right, truncates=True))


_NONE: Bindings = MappingProxyType({})
_last_trips = ContextVar("last trips", default=_NONE)


@contextmanager
def counting(counter: Symbol, trips: Dim | None) -> Iterator[None]:
    """Let proofs use that `counter` is below `trips`, as it is inside the loop's body."""
    known = {} if trips is None else {counter: unclamped(trips) - 1}
    token = _last_trips.set({**_last_trips.get(), **known})
    try:
        yield
    finally:
        _last_trips.reset(token)


def lower_bound(dim: Dim, depth: int = _PROOF_DEPTH, last_trips: Bindings = _NONE) -> float:
    """Return a proved lower bound. Quotients and minima are expanded, as their parts may cancel."""
    bound = _termwise_bound(dim)
    for atoms, factor in _terms(dim) if depth else ():
        match atoms:
            case [Quotient(left, int() as right, False)] if right > 0 and factor % right == 0:
                # k * (a // k) lies between a - k + 1 and a.
                cases = [factor // right * (left - (right - 1 if factor > 0 else 0))]
            case [Min(left, right)]:
                cases = [factor * left, factor * right]
            case [LoopCounter() as counter] if factor < 0 and counter in last_trips:
                cases = [factor * last_trips[counter]]
            case _:
                continue
        rest = dim - _sum([(atoms, factor)])
        bounds = [lower_bound(rest + case, depth - 1, last_trips) for case in cases]
        return max(bound, min(bounds) if factor > 0 else max(bounds))
    return bound


def _termwise_bound(dim: Dim) -> float:
    bound = 0.0
    for atoms, factor in _terms(dim):
        bounds = [_atom_bound(atom) for atom in atoms]
        if atoms and (factor < 0 or (len(atoms) > 1 and min(bounds) < 0)):
            return -math.inf
        bound += factor * math.prod(bounds)
    return bound


@lru_cache(maxsize=1024)
def _atom_bound(atom: Atom) -> float:
    if isinstance(atom, Symbol):
        return atom.minimum
    left, right = lower_bound(atom.left), lower_bound(atom.right)
    if isinstance(atom, Min | Broadcasted):
        return min(left, right)
    if isinstance(atom.right, int) and right > 0 and left > -math.inf:
        return left // right
    return 0 if left >= 0 and right > 0 else -math.inf


def at_least(left: Dim, right: Dim) -> bool:
    """Return whether `left >= right` can be proved."""
    gap = left - right
    if not isinstance(gap, Expr):
        return gap >= 0
    last_trips = _last_trips.get()
    return lower_bound(gap, _PROOF_DEPTH + len(last_trips), last_trips) >= 0


def minimum(left: Dim, right: Dim) -> Dim:
    if at_least(left, right):
        return right
    return left if at_least(right, left) else _atom(Min(left, right))


def maximum(left: Dim, right: Dim) -> Dim:
    """Return the larger size. Of two clamps in a row, one is dropped if the other covers it."""
    for one, other in _maxima(left):
        if at_least(right, other):
            return maximum(one, right)
    return left + right - minimum(left, right)


def _maxima(dim: Dim) -> Iterator[tuple[Dim, Dim]]:
    """Yield each pair of sizes of which `dim` is the maximum, in both orders."""
    for atoms, factor in _terms(dim):
        match atoms:
            case [Min(left, right) as atom] if factor < 0:
                a, b = (dim + factor * (side - _atom(atom)) for side in (left, right))
                yield from ((a, b), (b, a))


def unclamped(dim: Dim) -> Dim:
    """Return a size without its clamp at 0, for a caller that knows it not to act."""
    return next((one for one, other in _maxima(dim) if other == 0), dim)


def if_filled(dim: Dim, *sizes: Dim) -> Dim:
    """Simplify a formula for the case that none of `sizes` is 0."""
    filled = _filled(sizes)
    back = {replace(symbol, minimum=1): symbol.dim for symbol in filled}
    return substitute(substitute(dim, filled), back)


def at_least_if_filled(left: Dim, right: Dim, *sizes: Dim) -> bool:
    """Return whether `left >= right` can be proved for the case that none of `sizes` is 0."""
    return at_least(left, right) or at_least(substitute(left - right, _filled(sizes)), 0)


def _filled(sizes: Shape) -> dict[Symbol, Dim]:
    """Map each axis without which a size is empty to a symbol that is 1 at least."""
    needed = (s for n in sizes for s in symbols_in([n]) if _is_empty_without(n, s))
    return {s: replace(s, minimum=1).dim for s in needed if type(s) is Symbol and s.minimum < 1}


def _is_empty_without(size: Dim, symbol: Symbol) -> bool:
    with suppress(InvalidModelError):  # the symbol may be a divisor
        return at_least(0, substitute(size, {symbol: 0}))
    return False


def shortened(dim: Dim) -> Dim:
    """Drop what a formula holds only for empty axes, if its value stays the same there too."""
    axes = [symbol for symbol in symbols_in([dim]) if type(symbol) is Symbol]
    if is_plain(dim) or not axes:
        return dim
    sizes = [symbol.dim for symbol in axes]
    short = if_filled(dim, *sizes)
    with suppress(InvalidModelError):
        for each in (short, maximum(short, 0))[: 1 + at_least_if_filled(short, 0, *sizes)]:
            if all(substitute(each, {s: 0}) == substitute(dim, {s: 0}) for s in axes):
                return each
    return dim


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def replace_at(items: tuple[T, ...], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


def as_symbol(dim: Dim) -> Symbol | None:
    match _terms(dim):
        case [[[Symbol() as symbol], 1]]:
            return symbol
    return None


def as_capped(dim: Dim) -> tuple[int, Dim] | None:
    """Return (n, size) if `dim` is `min(n, size)` for a number n."""
    match _terms(dim):
        case [[[Min(int() as cap, other) | Min(other, int() as cap)], 1]]:
            return cap, other
    return None


def symbols_in(dims: Iterable[Dim]) -> list[Symbol]:
    """Return the symbols in order of first appearance."""
    found: list[Symbol] = []
    for atom in (atom for dim in dims for atom in _atoms(dim)):
        found += [atom] if isinstance(atom, Symbol) else symbols_in([atom.left, atom.right])
    return list(dict.fromkeys(found))


def depends_on(dim: Dim, symbols: Container[Symbol]) -> bool:
    return any(symbol in symbols for symbol in symbols_in([dim]))


def depends_on_data(*dims: Dim) -> bool:
    return any(isinstance(symbol, DataSymbol) for symbol in symbols_in(dims))


def may_be_zero(*dims: Dim) -> bool:
    """Return whether a size is 0 for ordinary inputs, so that a call must not fail on that."""
    return 0 in dims or depends_on_data(*dims)


def is_negative(dim: Dim) -> Dim:
    """Return 1, 0 or a formula for either."""
    return minimum(maximum(-dim, 0), 1)


def is_counted(dim: Dim) -> bool:
    """Return whether the size depends on a loop's counter."""
    return any(isinstance(symbol, LoopCounter) for symbol in symbols_in([dim]))


def substitute(dim: Dim, bindings: Bindings) -> Dim:
    def resolve(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            size = bindings.get(atom, atom.dim)
            return _checked(size) if atom.is_checked else size
        left, right = substitute(atom.left, bindings), substitute(atom.right, bindings)
        if isinstance(atom, Min):
            return minimum(left, right)
        if isinstance(atom, Broadcasted):
            return _broadcast_sizes(left, right)
        truncated = truncating_divide(left, right) if atom.truncates else None
        return floor_divide(left, right) if truncated is None else truncated

    if not isinstance(dim, Expr):
        return dim
    return sum(factor * product(map(resolve, atoms)) for atoms, factor in dim.terms)


def estimate(dim: Dim, guesses: Bindings) -> int:
    """Return the size at a guess for each symbol, or 1 if it would be divided by zero there."""
    try:
        return static([substitute(dim, guesses)])[0]
    except InvalidModelError:
        return 1


_accepts_implied: ContextVar[Callable[[Symbol, Dim], bool] | None] = ContextVar(
    "implied sizes", default=None
)


@contextmanager
def accepting_implied(accepts: Callable[[Symbol, Dim], bool]) -> Iterator[None]:
    """Let `unify` go on past an implied size, if the caller will bind the symbol to it later."""
    token = _accepts_implied.set(accepts)
    try:
        yield
    finally:
        _accepts_implied.reset(token)


def unify(left: Dim, right: Dim, why: str, is_checked: bool = False) -> Dim:
    """Return the common size of two things that must be equal.

    Formulas that are neither equal nor solvable are trusted: where they differ at run time,
    the source model fails as well. A tie `is_checked` if the source lets the two differ.
    """
    if left == right:
        return left
    difference = left - right
    require(not at_least(difference, 1) and not at_least(-difference, 1), why)
    symbols = symbols_in([left, right])
    for symbol in reversed(symbols) if all(type(each) is Symbol for each in symbols) else ():
        if symbol in symbols_in(_atom(a) for a in _atoms(difference) if not isinstance(a, Symbol)):
            continue
        rest = substitute(difference, {symbol: 0})
        slope = divide(difference - rest, symbol.dim)
        if slope is None or symbol in symbols_in([slope]):
            continue
        size = divide(-rest, slope) if at_least(slope, 0) or at_least(-slope, 0) else None
        if size is not None and (isinstance(size, int) or as_symbol(size)):
            require(at_least(size, 0), why)
            size = _checked(size) if is_checked else size
            if size == 0 or ((accepts := _accepts_implied.get()) and accepts(symbol, size)):
                break
            error = ImpliedSizeError(why)
            error.symbol, error.size = symbol, size
            raise error
    return right if isinstance(right, int) else left


def _checked(size: Dim) -> Dim:
    symbol = as_symbol(size)
    return replace(symbol, is_checked=True).dim if symbol and type(symbol) is Symbol else size


def assume_equal(size: Dim) -> Dim:
    """Tie the input axes that broadcast to this size, if a model is being imported."""
    parts = broadcast_parts(size)
    if not _accepts_implied.get() or any(type(as_symbol(part)) is not Symbol for part in parts):
        return size
    return reduce(lambda a, b: unify(a, b, f"the sizes {a} and {b} must be equal", True), parts)


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, dim in enumerate(shape, rank - len(shape)):
            pair = result[axis], dim
            if 1 not in pair and pair[0] != dim and cannot_stretch(*pair):
                listed = " and ".join(str(list(each)) for each in shapes)
                unify(*pair, f"shapes {listed} do not broadcast")
            result[axis] = _broadcast_sizes(*pair)
    is_wide = rank == 2 and isinstance(result[1], int) and result[1] != 1
    if is_wide and all(shape[1] != 1 for shape in shapes if len(shape) == 2 and shape[0] != 1):
        result[0] = assume_equal(result[0])  # a cell's operator has one batch for all its gates
    return tuple(result)


def cannot_stretch(left: Dim, right: Dim) -> bool:
    """Return whether two sizes that broadcast are equal. An input axis takes a number it meets."""
    if isinstance(left, int) or isinstance(right, int):
        return all(at_least(size, 2) or is_plain(size) for size in (left, right))
    return at_least(left, 2) and at_least(right, 2)


def _broadcast_sizes(left: Dim, right: Dim) -> Dim:
    """Return the size that two sizes broadcast to, given that they do."""
    if left in (1, right):
        return right
    for one, other in ((left, right), (right, left)):
        if other == 1 or (isinstance(one, int) and one != 1):
            return one
    for one, other in ((left, right), (right, left)):
        is_flag = at_least(1, other) and at_least(other, minimum(one, 1))
        if at_least(one, 2) or is_flag or one == unclamped(other) or _spells_out(other, one):
            return one
    parts = sorted({*broadcast_parts(left), *broadcast_parts(right)}, key=str)
    return reduce(lambda a, b: _atom(Broadcasted(a, b)), parts)


def _spells_out(formula: Dim, size: Dim) -> bool:
    """Return whether a formula computes a broadcast size in the way that the writers do."""
    parts = broadcast_parts(size)
    return len(parts) > 1 and formula == reduce(
        lambda a, b: maximum(a, b) * minimum(minimum(a, b), 1), parts
    )


def broadcast_parts(dim: Dim) -> list[Dim]:
    """Return the sizes that broadcast to this one, or else only itself."""
    match _terms(dim):
        case [[[Broadcasted(left, right)], 1]]:
            return [*broadcast_parts(left), right]
    return [dim]


def as_declared(dim: Dim) -> str:
    """Format a size with the names that the file gives its axes, for inputs that are not empty."""
    dim = if_filled(dim, *(symbol.dim for symbol in symbols_in([dim])))
    shared = {s: Symbol(s.declared_as).dim for s in symbols_in([dim]) if s.declared_as}
    return str(substitute(dim, shared))


def is_plain(dim: Dim) -> bool:
    """Return whether the size is a polynomial in symbols, with no quotient or minimum."""
    return all(isinstance(atom, Symbol) for atom in _atoms(dim))


def is_long(dim: Dim) -> bool:
    """Return whether a formula is better computed step by step, as each clamp may double it."""
    return len(str(dim)) > limits.FORMULA // 16


def is_static(dims: Iterable[Dim]) -> bool:
    return not any(isinstance(dim, Expr) for dim in dims)


def static(dims: Iterable[Dim]) -> tuple[int, ...]:
    """Narrow the type of sizes that the caller knows to be numbers."""
    return tuple(int(dim) for dim in dims)  # type: ignore[arg-type]
