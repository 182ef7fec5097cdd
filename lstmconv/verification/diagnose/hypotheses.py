"""Apply the usual mistakes of converters to a model, to see which reproduces a failure."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from lstmconv import ops
from lstmconv.errors import Error
from lstmconv.ir import Inputs, Model, Node, Value, transform
from lstmconv.ops import Gru, Lstm, Operands, Recurrent, operands_of

Edit: TypeAlias = Callable[[Any, Operands[Value]], Sequence[Value]]
"""Takes the correct op and operands, and returns the outputs of a layer with the mistake."""

_DROPPED = {
    "bias": ("bias",),
    "peephole": ("peephole",),
    "projection bias": ("projection_bias",),
    "layer norm": ("norm",),
    "auxiliary input": ("aux", "aux_weights"),
    "sequence lengths": ("lengths",),
    "initial state": ("h", "c"),
}
_CLIPS = {"cell_clip": "cell clip", "projection_clip": "projection clip", "gate_clip": "gate clip"}
_GATES = (ops.SIGMOID, *(ops.Activation("hard_sigmoid", slope, 0.5) for slope in (0.2, 1 / 6)))
"""Keras 2 and ONNX give the hard sigmoid a slope of 0.2, and Keras 3 and PyTorch one of 1/6."""


def hypotheses(model: Model, layers: Collection[Node[Recurrent]]) -> Iterator[tuple[str, Model]]:
    """Yield each mistake that `layers` could have, and the model with it made in all of them."""
    edits = {layer: dict(_edits(layer)) for layer in layers}
    for layer, partner in itertools.permutations(model.graph.find(Recurrent), 2):
        is_opposite = layer.input is partner.input and layer.op.reverse != partner.op.reverse
        if is_opposite and (layer in layers or partner in layers):
            edits.setdefault(layer, {}).update(_direction_swaps(partner))
    for text in dict.fromkeys(text for each in edits.values() for text in each):
        chosen = {layer: each[text] for layer, each in edits.items() if text in each}
        with suppress(Error):  # the shapes or types rule this mistake out
            yield text, model.with_graph(transform(model.graph, partial(_visit, chosen)))


def _visit(
    edits: dict[Node[Recurrent], Edit], node: Node[Any], inputs: Inputs
) -> Sequence[Value] | None:
    return edits[node](node.op, node.op.name(inputs)) if node in edits else None


def _edits(layer: Node[Recurrent]) -> Iterator[tuple[str, Edit]]:
    op, o = layer.op, operands_of(layer)
    for label, names in _DROPPED.items():
        if any(map(o.has, names)):
            empty = {name: () if type(getattr(o, name)) is tuple else None for name in names}
            yield f"without the {label}", partial(_with_operands, empty)
    clips = {name: getattr(op, name) for name in _CLIPS if hasattr(op, name)}
    for clip in filter(clips.get, clips):
        yield f"without the {_CLIPS[clip]}", partial(_with_attributes, {clip: None})
    for clip, other in itertools.permutations(clips, 2):
        if clips[clip] and not clips[other]:
            moved = partial(_with_attributes, {clip: None, other: clips[clip]})
            yield f"with the {_CLIPS[clip]} used as a {_CLIPS[other]}", moved
    yield "with the direction reversed", partial(_with_attributes, {"reverse": not op.reverse})
    yield "with the output sequence reversed in time", _reversed_output
    if isinstance(op, Gru):
        side = "before" if op.reset_after else "after"
        yield f"with the reset gate {side} the recurrent product", _with_reset_gate_moved
    for gate in _GATES if getattr(op, "gate", None) in _GATES else ():
        if gate != getattr(op, "gate"):  # noqa: B009 (a plain RNN has none)
            yield f"with {gate} for the gates", partial(_with_attributes, {"gate": gate})
    if isinstance(op, Lstm):
        yield "with the initial h and c swapped", lambda op, o: op.on(replace(o, h=o.c, c=o.h))
        yield "with the final h and c swapped", lambda op, o: [op.on(o)[k] for k in (0, 2, 1)]
    for order in list(itertools.permutations(range(len(op.gates))))[1:]:
        moved_gates = [op.gates[k] for place, k in enumerate(order) if place != k]
        text = f"with the gates taken in the order {', '.join(op.gates[k] for k in order)}"
        if len(moved_gates) == 2:
            text = f"with the {moved_gates[1]} and {moved_gates[0]} gates swapped"
        yield text, partial(_reordered, order)


def _direction_swaps(partner: Node[Recurrent]) -> dict[str, Edit]:
    theirs = operands_of(partner)
    return {
        "with the two directions' weights swapped": lambda op, o: op.on(
            replace(theirs, x=o.x, h=o.h, c=o.c)
        ),
        "with the two directions swapped": lambda op, o: partner.op.on(replace(theirs, x=o.x)),
    }


def _with_operands(changes: dict[str, Any], op: Recurrent, o: Operands[Value]) -> Sequence[Value]:
    return op.on(replace(o, **changes))


def _with_attributes(changes: dict[str, Any], op: Recurrent, o: Operands[Value]) -> Sequence[Value]:
    return replace(op, **changes).on(o)


def _with_reset_gate_moved(op: Any, o: Operands[Value]) -> Sequence[Value]:
    *gates, candidate = o.bias
    if o.reset_bias:
        candidate = ops.add(candidate, o.reset_bias) if candidate else o.reset_bias
    moved: Recurrent = replace(op, reset_after=not op.reset_after)
    return moved.on(replace(o, bias=(*gates, candidate), reset_bias=None))


def _reversed_output(op: Recurrent, o: Operands[Value]) -> Sequence[Value]:
    y, *states = op.on(o)
    steps = y.shape[op.time_axis]
    return ops.narrow(y, op.time_axis, steps - 1, steps, -1), *states


def _reordered(order: Sequence[int], op: Recurrent, o: Operands[Value]) -> Sequence[Value]:
    packed = ("weights", "recurrent", "bias", "norm", "aux_weights")
    changes = {name: tuple(getattr(o, name)[k] for k in order) for name in packed}
    return _with_operands(changes, op, o)
