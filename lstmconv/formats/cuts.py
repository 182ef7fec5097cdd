"""Cut a file's main graph by the names of its tensors, before any operator is read."""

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
_RECURRENT_IMPORTANCE = 1000
"""A cut that keeps one more recurrent layer is better than any that keeps only more of the rest."""


@dataclass(frozen=True)
class NodeRef:
    """A node of the file, with the names of the tensors that it reads and writes."""

    index: int
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class NameGraph:
    inputs: dict[Port, str]
    outputs: dict[Port, str]
    """Maps each port to the name of its tensor."""
    nodes: Sequence[NodeRef]

    @cached_property
    def producers(self) -> dict[str, list[NodeRef]]:
        """Maps a tensor to the nodes that write it. Only a variable has several."""
        found = defaultdict(list)
        for ref in self.nodes:
            for name in ref.outputs:
                found[name].append(ref)
        return dict(found)

    def upstream(self, tensors: Iterable[str], stops: Collection[str] = ()) -> set[NodeRef]:
        found: set[NodeRef] = set()
        pending = list(tensors)
        for name in pending:
            for ref in () if name in stops else set(self.producers.get(name, ())) - found:
                found.add(ref)
                pending += ref.inputs
        return found

    def downstream(self, tensors: Iterable[str]) -> set[NodeRef]:
        flipped = [replace(ref, inputs=ref.outputs, outputs=ref.inputs) for ref in self.nodes]
        indices = {ref.index for ref in replace(self, nodes=flipped).upstream(tensors)}
        return {ref for ref in self.nodes if ref.index in indices}

    def cut(self, keep_outputs: Sequence[str], cut_inputs: Sequence[str]) -> "NameGraph":
        """Return the part between these tensors. Existing ports come first, in their order."""
        if not keep_outputs and not cut_inputs:
            return self
        named = dict(self._find(name, "keep_outputs") for name in keep_outputs) or self.outputs
        outputs = {port: name for port, name in self.outputs.items() if port in named} | dict(named)
        fed = dict(self._find(name, "cut_inputs") for name in cut_inputs)
        nodes = self.upstream(outputs.values(), fed.values())
        read = {*outputs.values(), *(name for ref in nodes for name in ref.inputs)}
        for port, name in fed.items():
            if name not in read or name in self.inputs.values():
                why = "is an input already" if name in read else "is not needed by any output"
                raise UsageError(f"{port.name!r} {why}", at=str(Option("cut_inputs")))
        replaced = {name for ref in self.upstream(fed.values()) for name in ref.inputs} - read
        inputs = {port: name for port, name in self.inputs.items() if name not in replaced}
        return NameGraph(inputs | fed, outputs, [ref for ref in self.nodes if ref in nodes])

    def _find(self, name: str, keyword: str) -> tuple[Port, str]:
        ports = {**self.outputs, **self.inputs}
        exact = (each for each in ports if each.name == name)
        aliased = (each for each in ports if each.answers_to(name))
        if port := next(exact, None) or next(aliased, None):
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

    def cuts_to_exclude(self, refused: Collection[NodeRef]) -> tuple[list[str], list[str]]:
        """Return the outputs to keep and the inputs to cut, so as to leave out `refused`."""

        def is_early(ref: NodeRef) -> bool:
            after, before = self.downstream(ref.outputs), self.upstream(ref.inputs)
            return _importance(after.difference(refused)) > _importance(before.difference(refused))

        early = set(filter(is_early, refused))
        late = set(refused) - early
        removed = late | self.downstream(name for ref in late for name in ref.outputs)
        live = self.downstream(self.inputs.values()) - removed - early
        produced = {name for ref in live for name in ref.outputs}
        wanted = [
            *self.outputs.values(),
            *(name for ref in self.nodes if ref in removed for name in ref.inputs),
        ]
        kept = [name for name in dict.fromkeys(wanted) if name in produced]
        # Of the tensors that the removed part reads, prefer those that follow a recurrent layer.
        core = self.downstream(n for ref in live if _RECURRENT.search(ref.kind) for n in ref.inputs)
        results = {*self.outputs.values(), *(name for ref in core for name in ref.outputs)}
        kept = [name for name in kept if name in results] or kept
        fed = [name for ref in self.nodes if ref in early for name in ref.outputs]
        needed = self.upstream(kept if late else self.outputs.values(), fed)
        read = {name for ref in needed for name in ref.inputs}
        return kept if late else [], [name for name in fed if name in read]

    def narrowed(self, tensors: Collection[str]) -> list[str]:
        """Return the first single tensor that all these flow through before any recurrent layer."""
        last_read = {name: k for k, ref in enumerate(self.nodes) for name in ref.inputs}
        last_read |= dict.fromkeys(self.outputs.values(), len(self.nodes))
        live = set(tensors)
        for k, ref in enumerate(self.nodes):
            if len(live) > 1 and not live.isdisjoint(ref.inputs):
                if _RECURRENT.search(ref.kind):
                    break
                live = {name for name in (*live, *ref.outputs) if last_read.get(name, 0) > k}
        return list(live) if len(live) == 1 else []


def _importance(nodes: Iterable[NodeRef]) -> int:
    return sum(_RECURRENT_IMPORTANCE if _RECURRENT.search(ref.kind) else 1 for ref in nodes)
