"""Takes the operators that a runtime lacks out of its profile, and checks that no file has them."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from lstmconv.errors import UnsupportedError, UsageError
from lstmconv.formats.files import Source
from lstmconv.formats.profile import Profile
from lstmconv.hints import Option
from lstmconv.ir import Node, OpKey, OpTable
from lstmconv.ops import Recurrent
from lstmconv.passes.kernels import Kernel
from lstmconv.passes.legalize.driver import lacking


@dataclass(frozen=True, kw_only=True)
class OperatorNames:
    """The operators of one format, and what is lost with each.

    One that is listed only in `known` has no other form, so a file that needs it is refused.
    """

    known: Collection[str]
    in_file: Callable[[Source], Iterable[str]]
    """This lists the operators of a file, in all its graphs."""
    ops: Mapping[str, Sequence[OpKey]]
    """These ops are written with that operator."""
    only_if: Mapping[str, Callable[[Node[Any]], object]] = field(default_factory=dict)
    """Only the nodes of those ops that pass this test need it."""
    pairs: Mapping[str, type[Recurrent]] = field(default_factory=dict)
    """That operator runs two directions of this layer."""
    fields: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The profile takes these values without that operator."""

    def without(self, names: Sequence[str], profile: Profile) -> Profile:
        """Return the profile of the same runtime, less these operators."""
        check_names(names, self.known)
        lost = {name: OpTable[bool].of((self.ops.get(name, ()), True)) for name in names}
        gone = {key for name in names if name not in self.only_if for key in lost[name]}
        unpaired = tuple(self.pairs[name] for name in names if name in self.pairs)

        def lacks(node: Node[Any]) -> str:
            used = (name for name in names if lost[name].find(node.op))
            return next((name for name in used if self.only_if.get(name, bool)(node)), "")

        changes = {k: v for name in names for k, v in self.fields.get(name, {}).items()}
        made = replace(
            profile,
            name=f"{profile.name} (without {', '.join(names)})",
            without_ops=frozenset(names),
            lacks=lacks,
            kernels=OpTable[Kernel]({k: v for k, v in profile.kernels.items() if k not in gone}),
            cells={k: v for k, v in profile.cells.items() if k not in gone},
            pairs=lambda a, b: not isinstance(a.op, unpaired) and profile.pairs(a, b),
            **changes,
        )
        if made.loops or made.integers.other_cells != "loop":
            return made
        return replace(made, integers=replace(made.integers, other_cells="unrolled"))

    def check_file(self, names: Sequence[str], path: Path, profile: Profile) -> None:
        """Refuse a file with one of these operators, which a writer may add on its own."""
        if found := sorted(set(names).intersection(self.in_file(Source.open(path)))):
            raise UnsupportedError.of(lacking(name, "this model", profile) for name in found)


def check_names(names: Iterable[str], known: Collection[str]) -> None:
    spellings = {name.upper().replace("_", ""): name for name in sorted(known)}
    for name in names:
        if name not in known:
            nearest = get_close_matches(str(name).upper().replace("_", ""), spellings, 3, 0)
            hint = " or ".join(str(Option("without_ops", [spellings[each]])) for each in nearest)
            why = f"the target's format has no operator {name!r}"
            raise UsageError(why, at=str(Option("without_ops")), hint=hint)
