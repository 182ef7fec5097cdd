"""The memory plan: which copies are not needed, and where each buffer lies in the context.

The writer gives every result a buffer of its own. Coalescing then computes a result where it would
be copied to, or over an operand that is no longer needed. The buffers that are left share a pool by
their lifetimes. Each element type has its own pool, as C's rules on aliasing require.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lstmconv.formats.c.statements import Access, Assign, Block, Statement, blocks_in
from lstmconv.formats.c.tensors import Buffer, View
from lstmconv.ir import DType
from lstmconv.runtimes.packing import pack

Lifetime = tuple[int, int]


@dataclass(frozen=True)
class MemoryPlan:
    offsets: Mapping[Buffer, int]
    """Each scratch buffer starts at this element of its pool."""
    pools: Mapping[DType, int]


def plan_memory(statements: list[Statement]) -> MemoryPlan:
    for body in (*(block.body for block in blocks_in(statements)), statements):
        _Coalescer(body).run()
    lifetimes: dict[Buffer, Lifetime] = {}
    _find_lifetimes(statements, 0, lifetimes)
    offsets, pools = dict[Buffer, int](), dict[DType, int]()
    for dtype in dict.fromkeys(buffer.dtype for buffer in lifetimes):
        own = [buffer for buffer in lifetimes if buffer.dtype == dtype]
        starts, pools[dtype] = pack([(buffer.size, *lifetimes[buffer]) for buffer in own])
        offsets.update(zip(own, starts))
    return MemoryPlan(offsets, pools)


class _Coalescer:
    """Works on one list of statements, in which a nested block counts as one statement."""

    def __init__(self, statements: list[Statement]) -> None:
        self._statements = statements
        self._uses: dict[Buffer, list[tuple[int, Access]]] = defaultdict(list)
        for position, statement in enumerate(statements):
            for access in statement.accesses:
                self._uses[access.view.placed().buffer.memory].append((position, access))

    def run(self) -> None:
        """It goes backwards, so that a port or a state reaches the start of a chain of results."""
        for position, statement in reversed([*enumerate(self._statements)]):
            if not isinstance(statement, Assign):
                continue
            for source in map(View.placed, statement.source.views()):
                target = statement.target.placed()
                if self._is_movable(source, target) and self._is_safe(position, source, target):
                    source.buffer.home = target
                    if target.is_whole and target.buffer.scope is self._statements:
                        target.buffer.name = source.buffer.name
                    self._uses[target.buffer.memory] += self._uses.pop(source.buffer)

    def _is_movable(self, source: View, target: View) -> bool:
        is_own = source.buffer.scope is self._statements and source.buffer is not target.buffer
        is_alike = (source.dtype, source.shape) == (target.dtype, target.shape)
        return is_own and is_alike and source.is_whole and target.is_contiguous

    def _is_safe(self, position: int, source: View, target: View) -> bool:
        """Say whether the source can live in the target, which is assigned at this position."""
        statement, own = self._statements[position], self._uses[source.buffer]
        assert isinstance(statement, Assign)
        first, last = min(k for k, _ in own), max(k for k, _ in own)
        is_copy = isinstance(statement.source, View)
        later = [access for k, access in own if k > position]
        if later and (not is_copy or any(access.writes for access in later)):
            return False  # the two would have to hold different numbers at once
        if any(access.view.placed() != source for k, access in own if k == position):
            return False  # the assignment would read elements that it has replaced
        written = [(k, a.view.placed().moved_to(target)) for k, a in own if a.writes]
        for k, (view, writes) in self._uses[target.buffer.memory]:
            if first <= k <= last and (view := view.placed()).may_overlap(target):
                if writes and k != position:
                    return False  # another statement would overwrite the source
                if not writes and k <= position and self._is_overwritten(k, view, written):
                    return False
        return True

    def _is_overwritten(self, position: int, read: View, written: list[tuple[int, View]]) -> bool:
        """Say whether a statement would read the source where it expects the target's old numbers.

        An assignment may read each element just before it writes that same one.
        """
        is_assignment = isinstance(self._statements[position], Assign)
        for when, view in written:
            is_in_place = when == position and replace(read, buffer=view.buffer) == view
            if when <= position and read.may_overlap(view) and not (is_assignment and is_in_place):
                return True
        return False


def _find_lifetimes(statements: list[Statement], clock: int, found: dict[Buffer, Lifetime]) -> int:
    """A buffer that a nested block uses lives through all of it. Return the time afterwards."""
    for statement in statements:
        start = clock = clock + 1
        if isinstance(statement, Block):
            clock = _find_lifetimes(statement.body, clock, found)
        for buffer in (access.view.placed().buffer for access in statement.accesses):
            if buffer.scope is statements:
                found[buffer] = found.get(buffer, (start,))[0], clock
    return clock
