"""Trace the recurrent layers of two models, to find the first that differs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from lstmconv.executor import real
from lstmconv.ir import Array, Model, Node
from lstmconv.ops import Operands, Recurrent
from lstmconv.runtimes.protocol import CallSequence
from lstmconv.verification.compare.drift import distance
from lstmconv.verification.runner import execute

_DATA = ("x", "aux", "h", "c", "lengths")
_ATTRIBUTES = ("cell_clip", "projection_clip", "gate_clip", "activations")


@dataclass(eq=False)
class Trace:
    """One layer's inputs and outputs on each call, as real numbers in time-major order."""

    name: str
    node: Node[Recurrent]
    operands: Operands[Array]
    inputs: list[Array] = field(default_factory=list)
    outputs: list[Array] = field(default_factory=list)
    final_states: list[Array] = field(default_factory=list)
    """These are the states after the last step, side by side, as a sequence of one step."""

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.name, self.node.origin.place)))

    def in_run_order(self, sequences: list[Array]) -> Array:
        """Stack as [call, step, batch, width], with the steps in the order that they run."""
        return np.stack(sequences)[:, :: -1 if self.node.op.reverse else 1]


@dataclass(frozen=True)
class Divergence:
    layer: Trace
    counterpart: Trace | None
    """This layer of the other model gets the same input."""
    step: int | None


def trace(model: Model, sequence: CallSequence) -> list[Trace]:
    traces: dict[Node[Any], Trace] = {}

    def observe(node: Node[Any], arrays: Sequence[Array | None], results: Sequence[Array]) -> None:
        if isinstance(op := node.op, Recurrent):
            given = zip(node.inputs, arrays)
            o = op.name([None if v is None or a is None else real(a, v.type) for v, a in given])
            seen = traces.setdefault(node, Trace(node.origin.layer, node, o))
            seen.inputs.append(op.by_time(o.x))
            seen.outputs.append(op.by_time(real(results[0], node.output.type)))
            states = [real(a, v.type) for v, a in zip(node.outputs[1:], results[1:])]
            seen.final_states.append(np.concatenate(states, -1)[None])

    if isinstance(execute(model, sequence, observe), str):
        return []
    # Calls are compared side by side, so a layer whose length depends on the data is left out.
    return [each for each in traces.values() if len({x.shape for x in each.inputs}) == 1]


def first_divergence(ours: list[Trace], theirs: list[Trace], share: float) -> Divergence | None:
    """Find our first layer that matches none of theirs, within `share` of its peak value."""

    def differs(a: Array, b: Array) -> Array:
        """Return a [call, step] mask of where the two differ."""
        if a.shape != b.shape:
            return np.ones(a.shape[:2], bool)
        return np.asarray(distance(a, b).max((2, 3)) > share * np.abs(a).max())

    unpaired, counterparts = list(theirs), {}
    for layer in ours:
        y = layer.in_run_order(layer.outputs)
        matches = (t for t in unpaired if not differs(y, t.in_run_order(t.outputs)).any())
        if counterpart := next(matches, None):
            unpaired.remove(counterpart)
            counterparts[layer] = counterpart
            continue
        x = layer.in_run_order(layer.inputs)
        same_input = [t for t in unpaired if not differs(x, t.in_run_order(t.inputs)).any()]
        if not same_input:
            return Divergence(layer, None, None)
        errors = differs(y, same_input[0].in_run_order(same_input[0].outputs))
        step = int(np.argwhere(errors)[0, 1])
        step = y.shape[1] - 1 - step if layer.node.op.reverse else step
        return Divergence(layer, same_input[0], step)
    for layer, counterpart in counterparts.items():
        if differs(np.stack(layer.final_states), np.stack(counterpart.final_states)).any():
            last = 0 if layer.node.op.reverse else len(layer.outputs[0]) - 1
            return Divergence(layer, counterpart, last)
    return None


def differences(ours: Trace, theirs: Trace, share: float) -> Iterator[str]:
    """Describe how the parameters of the other model's layer differ from the reference's."""
    for name in _ATTRIBUTES:
        a, b = (getattr(each.node.op, name, None) for each in (ours, theirs))
        if _text(a) != _text(b):
            yield f"the {name.replace('_', ' ')}: {_text(b)} in place of {_text(a)}"
    for name in (each.name for each in fields(Operands) if each.name not in _DATA):
        a, b = getattr(ours.operands, name), getattr(theirs.operands, name)
        label = name.replace("_", " ").replace("recurrent", "recurrent weights")
        labels = [f"{gate} gate's {label}" for gate in ours.node.op.gates]
        for what, *pair in zip(labels, a, b) if type(a) is tuple else [(label, a, b)]:
            if how := _difference(pair[0], pair[1], share):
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
