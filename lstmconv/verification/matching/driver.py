"""Matches two graphs, as a hardware equivalence checker matches two circuits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from lstmconv import ops
from lstmconv.ir import Node
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.inputs.sizing import is_executable
from lstmconv.verification.matching.regions import Outcome, RegionTester
from lstmconv.verification.matching.simulation import Pair, Recording, Simulation, is_stepped
from lstmconv.verification.matching.structure import Partition, Region
from lstmconv.verification.matching.unrounded import Unrounded

_AGREEMENT = 1e-3
_MAX_WIDENINGS, _MAX_INTEGER_WIDENINGS = 3, 12
"""Positions and sizes may pass many clamps before two forms of them meet again."""
_MAX_DIFFERENCES = 8


@dataclass(frozen=True)
class GraphMatch:
    counterparts: Mapping[Node[Any], Node[Any]]
    """This maps our nodes to those of theirs that have the same op."""
    outcomes: list[Outcome] = field(default_factory=list)
    """There is one for each region that differs in form."""

    @property
    def differences(self) -> list[Outcome]:
        """List the regions that differ, with those last that may differ only by noise."""
        found = (outcome for outcome in self.outcomes if outcome.counterexample)
        return sorted(found, key=lambda outcome: outcome.is_noisy)

    @property
    def agreeing_regions(self) -> int | None:
        """Count the regions, if every one was tried and agrees."""
        agree = all(each.was_tried and not each.counterexample for each in self.outcomes)
        return len(self.outcomes) if agree else None


def match(models: Unrounded, probes: Iterator[Probe], seed: int) -> GraphMatch:
    """Simulation takes the first of the `probes`, and the others only if a region differs."""
    partition = Partition(models, None)
    if not partition.regions:
        return GraphMatch(partition.counterparts)
    probe = next(probes)
    if not models.have_like_ports or not is_executable(models.pairing.reference, probe.calls[0]):
        return GraphMatch(partition.counterparts, [Outcome(partition.regions[0], was_tried=False)])
    max_error = _AGREEMENT + 5 * models.precision * bool(models.noisy)
    recordings = [Recording(models.pairing, probe)]
    simulation = Simulation(models.pairing, recordings, max_error)
    tester, tested = RegionTester(models, recordings[0], seed), dict[Region, Outcome]()

    def attempt(barred: set[Pair]) -> GraphMatch:
        partition = Partition(models, simulation, barred)
        found = GraphMatch(partition.counterparts)
        for region in partition.regions:
            if region not in tested and len(found.differences) < _MAX_DIFFERENCES:
                tested[region] = tester.test(region, partition.sizes)
            found.outcomes.append(tested.get(region) or Outcome(region, was_tried=False))
        return found

    barred: set[Pair] = set()
    first = attempt(barred)
    if first.differences:  # some values may have agreed by chance
        more = [Recording(models.pairing, probe, trips) for trips, probe in enumerate(probes, 3)]
        simulation = Simulation(models.pairing, recordings + more, max_error)
        first = attempt(barred)
    # A difference may be undone by what follows it, as a softmax undoes a shift.
    last = first
    for widenings in range(_MAX_INTEGER_WIDENINGS):
        ends = (pair for outcome in last.differences for pair in outcome.region.outputs)
        ends = (pair for pair in ends if widenings < _MAX_WIDENINGS or not pair.ours.type.is_float)
        if not (undone := {pair for pair in ends if _feeds_only_simple_ops(pair, models)} - barred):
            break
        last = attempt(barred := barred | undone)
    if not last.differences:
        return last
    # The smallest regions locate the differences best.
    nodes = (node for outcome in last.differences for node in outcome.region.nodes)
    inside = {value for node in nodes for value in (*node.operands, *node.outputs)}
    located = [o for o in first.differences if o.region.outputs[0].ours in inside]
    agreed = [outcome for outcome in last.outcomes if not outcome.counterexample]
    return GraphMatch(first.counterparts, (located or last.differences) + agreed)


def _feeds_only_simple_ops(pair: Pair, models: Unrounded) -> bool:
    """Say whether only simple ops read a pair, which could not hide a small change by chance."""
    sides = zip((models.pairing.reference, models.pairing.other), pair[:2])
    users = [n for model, value in sides for n in model.graph.walk() if value in n.dependencies]

    def is_simple(node: Node[Any]) -> bool:
        if node.op.moves_only or not pair.ours.type.is_float:
            return not node.op.graphs or bool(pair.ours.defines)
        return not is_stepped(node) and isinstance(node.op, ops.Elementwise | ops.Softmax)

    return bool(users) and all(map(is_simple, users))
