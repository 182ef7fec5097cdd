"""Wrap JSON values with their place in the file, so that an error can point at them."""

from __future__ import annotations

import difflib
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import numpy as np

from lstmconv.errors import InvalidModelError
from lstmconv.ir import F32, Array, DType

T = TypeVar("T")
_NON_FINITE = ("inf", "-inf", "nan")
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True)
class _Repeated:
    """Stands in for an object that has a key twice."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any] | _Repeated:
    members = dict(pairs)
    if len(members) == len(pairs):
        return members
    return _Repeated(Counter(key for key, _ in pairs).most_common(1)[0][0])


def _closest(word: str, known: Iterable[str]) -> str:
    names = list(known)
    close = difflib.get_close_matches(word[:_SHOWN_CHARACTERS], names, 1)
    return repr(close[0]) if close else "one of " + ", ".join(names)


@dataclass(slots=True)
class Field:
    raw: Any
    place: str = ""

    @classmethod
    def parse(cls, text: bytes) -> Field:
        try:
            return cls(json.loads(text, object_pairs_hook=_object))
        except json.JSONDecodeError as error:
            at = f"line {error.lineno}, column {error.colno}"
            raise InvalidModelError(f"this is not JSON: {error.msg}", at=at) from error
        except (ValueError, RecursionError) as error:
            raise InvalidModelError(f"this is not JSON: {error}") from error

    def fail(self, why: str, hint: str = "") -> NoReturn:
        raise InvalidModelError(why, at=self.place or "the top level", hint=hint)

    def expected(self, what: str, hint: str = "") -> NoReturn:
        shown = {dict: "an object", _Repeated: "an object", list: "a list"}.get(type(self.raw))
        self.fail(f"expected {what}, not {shown or json.dumps(self.raw)[:_SHOWN_CHARACTERS]}", hint)

    def _members(self) -> dict[str, Any]:
        if isinstance(self.raw, _Repeated):
            self.fail(f"the key {self.raw.key!r} is given twice", "keep one")
        if not isinstance(self.raw, dict):
            self.expected("an object")
        return self.raw

    def allow(self, *keys: str) -> None:
        for key in self._members():
            if key not in keys:
                self.fail(f"the key {key[:_SHOWN_CHARACTERS]!r} is unknown", _closest(key, keys))

    def __contains__(self, key: str) -> bool:
        return self._members().get(key) is not None

    def __getitem__(self, key: str) -> Field:
        if key not in self:
            self.fail(f"the key {key!r} is missing")
        return self.get(key, None)

    def get(self, key: str, default: object) -> Field:
        place = f"{self.place}.{key}" if self.place else key
        return Field(self.raw[key] if key in self else default, place)

    def entries(self) -> dict[str, Field]:
        return {key: self[key] for key in self._members() if key in self}

    def items(self) -> list[Field]:
        if not isinstance(self.raw, list):
            self.expected("a list")
        return [Field(item, f"{self.place}[{index}]") for index, item in enumerate(self.raw)]

    def text(self) -> str:
        if not isinstance(self.raw, str) or any("\ud800" <= each <= "\udfff" for each in self.raw):
            self.expected("text")
        return self.raw

    def flag(self) -> bool:
        if self.raw not in (0, 1):
            self.expected("true or false")
        return bool(self.raw)

    def integer(self, low: int = 0, high: int = 2**32 - 1) -> int:
        if type(self.raw) not in (int, float) or not low <= self.raw <= high or self.raw % 1:
            self.expected(f"a whole number from {low} to {high}")
        return int(self.raw)

    def real(self, dtype: DType = F32) -> float:
        if isinstance(self.raw, str) and self.raw.lower() in _NON_FINITE:
            return float(self.raw)
        if type(self.raw) not in (int, float):
            self.expected('a number, "inf", "-inf" or "nan"')
        try:
            with np.errstate(over="raise"):
                return float(dtype.type(self.raw))
        except ArithmeticError:
            self.expected(f"a number that fits {dtype}")

    def array(self, dtype: DType) -> Array:
        if dtype.kind == "f":
            return self._reals(dtype)
        if dtype.kind == "b":
            return np.array([item.flag() for item in self.items()], dtype)
        bounds = np.iinfo(dtype)
        return np.array([item.integer(bounds.min, bounds.max) for item in self.items()], dtype)

    def _reals(self, dtype: DType) -> Array:
        """Read a list of floats. Inline weights can be many, so plain numbers take a fast path."""
        if isinstance(self.raw, list) and set(map(type, self.raw)) <= {int, float}:
            most = float(np.finfo(dtype).max)
            if all(-most <= item <= most for item in self.raw):
                return np.array(self.raw, dtype)
        return np.array([item.real(dtype) for item in self.items()], dtype)

    def index(self, items: list[T], what: str) -> T:
        position = self.integer()
        if position >= len(items):
            self.fail(f"there is no {what} {position}; the list has {len(items)}, counted from 0")
        return items[position]

    def member(self, codes: Mapping[str, int], what: str) -> int:
        """Return the code of an enum's member, given by its name in any case, or by number."""
        if isinstance(self.raw, str):
            name = self.raw.upper().removeprefix("ANEURALNETWORKS_")
            if name not in codes:
                self.expected(what, _closest(name, codes))
            return codes[name]
        if type(self.raw) not in (int, float) or self.raw not in codes.values():
            self.expected(f"the name or the code of {what}")
        return int(self.raw)
