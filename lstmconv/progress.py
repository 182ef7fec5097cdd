"""Long steps announce themselves here. Nothing shows unless the command line listens."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
Advance = Callable[[], None]
Listener = Callable[[str, int | None], AbstractContextManager[Advance]]
"""Given a step's title and its number of parts, shows the step while it runs."""

_listener: ContextVar[Listener | None] = ContextVar("progress listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def step(title: str, parts: int | None = None) -> AbstractContextManager[Advance]:
    listener = _listener.get()
    return listener(title, parts) if listener else nullcontext(lambda: None)


def track(items: Collection[T], title: str) -> Iterator[T]:
    with step(title, len(items)) as advance:
        for item in items:
            yield item
            advance()
