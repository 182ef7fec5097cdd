"""Puts into words where and how the two sides of a region differ."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from lstmconv.ir import Array, Node
from lstmconv.ir.printer import format_op
from lstmconv.ops import Operands, Recurrent, operands_of
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.matching.layers import Layer, paired_layers
from lstmconv.verification.matching.matched import MatchedModels
from lstmconv.verification.matching.simulation import watch
from lstmconv.verification.matching.structure import NOT_COMPUTED_WITH
from lstmconv.verification.remarks import listed

_DATA = ("x", "aux", "h", "c", "lengths")
_ATTRIBUTES = ("cell_clip", "projection_clip", "gate_clip", "activations")


def differing_layer(matched: MatchedModels) -> Layer | None:
    """Return the first layer of the first region that differs, if it has a counterpart."""
    nodes = {
        node for each in matched.match.differences[:1] for node in each.region.graphs[0].walk()
    }
    return next(
        (each for each in paired_layers(matched) if each.ours in nodes and each.theirs), None
    )


def first_step(matched: MatchedModels, layer: Layer, probe: Probe, share: float) -> int | None:
    """Return the first step at which a recurrent layer is off by `share` of its peak."""
    if not layer.theirs or not isinstance(op := layer.ours.op, Recurrent):
        return None
    pairing, probe = matched.models.pairing, matched.in_real_numbers(probe)
    ours, theirs = (
        [
            node.op.by_time(y)[:: -1 if node.op.reverse else 1]
            for y in watch(pairing, side, probe, [node.output])[1][node.output]
        ]
        for side, node in enumerate((layer.ours, layer.theirs))
    )
    step = len(ours[-1]) - 1 if ours else None  # where only a final state differs
    for a, b in reversed([*zip(ours, theirs)]):
        is_off = (
            distance(a, b).max((1, 2)) > share * np.abs(a).max() if a.shape == b.shape else [True]
        )
        step = int(np.argmax(is_off)) if np.any(is_off) else step
    return len(ours[-1]) - 1 - step if step is not None and op.reverse else step


def description(matched: MatchedModels, share: float) -> str | None:
    """Describe the first difference. An error below `share` of a parameter's peak is noise."""
    layer = differing_layer(matched)
    if layer and layer.theirs and (found := [*_differences(layer.ours, layer.theirs, share)]):
        return f"it differs in {listed(found, '; ')}"
    if matched.match.differences[0].is_noisy:
        return None
    graphs, hidden = matched.match.differences[0].region.graphs, (*NOT_COMPUTED_WITH, "written")
    a, b = (Counter(format_op(node, hidden) for node in graph.nodes) for graph in graphs)
    if a == b:
        return f"a constant or an operand differs at {listed([*a]) or 'this place'}"
    ours, theirs = (listed([*own - other]) or "nothing" for own, other in ((a, b), (b, a)))
    return f"the other model has {theirs} where the reference has {ours}"


def _differences(ours: Node[Any], theirs: Node[Any], share: float) -> Iterator[str]:
    named: list[Any] = [*zip(("table", "weights", "bias"), ours.inputs, theirs.inputs)]
    if isinstance(ours.op, Recurrent):
        for name in _ATTRIBUTES:
            a, b = (_text(getattr(node.op, name, None)) for node in (ours, theirs))
            yield from [f"the {name.replace('_', ' ')}: {b} in place of {a}"] * (a != b)
        named = []
        for name in (each.name for each in fields(Operands) if each.name not in _DATA):
            x, y = (getattr(operands_of(node), name) for node in (ours, theirs))
            label = name.replace("_", " ").replace("recurrent", "recurrent weights")
            labels = [f"{gate} gate's {label}" for gate in ours.op.gates]
            named += zip(labels, x, y) if type(x) is tuple else [(label, x, y)]
    for what, x, y in named:
        if how := _difference(x and x.data, y and y.data, share):
            yield f"the {what}: {how}"


def _text(attribute: Any) -> str:
    if type(attribute) is tuple:
        return "/".join(map(str, attribute))
    return "none" if attribute is None else f"{attribute:.4g}"


def _difference(a: Array | None, b: Array | None, share: float) -> str | None:
    if a is None or b is None or a.shape != b.shape:
        return "absent" if a is not None and b is None and a.any() else None
    error, limit = distance(a, b), share * np.abs(a).max()
    count = np.count_nonzero(error > limit)
    if count > 1 and a.any():
        ratio = np.vdot(a, b) / np.vdot(a, a)
        if distance(a * ratio, b).max() <= limit * max(abs(ratio), 1):
            return f"scaled by {ratio:.3g}"
    return f"{count} of {a.size} values off by up to {error.max():.3g}" if count else None
