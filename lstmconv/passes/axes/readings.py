"""A number in a file may or may not stand for a size that changes. This finds what it can mean.

The resize is tried with each reading. One that leaves the graph unable to take the new sizes is
ruled out. If two remain, and they differ at the new sizes, only the user can choose.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from lstmconv.choices import Assumption
from lstmconv.errors import (
    AmbiguousSizeError,
    Error,
    InvalidModelError,
    LimitError,
    Problem,
    UnsupportedError,
    UsageError,
)
from lstmconv.hints import Hint, Option
from lstmconv.ir import Bindings, Dim, Shape, Symbol, dims

T = TypeVar("T")
_MAX_ATTEMPTS = 32
_SAMPLED_SIZES = 64
"""A dynamic axis is tried at this many sizes, which shows each remainder of the usual strides."""


class Reading(NamedTuple):
    assumption: Assumption
    sizes: Shape
    """These are the numbers in question, as formulas."""
    meaning: str = ""


@dataclass
class Assumptions:
    """What the user says the numbers mean, and which ones a resize has asked about."""

    given: Mapping[str, Assumption] = field(default_factory=dict)
    settled: Sequence[Symbol] | None = ()
    """A stream must match its source at the file's own size of these axes. None stands for all."""
    computed: Collection[str] = ()
    """The file computes the numbers at these places from sizes, by formulas that reading folded."""
    copied: Collection[str] = ()
    """At these places, that formula is the size of one axis, or its root."""
    taken: dict[str, Assumption] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.given = {key_of(place): said for place, said in self.given.items()}

    def check_keys(self) -> None:
        for key in sorted(self.given.keys() - self.taken.keys()):
            hint = f"one of {', '.join(self.taken)}" if self.taken else "leave it out"
            why = f"{Option('assume')} names {key!r}, where no number has two readings"
            raise UsageError(why, hint=hint)


def key_of(place: str) -> str:
    """Return a name for a node that needs no quotes in a shell."""
    return re.sub(r"[\W_]+", "_", place.rpartition(" (")[0] or place, flags=re.ASCII).strip("_")


class Question(NamedTuple):
    place: str
    subject: str
    """Says what is in doubt. Without that, the first reading that works is the right one."""
    readings: Sequence[Reading]
    pick: int


