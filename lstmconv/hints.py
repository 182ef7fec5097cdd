"""Options and hints as data, so that each caller sees them in its own syntax.

A library caller is told `shapes={'x': (1, 50, 8)}`, and a shell user `--shape x=1,50,8`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, TypeAlias


@dataclass(frozen=True, eq=False)
class Option:
    """One of the library's keywords, with the value to give it or just named."""

    keyword: str
    value: Any = None

    def __str__(self) -> str:
        return syntax()(self)


class Hint:
    """Words around options: each `{}` of the template takes one of the parts."""

    def __init__(self, template: str, *parts: object) -> None:
        self.template, self.parts = template, parts

    def __str__(self) -> str:
        return self.template.format(*self.parts)


class Together(Hint):
    """Options that are to be given at once."""

    def __init__(self, *options: Option) -> None:
        separator = ", " if syntax() is as_keyword else " "
        super().__init__(separator.join(["{}"] * len(options)), *options)


def worded(*, library: str, shell: str) -> str:
    """Choose a text, where more than the options' names differs between the two callers."""
    return library if syntax() is as_keyword else shell


def python_line(code: str, file: PurePath) -> str:
    """Make a command for any shell, Windows' too. The code has `{file}` in single quotes."""
    name = re.sub(r"""['"`$%!\\\x00-\x1f]""", lambda m: f"\\x{ord(m[0]):02x}", file.as_posix())
    return 'python -c "' + code.replace("{file}", name) + '"'


Advice: TypeAlias = str | Option | Hint
Syntax: TypeAlias = Callable[[Option], str]


def as_keyword(option: Option) -> str:
    return f"`{option.keyword}`" if option.value is None else f"{option.keyword}={option.value!r}"


_syntax: ContextVar[Syntax] = ContextVar("option syntax", default=as_keyword)


def syntax() -> Syntax:
    return _syntax.get()


@contextmanager
def using(chosen: Syntax) -> Iterator[None]:
    token = _syntax.set(chosen)
    try:
        yield
    finally:
        _syntax.reset(token)
