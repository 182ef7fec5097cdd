"""Picks the kernels that a model's code uses out of the C files in `kernels`."""

import re
from functools import cache
from importlib.resources import files

_FILES = ("compiler.h", "integers.c", "fixed_point.c", "floats.c")
"""A definition uses only those before it."""
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
_FUNCTION, _MACRO = (
    re.compile(r"^static [\w ]+ \*?(\w+)\(", re.MULTILINE),
    re.compile(r"#define (\w+)"),
)


@cache
def definitions() -> dict[str, str]:
    """Map the name of each kernel or macro to its text."""
    found = {}
    for file in _FILES:
        text = (files(__package__) / "kernels" / file).read_text("utf-8")
        for definition in re.split(r"\n\n(?=/\*)", text)[1:]:
            name = _FUNCTION.search(definition) or _MACRO.search(definition)
            assert name
            found[name[1]] = definition.strip()
    return found


def words_of(code: str) -> set[str]:
    return set(re.findall(r"\w+", _COMMENT.sub("", code)))


def kernels_for(words: set[str]) -> list[str]:
    """Return the definitions that code with these words needs, in an order that compiles."""
    needed, used = set(words), []
    for name, text in reversed(definitions().items()):
        if name in needed:
            needed |= words_of(text)
            used.append(text)
    return used[::-1]
