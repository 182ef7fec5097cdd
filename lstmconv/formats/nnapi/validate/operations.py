"""Check one operation's types, ranks, shapes, omitted operands and option values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from lstmconv.errors import Problem
from lstmconv.formats.nnapi.call import Call
from lstmconv.formats.nnapi.document import Document, Operand
from lstmconv.formats.nnapi.signatures import BOOL8, I32
from lstmconv.formats.nnapi.validate import recurrent
from lstmconv.formats.nnapi.validate.scales import scale_violations

_CHOICES = {
    "fuse": {0: "none", 1: "ReLU", 2: "ReLU1", 3: "ReLU6"},
    "scheme": {1: "SAME", 2: "VALID"},
    "mode": {0: "reflect", 1: "symmetric"},
    "time_major": {0: "batch major", 1: "time major"},
}
_POSITIVE = (
    *("beta", "block", "count", "height", "width", "groups", "multiplier", "hidden_scale"),
    *(f"{name}_{axis}" for name in ("stride", "dilation", "filter") for axis in "wh"),
)
_NOT_NEGATIVE = {"CONCATENATION": "axis", "PACK": "axis", "REVERSE": "axis"}


def operation_violations(call: Call, document: Document) -> list[Problem]:
    """Return the problems of the first check that finds any, as later checks rely on it."""
    stages: list[Callable[[Call], Iterator[Problem]]] = [
        _types,
        _omissions,
        _options,
        recurrent.presence_violations,
        _ranks,
        _extents,
        scale_violations,
        lambda call: _subgraphs(call, document),
    ]
    return next(filter(None, (list(stage(call)) for stage in stages)), [])


def _types(call: Call) -> Iterator[Problem]:
    slot, data = call.overload.data_slot, call.data_type
    if slot and data not in call.signature.types:
        allowed = " or ".join(map(str, call.signature.types))
        yield call.problem(slot.name, f"expected {allowed}, not {data}")
        return
    for position in call.mistyped():
        allowed = " or ".join(map(str, call.slots[position].types(data)))
        operand = call.operands[position]
        hint = "an omitted operand keeps its type" if operand.is_omitted else ""
        yield call.problem(position, f"expected {allowed}, not {operand.type}", hint)


def _omissions(call: Call) -> Iterator[Problem]:
    for position, (slot, operand) in enumerate(zip(call.slots, call.operands)):
        if operand.is_omitted and not slot.optional:
            yield call.problem(position, "this operand cannot be omitted")


def _options(call: Call) -> Iterator[Problem]:
    for slot in call.overload.inputs:
        if slot.kind == "data" or (value := call.known(slot.name)) is None:
            continue
        choices = recurrent.activations(call) if slot.name == "activation" else None
        choices = choices or _CHOICES.get(slot.name)
        if choices and value not in choices:
            listed = ", ".join(f"{code} ({meaning})" for code, meaning in choices.items())
            yield call.problem(slot.name, f"expected one of {listed}, not {value}")
        elif slot.name in _POSITIVE and not value > 0:
            yield call.problem(slot.name, f"expected a positive number, not {value}")
        elif slot.name == _NOT_NEGATIVE.get(call.type) and value < 0:
            yield call.problem(slot.name, f"this operation takes no negative {slot.name}")
    if call.data_type is I32 and call.known("fuse"):
        yield call.problem("fuse", "integers take no activation", "0")


def _ranks(call: Call) -> Iterator[Problem]:
    most = call.signature.rank
    for position, (slot, operand) in enumerate(zip(call.slots, call.operands)):
        rank = 0 if operand.is_omitted else len(operand.dimensions)
        if rank and slot.axes and rank != len(slot.axes):
            yield call.problem(position, f"expected rank {len(slot.axes)}, not {operand}")
        elif most and rank > most:
            problem = call.problem(position, f"expected rank {most} at most, not {operand}")
            yield replace(problem, exceeds_max_rank=True)


def _extents(call: Call) -> Iterator[Problem]:
    """Check that operands agree on each axis, blaming those that differ from the majority."""
    same_axes = recurrent.same_axes(call)
    shaped = {
        position: (same_axes(slot.axes), operand)
        for position, (slot, operand) in enumerate(zip(call.slots, call.operands))
        if slot.axes and operand.dimensions and not operand.is_omitted
    }
    votes: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for axes, operand in shaped.values():
        for axis, size in zip(axes, operand.dimensions):
            votes[axis][size] += bool(size)
    for position, (axes, operand) in shaped.items():
        expected = [votes[axis].most_common(1)[0][0] for axis in axes]
        if not _agree(expected, operand.dimensions):
            why = f"expected the shape {expected}, not {list(operand.dimensions)}"
            yield call.problem(position, why)


def _agree(first: Sequence[int], second: Sequence[int]) -> bool:
    if not first or not second:
        return True
    return len(first) == len(second) and all(a == b or not a * b for a, b in zip(first, second))


def _subgraphs(call: Call, document: Document) -> Iterator[Problem]:
    for name in (slot.name for slot in call.overload.inputs if slot.kind == "graph"):
        graph = document.subgraph(call[name])
        arguments, results = call.all("arguments"), call.all("results")
        if name == "test":
            results = [Operand(BOOL8, (1,))]
        elif name == "body":
            if len(graph.outputs) < len(results) or not _alike(results, arguments[: len(results)]):
                why = "a loop's results must be the first values that it carries"
                yield call.problem(name, why)
            results = arguments[: len(graph.outputs)]
        sides = {"take": (graph.inputs, arguments), "give": (graph.outputs, results)}
        for verb, (found, wanted) in sides.items():
            if not _alike(found, wanted):
                lists = [", ".join(map(str, operands)) for operands in (wanted, found)]
                yield call.problem(name, f"this subgraph must {verb} {lists[0]}, not {lists[1]}")


def _alike(first: list[Operand], second: list[Operand]) -> bool:
    return len(first) == len(second) and all(
        (a.type, a.quantization) == (b.type, b.quantization) and _agree(a.dimensions, b.dimensions)
        for a, b in zip(first, second)
    )