class Chooser:
    """Answers one attempt's questions with `picks`, and then with each first reading."""

    def __init__(
        self, assumptions: Assumptions, old: Bindings, new: Bindings, picks: Sequence[int] = ()
    ) -> None:
        self.assumptions, self.old, self.picks = assumptions, old, picks
        settled = assumptions.settled
        self.new = {
            symbol: old[symbol] if settled is None or dims.as_symbol(size) in settled else size
            for symbol, size in new.items()
        }
        self.asked: list[Question] = []
        self.open: list[Question] = []
        self.refusals: list[Problem] = []
        """These hold if this attempt is kept, but they do not rule its readings out."""

    def start_again(self) -> None:
        self.asked, self.open, self.refusals = [], [], []

    def choose(self, place: str, subject: str, readings: Sequence[Reading]) -> Reading:
        key = key_of(place)
        if subject and len({each.sizes for each in readings}) > 1:
            self.assumptions.taken.setdefault(key, readings[0].assumption)
            if said := self.assumptions.given.get(key):
                readings, subject = [r for r in readings if r.assumption == said] or readings, ""
        distinct: dict[Shape, Reading] = {}
        for each in readings:
            distinct.setdefault(each.sizes, each)
        if len(distinct) == 1:
            return readings[0]
        pick = self.picks[len(self.asked)] if len(self.asked) < len(self.picks) else 0
        self.asked.append(Question(place, subject, [*distinct.values()], pick))
        return self.asked[-1].readings[pick]

    def decide(self, place: str, subject: str, readings: Sequence[Reading]) -> Reading:
        """Choose among readings that all work, as they change no shape."""
        count = len(self.asked)
        chosen = self.choose(place, subject, readings)
        if len(self.asked) > count and subject == self.asked[-1].subject:
            self.open += self.asked[-1:] if self.differ(*readings) else []
        return chosen

    def confirm(self, place: str, subject: str, meaning: str, size: Dim) -> None:
        """Ask for the user's word on the only reading that can be built. It concerns `size`."""
        only = Reading("fixed", (dims.substitute(size, self.old),), meaning)
        self.assumptions.taken.setdefault(key := key_of(place), "fixed")
        said = self.assumptions.given.get(key)
        if not self.differ(only, Reading("scales", (size,))):
            self.asked.append(Question(place, "" if said else subject, [only], 0))
        elif not said:
            self.open.append(Question(place, subject, [only], 0))
        elif said != "fixed":
            self.refusals.append(Problem(f"{subject}, and it cannot scale", place))

    def samples(self, sizes: Shape) -> set[Shape]:
        """Return these formulas at the new sizes. A dynamic axis is given many."""
        return {tuple(dims.substitute(size, each) for size in sizes) for each in self._sizes({})}

    def differ(self, first: Reading, *others: Reading) -> bool:
        pairs = [pair for each in others for pair in zip(first.sizes, each.sizes)]
        return any(
            dims.substitute(a - b, each) != 0 for each in self._sizes(self.old) for a, b in pairs
        )

    def _sizes(self, least: Bindings) -> list[Bindings]:
        dynamic = dims.symbols_in(self.new.values())
        return [
            {
                symbol: least.get(symbol, 0) + k * (1 + dynamic.index(named))
                if (named := dims.as_symbol(size))
                else size
                for symbol, size in self.new.items()
            }
            for k in range(_SAMPLED_SIZES if dynamic else 1)
        ]

    def conclude(self) -> None:
        """Raise unless these readings are the only ones that the file and the user allow."""
        if self.open:
            error = AmbiguousSizeError.of(map(_problem, self.open))
            error.nodes = tuple(dict.fromkeys(key_of(each.place) for each in self.open))
            raise error
        if self.refusals:
            raise UnsupportedError.of(self.refusals)
        doubts = (each for each in self.asked if each.subject)
        self.assumptions.taken |= {key_of(q.place): q.readings[q.pick].assumption for q in doubts}


def _problem(question: Question) -> Problem:
    meanings: dict[Assumption, str] = {}
    for each in (*question.readings[question.pick :], *question.readings):
        meanings.setdefault(each.assumption, each.meaning)
    key = key_of(question.place)
    lines = [Hint("{} if {}", Option("assume", {key: k}), text) for k, text in meanings.items()]
    return Problem(question.subject, question.place, ", or ".join(map(str, lines)))


class Search(Generic[T]):
    """Backtracks over the readings. `build` raises where those of its chooser do not work."""

    def __init__(self, start: Callable[[Sequence[int]], Chooser], build: Callable[[Chooser], T]):
        self._start, self._build = start, build
        self._errors: list[Error] = []
        self._gave_up = False

    def result(self) -> tuple[Chooser, T]:
        """Return the first attempt that works, with each question open that has another answer."""
        if not (found := self._first([])):
            raise self._errors[0]
        chooser, picks = found[0], [each.pick for each in found[0].asked]
        for k, question in enumerate(chooser.asked):
            readings, pick = question.readings, question.pick
            others = range(pick + 1, len(readings) if question.subject else 0)
            if any(
                self._first([*picks[:k], other]) or self._gave_up
                for other in others
                if chooser.differ(readings[pick], readings[other])
            ):
                chooser.open.append(question)
        return found

    def _first(self, kept: Sequence[int]) -> tuple[Chooser, T] | None:
        picks, self._gave_up = kept, False
        for _ in range(_MAX_ATTEMPTS):
            chooser = self._start(picks)
            try:
                return chooser, self._build(chooser)
            except LimitError:
                raise
            except (InvalidModelError, UnsupportedError, UsageError) as error:
                self._errors.append(error)
            asked = chooser.asked
            while len(asked) > len(kept) and asked[-1].pick + 1 == len(asked[-1].readings):
                asked.pop()
            if len(asked) <= len(kept):
                return None
            picks = [*(each.pick for each in asked[:-1]), asked[-1].pick + 1]
        self._gave_up = True
        return None
