"""A table of reading or writing rules, filled by a decorator."""

from collections.abc import Callable
from typing import TypeVar

Key = TypeVar("Key")
Function = TypeVar("Function")


class Rules(dict[Key, Function]):
    def register(self, *keys: Key) -> Callable[[Function], Function]:
        def add(rule: Function) -> Function:
            self.update(dict.fromkeys(keys, rule))
            return rule

        return add
