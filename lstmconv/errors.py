"""Every failure that lstmconv reports says where, why and what to try."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

from lstmconv.hints import Advice


@dataclass(frozen=True, init=False)
class Problem:
    """One cause of an error."""

    why: str
    at: str
    hint: str
    """This says what to try."""

    def __init__(self, why: str, at: str = "", hint: Advice = "") -> None:
        vars(self).update(why=why, at=at, hint=str(hint))

    def lines(self) -> list[str]:
        rows = {"at": self.at, "why": self.why, "try": self.hint}
        return [f"  {label:<5} {text}" for label, text in rows.items() if text]

    def __str__(self) -> str:
        return "\n".join(self.lines())


class Error(Exception):
    """Base of all lstmconv errors. `problems` lists every cause that was found."""

    def __init__(self, why: str, *, at: str = "", hint: Advice = "") -> None:
        super().__init__(why)
        self.title = ""
        self.problems = [Problem(why, at, hint)]

    @classmethod
    def of(cls, problems: Iterable[Problem]) -> Self:
        distinct = list(dict.fromkeys(problems))
        error = cls(distinct[0].why)
        error.problems = distinct
        return error

    def __str__(self) -> str:
        if not self.title and self.problems == [Problem(self.problems[0].why)]:
            return self.problems[0].why
        causes = "\n\n".join(map(str, self.problems))
        return f"{self.title or 'cannot continue'}\n{causes}"


class UsageError(Error):
    """An option or an input array does not fit the model."""


class InvalidModelError(Error):
    """A file is missing, damaged, or breaks the rules of its format."""


class LimitError(InvalidModelError):
    """A model asks for more than `lstmconv.limits` allows."""


class UnsupportedError(Error):
    """A valid model cannot be converted as asked."""


class AmbiguousSizeError(UnsupportedError):
    """Some numbers in a model may or may not stand for a size that is to change."""

    nodes: tuple[str, ...] = ()
    """`assume` takes these keys."""


class VerificationError(Error):
    """Two models that should agree compute different things."""

    verification: Any = None
    """`convert` sets this to the `Verification` that failed."""


class RuntimeCrashError(Error):
    """A real runtime died while it ran a model."""


class WriteError(Error):
    """A file could not be written."""


def require(condition: object, why: str) -> None:
    if not condition:
        raise InvalidModelError(why)


@contextmanager
def located(at: str) -> Iterator[None]:
    """Give a place to the problems that have none, so that rules need only say why."""
    try:
        yield
    except Error as error:
        error.problems = [replace(problem, at=problem.at or at) for problem in error.problems]
        raise


@contextmanager
def hinted(hint: Callable[[], str]) -> Iterator[None]:
    """Give a hint to the problems that have none."""
    try:
        yield
    except Error as error:
        error.problems = [replace(each, hint=each.hint or hint()) for each in error.problems]
        raise


@contextmanager
def titled(title: str) -> Iterator[None]:
    """Name the job that failed, unless an inner job has been named."""
    try:
        yield
    except Error as error:
        error.title = error.title or title
        error.problems = _grouped(error.problems)
        raise


def _grouped(problems: Iterable[Problem]) -> list[Problem]:
    """Keep one entry for each cause, with a count of its places."""
    places: dict[tuple[str, str], list[str]] = {}
    for problem in problems:
        places.setdefault((problem.why, problem.hint), []).append(problem.at)
    return [
        Problem(why, f"{first}, and {len(rest)} more" if rest else first, hint)
        for (why, hint), (first, *rest) in places.items()
    ]
