"""Bounds that stop a small file from asking for unbounded memory or time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from lstmconv.errors import LimitError

RANK = 16
INPUT_BYTES = 1 << 28
TENSOR_BYTES = 1 << 32
"""This bounds a computed tensor. Weights are bounded by the file that holds them."""
TENSOR_GROWTH = 256
"""A tensor may also be this many times its largest operand, as an audio sample's gates are."""
STORED_BYTES = 1 << 30
"""This bounds the constants that a file stands for, beyond its own size."""
FOLD_BYTES = 1 << 20
"""A constant is expanded past this size only in proportion to what it is made from."""
ARRAY_BYTES = 1 << 32
"""This bounds all the arrays in an `.npz` file, unpacked."""
SAMPLES = 10**6
"""This bounds what an iterator gives, as one may never end."""
FOLDED_BYTES = 1 << 28
"""This bounds the constants computed while reading, beyond 8 times the size of the files."""
WINDOW = 1 << 16
"""This bounds the places in one convolution kernel, or in a pool whose windows overlap."""
FORMULA = 10_000
"""This bounds the characters in the formula for one size."""
NESTING = 8
CALLS = 48
"""This bounds the nesting of functions."""
NESTED_NODES = 100_000
LOOP_STEPS = 1_000_000
"""A loop may take this many steps, beyond one for each element of its largest operand."""
UNROLLED_NODES = 200_000


def check(amount: int, limit: int, what: str, hint: str = "check that the file is intact") -> None:
    if amount > limit:
        raise LimitError(
            f"{what} is {amount:,}, over the limit of {limit:,}",
            hint=f"{hint}; docs/limits.md lists the limits",
        )


_on_fold: ContextVar[Callable[[int], None] | None] = ContextVar("fold meter", default=None)


@contextmanager
def metered_folding(file_bytes: Callable[[], int]) -> Iterator[None]:
    total = 0

    def count(size: int) -> None:
        nonlocal total
        total += size
        check(total, FOLDED_BYTES + 8 * file_bytes(), "the size in bytes of the computed constants")

    token = _on_fold.set(count)
    try:
        yield
    finally:
        _on_fold.reset(token)


def note_fold(size: int) -> None:
    if count := _on_fold.get():
        count(size)
