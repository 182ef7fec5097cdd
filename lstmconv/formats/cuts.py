"""A file's main graph by the names of its tensors: the part to convert, and where to cut."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property

from lstmconv.errors import UsageError
from lstmconv.hints import Hint, Option
from lstmconv.ir import Port

_RECURRENT = re.compile("LSTM|GRU|RNN|Loop|Scan|WHILE")
_LAYER_WEIGHT = 1000
"""A cut that keeps one more recurrent layer is better than any that keeps only more of the rest."""


@dataclass(frozen=True)
class Link:
    """One node."""

    index: int
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Wiring:
    inputs: dict[Port, str]
    outputs: dict[Port, str]
    """Each port with its tensor."""
    links: Sequence[Link]

    @cached_property
    def producers(self) -> dict[str, list[Link]]:
        """A variable has several."""
        found = defaultdict(list)
        for link in self.links:
            for name in link.outputs:
                found[name].append(link)
        return dict(found)

    def upstream(self, tensors: Iterable[str], stops: Collection[str] = ()) -> set[Link]:
        found: set[Link] = set()
        pending = list(tensors)
        for name in pending:
            for link in () if name in stops else set(self.producers.get(name, ())) - found:
                found.add(link)
                pending += link.inputs
        return found

    def downstream(self, tensors: Iterable[str]) -> set[Link]:
        flipped = [replace(link, inputs=link.outputs, outputs=link.inputs) for link in self.links]
        indices = {link.index for link in replace(self, links=flipped).upstream(tensors)}
        return {link for link in self.links if link.index in indices}

    def cut(self, keep_outputs: Sequence[str], cut_inputs: Sequence[str]) -> "Wiring":
        """The model's own ports keep their order, and inner tensors follow as they were named."""
        if not keep_outputs and not cut_inputs:
            return self
        named = dict(self._find(name, "keep_outputs") for name in keep_outputs) or self.outputs
        outputs = {port: name for port, name in self.outputs.items() if port in named} | dict(named)
        fed = dict(self._find(name, "cut_inputs") for name in cut_inputs)
        links = self.upstream(outputs.values(), fed.values())
        read = {*outputs.values(), *(name for link in links for name in link.inputs)}
        for port, name in fed.items():
            if name not in read or name in self.inputs.values():
                why = "is an input already" if name in read else "is not needed by any output"
                raise UsageError(f"{port.name!r} {why}", at=str(Option("cut_inputs")))
        replaced = {name for link in self.upstream(fed.values()) for name in link.inputs} - read
        inputs = {port: name for port, name in self.inputs.items() if name not in replaced}
        return Wiring(inputs | fed, outputs, [link for link in self.links if link in links])

    def _find(self, name: str, keyword: str) -> tuple[Port, str]:
        ports = {**self.outputs, **self.inputs}
        exact = (each for each in ports if each.name == name)
        if port := next(exact, None) or next(
            (each for each in ports if each.answers_to(name)), None
        ):
            return port, ports[port]
        if name in self.producers:
            return Port(name), name
        outputs = [port.name for port in self.outputs]
        listed = get_close_matches(name, [*outputs, *self.producers]) or outputs
        hint = f"one of {', '.join(map(repr, listed))}, or another that inspect lists with "
        raise UsageError(
            f"the model has no tensor named {name!r}",
            at=str(Option(keyword)),
            hint=Hint("{}{}", hint, Option("tensors", True)),
        )

    def around(self, refused: Collection[Link]) -> tuple[list[str], list[str]]:
        """The outputs to keep and the inputs to cut that leave out these nodes, and little else."""
        early = {
            link
            for link in refused
            if _weight(self.downstream(link.outputs)) > _weight(self.upstream(link.inputs))
        }
        late = set(refused) - early
        lost = late | self.downstream(name for link in late for name in link.outputs)
        live = self.downstream(self.inputs.values()) - lost - early
        made = {name for link in live for name in link.outputs}
        wanted = [
            *self.outputs.values(),
            *(name for link in self.links if link in lost for name in link.inputs),
        ]
        kept = [name for name in dict.fromkeys(wanted) if name in made]
        # Of what the lost part reads, only the results of the model's core are worth keeping.
        core = self.downstream(
            n for link in live if _RECURRENT.search(link.kind) for n in link.inputs
        )
        results = {*self.outputs.values(), *(name for link in core for name in link.outputs)}
        kept = [name for name in kept if name in results] or kept
        fed = [name for link in self.links if link in early for name in link.outputs]
        needed = self.upstream(kept if late else self.outputs.values(), fed)
        read = {name for link in needed for name in link.inputs}
        return kept if late else [], [name for name in fed if name in read]


def _weight(links: Iterable[Link]) -> int:
    return sum(_LAYER_WEIGHT if _RECURRENT.search(link.kind) else 1 for link in links)
