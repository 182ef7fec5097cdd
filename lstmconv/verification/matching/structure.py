"""Walks two graphs back from their outputs, and divides them into equal nodes and regions."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any

from lstmconv import ops
from lstmconv.ir import DataSymbol, Dim, Expr, Graph, Node, Symbol, Value, dims
from lstmconv.verification.matching.simulation import Pair, Simulation
from lstmconv.verification.matching.unrounded import FLOAT32_ERROR, Unrounded

_COMMUTATIVE = ("add", "mul", "maximum", "minimum", "equal", "not_equal", "and", "or")
NOT_COMPUTED_WITH = ("single_step", "partner", "wraps")


@dataclass(frozen=True)
class Region:
    """A part of each graph. Given equal inputs, the two must give equal outputs."""

    inputs: tuple[Pair, ...]
    outputs: tuple[Pair, ...]
    unpaired: tuple[tuple[Value, ...], tuple[Value, ...]]
    """These are further inputs, such as state, that each side holds in its own way."""

    @cached_property
    def nodes(self) -> list[Node[Any]]:
        return [node for graph in self.graphs for node in graph.walk()]

    @cached_property
    def graphs(self) -> tuple[Graph, ...]:
        def values(pairs: Sequence[Pair], side: int) -> tuple[Value, ...]:
            return tuple(pair.theirs if side else pair.ours for pair in pairs)

        return tuple(
            Graph(values(self.inputs, side) + rest, values(self.outputs, side))
            for side, rest in enumerate(self.unpaired)
        )


class Partition:
    """Pairs nodes that have the same op and constants. What lies between those is a region.

    Without a simulation there are no cut points, so the walk ends at the first region.
    """

    def __init__(
        self, models: Unrounded, simulation: Simulation | None, barred: Collection[Pair] = ()
    ) -> None:
        """No region starts or ends at a pair that is `barred`."""
        self._models, self._simulation, self._barred = models, simulation, barred
        pairing = models.pairing
        ours, theirs = pairing.reference, pairing.other
        self._inputs = [
            Pair(ours.input_values[a.index], theirs.input_values[b.index])
            for a, b in pairing.inputs
        ]
        self._outputs = [
            Pair(ours.output_values[a.index], theirs.output_values[b.index])
            for a, b in pairing.outputs
        ]
        self._carried: dict[Value, tuple[Value, ...]] = {
            before: (after,) for model in (ours, theirs) for before, after in model.state_values
        }
        """This maps a state, or a loop's parameter, to the values that it takes."""
        spare = {ref.index for ref in pairing.spare_inputs[0]}
        fed = {k: v for k, v in pairing.feedback.items() if k in spare}
        for model, feedback in ((ours, fed), (theirs, pairing.exposed)):
            for k, v in feedback.items():
                self._carried[model.input_values[k]] = (model.output_values[v],)
        self._loop_of: dict[Value, Node[Any]] = {}
        self._closed: set[Node[Any]] = set()
        """These loops carry values that do not correspond, so their bodies are not matched."""
        self.counterparts: dict[Node[Any], Node[Any]] = {}
        self.sizes: dict[Symbol, Dim] = {}
        """This gives our symbol for each of their loop counters and data-dependent sizes."""
        self.regions: list[Region] = []
        while not self._walk():
            self.counterparts.clear()

    def _walk(self) -> bool:
        """Return False if a loop had to be closed, so that the walk must start again."""
        regions: dict[object, Region] = {}
        pending, seen = list(self._outputs), set(self._inputs)
        while pending and (self._simulation or not regions):
            if (pair := pending.pop()) in seen:
                continue
            seen.add(pair)
            if (earlier := self._earlier_pairs(pair)) is None:
                region = self._cut(pair)
                lone = (value for side in region.unpaired for value in side)
                if loops := {self._loop_of[value] for value in lone if value in self._loop_of}:
                    self._closed |= loops
                    return False
                # The outputs of one node share a region.
                key = (*(each.producer or each for each in pair[:2]), region.inputs)
                outputs = regions[key].outputs if key in regions else ()
                regions[key] = replace(region, outputs=outputs + region.outputs)
                earlier = region.inputs
            pending += earlier
        self.regions = sorted(regions.values(), key=lambda region: region.outputs[0].ours.serial)
        return True

    def _earlier_pairs(self, pair: Pair) -> Sequence[Pair] | None:
        """Return pairs that make this one equal by structure alone, or None if there are none."""
        a, b, perm = pair
        if a.data is not None and b.data is not None:
            return [] if self._models.are_equal(a, b) else None
        if a in self._carried and b in self._carried:
            are_alike = self._loop_of.get(b) is self.counterparts.get(self._loop_of.get(a))  # type: ignore[arg-type]
            taken = zip(self._carried[a], self._carried[b])
            return [Pair(x, y, perm) for x, y in taken] if are_alike else None
        options = [] if perm else self._same_nodes(a, b)
        options = [each for each in options if all(map(self._may_pair, each))]
        if not options or not (simulation := self._simulation):
            return next(iter(options), None)
        best = min(options, key=lambda each: sum(map(simulation.disagree, each)))
        # Equal results from several unequal operands come from reordering, as in (a + b) + c.
        is_reordered = sum(map(simulation.disagree, best)) > 1 and not simulation.disagree(pair)
        return None if is_reordered and not (a.producer and a.producer.op.graphs) else best

    def _may_pair(self, pair: Pair) -> bool:
        a, b, _ = pair
        if a.data is not None and b.data is not None:
            return self._models.are_equal(a, b)
        return pair not in self._barred

    def _same_nodes(self, a: Value, b: Value) -> Iterator[list[Pair]]:
        """If both values come from the same op, yield each way to pair what they depend on."""
        ours, theirs = a.producer, b.producer
        if not ours or not theirs or bool(ours.op.graphs) != bool(theirs.op.graphs):
            return
        position, their_position = ours.outputs.index(a), theirs.outputs.index(b)
        if a.made_by(ops.Loop) and b.made_by(ops.Loop):
            yield from self._same_loops(ours, theirs, position, their_position)
        elif a.made_by(ops.If) and b.made_by(ops.If):
            bodies = zip(ours.op.graphs, theirs.op.graphs)
            results = (Pair(m.outputs[position], n.outputs[their_position]) for m, n in bodies)
            yield [Pair(ours.input, theirs.input), *results]
        elif position == their_position and len(ours.inputs) == len(theirs.inputs):
            defining = self._defining_pairs(ours.op.symbols, theirs.op.symbols)
            if defining is None or not self._are_alike(ours.op, theirs.op):
                return
            is_commutative = isinstance(ours.op, ops.Binary) and ours.op.kind in _COMMUTATIVE
            for order in (theirs.inputs, theirs.inputs[::-1])[: 1 + is_commutative]:
                if all(_fits(x, y, ours.op) for x, y in zip(ours.inputs, order)):
                    self.counterparts[ours] = theirs
                    yield [*(Pair(x, y) for x, y in zip(ours.inputs, order) if x and y), *defining]

    def _same_loops(
        self, ours: Node[Any], theirs: Node[Any], i: int, j: int
    ) -> Iterator[list[Pair]]:
        m, n = ours.op, theirs.op
        earlier = self._defining_pairs(*(dims.symbols_in([op.trips or 0]) for op in (m, n)))
        if earlier is None or ours in self._closed or theirs in self._closed:
            return
        if (i < m.carried) != (j < n.carried) or self.counterparts.get(ours, theirs) is not theirs:
            return
        if self._are_alike((m.trips, m.room), (n.trips, n.room)):
            self.counterparts[ours], self.sizes[n.counter] = theirs, m.counter.dim
            for node in (ours, theirs):
                for k, parameter in enumerate(node.op.body.inputs[: node.op.carried]):
                    self._carried[parameter] = node.operands[k], node.op.body.outputs[k]
                    self._loop_of[parameter] = node
            earlier += [Pair(m.body.inputs[0], n.body.inputs[0])] if m.trips is None else []
            sides = (
                (m.body.inputs, n.body.inputs)
                if i < m.carried
                else (m.body.outputs, n.body.outputs)
            )
            yield [*earlier, Pair(sides[0][i], sides[1][j])]

    def _defining_pairs(
        self, ours: Sequence[Symbol], theirs: Sequence[Symbol]
    ) -> list[Pair] | None:
        """Pair the sizes that depend on the data. They are equal if their definitions are."""
        sides = [[s for s in side if isinstance(s, DataSymbol)] for side in (ours, theirs)]
        if [s.definition.axis for s in sides[0]] != [s.definition.axis for s in sides[1]]:
            return None
        self.sizes |= {t: s.dim for s, t in zip(*sides)}
        return [Pair(s.definition.value, t.definition.value) for s, t in zip(*sides)]

    def _are_alike(self, a: Any, b: Any) -> bool:
        """Compare two ops, or two of their attributes. Floats may differ by their rounding."""
        if isinstance(a, ops.Opaque) and isinstance(b, ops.Opaque):
            return bool(a.settings == b.settings)
        if isinstance(a, ops.Clip) and isinstance(b, ops.Clip):  # one may be a `Saturation`
            return self._are_alike((a.low, a.high), (b.low, b.high))
        if isinstance(b, Expr):
            return bool(a == dims.substitute(b, self.sizes))
        if is_dataclass(a) and type(a) is type(b):
            names = (f.name for f in fields(a) if f.compare and f.name not in NOT_COMPUTED_WITH)
            return all(self._are_alike(getattr(a, name), getattr(b, name)) for name in names)
        if type(a) is type(b) is tuple:
            return len(a) == len(b) and all(map(self._are_alike, a, b))
        are_floats = isinstance(a, float) and isinstance(b, float)
        return bool(a == b) or (are_floats and math.isclose(a, b, rel_tol=FLOAT32_ERROR))

    def _cut(self, pair: Pair) -> Region:
        """Grow a region back from a pair, until it starts at inputs or at cut points."""
        if not self._simulation:
            return Region((), tuple(self._outputs), ((), ()))
        given = {value: each for each in self._inputs for value in each[:2]}
        known = self._simulation.cut_points

        def cut_at(value: Value) -> Pair | None:
            if value in given or not (found := known.get(value)):
                return given.get(value)
            is_barred = found[:2] == pair[:2] or found in self._barred
            return None if is_barred or given.keys() & found[:2] else found

        def lateness(value: Value) -> float:
            return found.ours.serial if (found := cut_at(value)) else math.inf

        sides = [{value: None} if value.data is None else {} for value in pair[:2]]
        grown: set[Value] = set()
        while True:
            pairs = (found for side in sides for value in side if (found := cut_at(value)))
            inputs = [
                p
                for p in dict.fromkeys(pairs)
                if p.ours in given or (p.ours in sides[0] and p.theirs in sides[1])
            ]
            cut = {value for each in inputs for value in each[:2]}
            # Free inputs would break the tie between x and log(x).
            inputs = [each for each in inputs if not _follows_from(each.ours, cut)]
            cut = {value for each in inputs for value in each[:2]}
            ours, theirs = (tuple(value for value in side if value not in cut) for side in sides)
            if not (nodes := {value: value.producer for value in ours + theirs if value.producer}):
                return Region(tuple(inputs), (pair,), (ours, theirs))
            latest = max(nodes, key=lateness)
            # A node's other results cannot be inputs of the region that computes them.
            grown.update(nodes[latest].outputs)
            side = int(latest in sides[1])
            reached = (*sides[side], *nodes[latest].dependencies)
            sides[side] = dict.fromkeys(v for v in reached if v.data is None and v not in grown)


def _follows_from(value: Value, others: set[Value], depth: int = 3) -> bool:
    """Say whether a few simple ops compute `value` from one of the others."""
    node = value.producer
    if not node or not depth or not (node.op.moves_only or isinstance(node.op, ops.Elementwise)):
        return False
    return any(x in others or _follows_from(x, others, depth - 1) for x in node.operands)


def _fits(x: Value | None, y: Value | None, op: Any) -> bool:
    """Say whether an op does the same with either operand, provided that they are equal."""
    if not x or not y:
        return x is y
    sizes = zip(x.shape, y.shape)
    same_shape = x.rank == y.rank and all(m == n or not dims.is_static((m, n)) for m, n in sizes)
    same_type = x.dtype == y.dtype or (op.moves_only and x.dtype.kind == y.dtype.kind)
    is_alike = same_type and (x.data is None) == (y.data is None)
    return is_alike and (same_shape or isinstance(op, ops.Reshape))
