"""Compare a source with a resized or streamed model, on the part where they must agree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lstmconv.errors import UnsupportedError
from lstmconv.executor import filled, sizes_shown
from lstmconv.ir import Array, Dim, Model, Symbol, dims
from lstmconv.passes.axes.mapping import TIME, axes_with, is_independent
from lstmconv.passes.axes.resize import bound
from lstmconv.passes.quantize.calibration import Feed
from lstmconv.passes.state.modes import stateless
from lstmconv.passes.stream.driver import Streamed, finest_stream
from lstmconv.runtimes.protocol import CallSequence
from lstmconv.verification.compare.pairing import ZERO, Pairing
from lstmconv.verification.compare.ports import inputs_of
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.inputs.sizing import Sizer, number
from lstmconv.verification.outputs import Outputs

Region = dict[int, slice]
"""Maps an axis of an output to the slice of it that is compared."""

_STEPS = 48
_EXTRA_ROWS = 2
_EXTRA_CALLS = 3


@dataclass(frozen=True, kw_only=True)
class Overlap(Pairing):
    """Pairs one call of the source, from its initial state, with the other model's calls."""

    gate: Pairing
    """Pairs the other model with the source as the options changed it."""
    regions: Mapping[str, tuple[Region, Region]]
    """Maps each compared output to its region in the source and in the other model."""
    claim: str
    """The cause that a diagnosis gives if the comparison fails."""

    def feeds(self, whole: Feed) -> Sequence[Feed]:
        raise NotImplementedError

    def joined(self, output: str, arrays: Sequence[Array]) -> Array:
        return arrays[-1]

    def fault(self) -> str | None:
        return None

    @cached_property
    def carries(self) -> bool:
        return False

    def reference_calls(self, probe: Probe) -> CallSequence:
        return super().reference_calls(replace(probe, calls=probe.calls[:1]))

    def other_calls(self, probe: Probe) -> CallSequence:
        (call,) = self.reference_calls(probe)["calls"]
        whole = {port.name: array for port, array in zip(self.reference.inputs, call)}
        return self.gate.other_calls(as_probe(self.gate, self.feeds(whole), probe))

    def results(self, calls: Iterable[list[Array]], side: int) -> Outputs:
        names = [ref.port.name for ref, _ in self.outputs]
        columns = zip(*super().results(calls, side))
        arrays = (self.joined(name, column) for name, column in zip(names, columns))
        return Outputs([[_sliced(x, self.regions[name][side]) for name, x in zip(names, arrays)]])


def as_probe(gate: Pairing, feeds: Sequence[Feed], like: Probe) -> Probe:
    """Turn `feeds` into calls of the changed model, feeding back each state that they lack."""
    model, starts = gate.reference, gate.state_inputs
    sizes = sizes_shown(model, feeds[0])
    fresh = {
        port.name: filled(starts.get(k, ZERO), tuple(number(d, sizes) for d in v.shape), v.type)
        for k, (port, v) in enumerate(zip(model.inputs, model.input_values))
    }
    calls = [[feed.get(name, array) for name, array in fresh.items()] for feed in feeds]
    return replace(like, calls=calls, streams=True, spec=None)


def _sliced(array: Array, region: Region) -> Array:
    return array[tuple(region.get(axis, slice(None)) for axis in range(array.ndim))]


@dataclass(frozen=True, kw_only=True)
class Joined(Overlap):
    """Compares a whole sequence with the concatenated results of a stream's calls."""

    streamed: Streamed
    length: int

    @cached_property
    def pinned(self) -> dict[Symbol, Dim]:
        pinned: dict[Symbol, Dim] = {}
        for ours, theirs in self.inputs:
            timeline = self.streamed.inputs.get(ours.port.name)
            for axis, (dim, size) in enumerate(zip(ours.type.shape, theirs.type.shape)):
                if (symbol := dims.as_symbol(dim)) and isinstance(size, int):
                    pinned[symbol] = self.length if timeline and timeline.axis == axis else size
        return pinned

    def feeds(self, whole: Feed) -> Sequence[Feed]:
        return self.streamed.calls(whole)

    def joined(self, output: str, arrays: Sequence[Array]) -> Array:
        timeline = self.streamed.outputs.get(output)
        return np.concatenate(arrays, timeline.axis) if timeline and len(arrays) > 1 else arrays[-1]


def stream_pairing(base: Pairing, gate: Pairing, streamed: Streamed, length: int) -> Joined:
    """Pair a whole sequence with a stream, leaving out outputs that they do not share."""
    calls, rest = divmod(length, streamed.frames)
    ends_together = not rest and (not streamed.lags or base.reference is streamed.whole)
    regions: dict[str, tuple[Region, Region]] = {}
    for name in (ref.port.name for ref, _ in base.outputs):
        if timeline := streamed.outputs.get(name):
            axis, steps, delay = timeline
            if calls * steps > delay:
                regions[name] = {axis: slice(calls * steps - delay)}, {axis: slice(delay, None)}
        elif ends_together:
            regions[name] = {}, {}
    claim = "the calls, put together, do not give what the whole sequence gives"
    return Joined(
        **_fields(base, regions, ", with its calls put together,"),
        gate=gate,
        claim=claim,
        streamed=streamed,
        length=length,
    )


def min_test_length(streamed: Streamed) -> int:
    """Return a length in whole calls that outlasts the delay and gives a fault time to show."""
    whole, frames = streamed.whole, streamed.frames
    sizer = Sizer(whole, {})
    least = number(TIME.dim, sizer.choose(_STEPS, 1))
    delays = (-(-each.delay // each.steps) for each in streamed.outputs.values())
    return (-(-least // frames) + max(delays, default=streamed.delay) + _EXTRA_CALLS) * frames


def source_length(source: Pairing, streamed: Streamed, wanted: int) -> int:
    """Return the length to run the source at, or 0 if another of its fixed axes was changed."""
    for ours, theirs in source.inputs:
        timeline = streamed.inputs.get(ours.port.name)
        for axis, (dim, size) in enumerate(zip(ours.type.shape, theirs.type.shape)):
            if isinstance(dim, int) and timeline and timeline.axis == axis:
                wanted = dim
            elif isinstance(dim, int) and isinstance(size, int) and dim != size:
                return 0
    return wanted if wanted >= streamed.frames else 0


def _fields(
    base: Pairing, regions: Mapping[str, tuple[Region, Region]], call_description: str
) -> dict[str, Any]:
    own = {each.name: getattr(base, each.name) for each in fields(base)}
    outputs = [pair for pair in base.outputs if pair[0].port.name in regions]
    return own | {"outputs": outputs, "regions": regions, "call_description": call_description}


class _SizeChange(NamedTuple):
    old: int
    new: int
    is_batch: bool


@dataclass(frozen=True, kw_only=True)
class Resized(Overlap):
    """Compares the source with the last rows of the other's batch, or with its first steps."""

    changes: Mapping[tuple[str, int], _SizeChange]

    def feeds(self, whole: Feed) -> Sequence[Feed]:
        feed = dict(whole)
        for (name, axis), (old, new, is_batch) in self.changes.items():
            # Reversing the input gives extra rows and steps that are valid and yet differ.
            own, more = feed[name], np.arange(max(new - old, 0)) % old
            others = np.take(np.flip(own), more, axis)
            both = np.concatenate([others, own] if is_batch else [own, others], axis)
            feed[name] = _sliced(both, {axis: slice(-new, None) if is_batch else slice(new)})
        return [feed]


def resize_pairing(base: Pairing, gate: Pairing, symbolic_model: Model) -> Resized | None:
    """Pair a source with its resized form, or return None if no output need stay the same."""
    shapes = {ref.port.name: ref.type.shape for ref in inputs_of(symbolic_model)}
    sizes: dict[Symbol, tuple[int, Dim]] = {}
    places = {}
    for ours, theirs in base.inputs:
        axes = zip(shapes.get(ours.port.name, ()), ours.type.shape, theirs.type.shape)
        for axis, (dim, old, new) in enumerate(axes):
            if (symbol := dims.as_symbol(dim)) and isinstance(old, int):
                sizes[symbol], places[ours.port.name, axis] = (old, new), symbol
    changes: dict[Symbol, _SizeChange] = {}
    regions: dict[str, Region] = {port.name: {} for port in symbolic_model.outputs}
    for symbol, (old, new) in sizes.items():
        change, parts = _shared_rows(symbolic_model, symbol, old, new) or _shared_prefix(
            symbolic_model, symbol, old, new
        )
        if not parts and isinstance(new, int):
            return None
        if parts:
            changes[symbol] = change
            regions = {name: each | parts[name] for name, each in regions.items() if name in parts}
    batch = any(change.is_batch for change in changes.values())
    claim = "a row depends on the others of its batch" if batch else "a step depends on later ones"
    on_both_sides = {name: (each, each) for name, each in regions.items()}
    pairing = Resized(
        **_fields(base, on_both_sides, ", at other sizes,"),
        gate=gate,
        claim=f"{claim}, or on the new sizes",
        changes={place: changes[symbol] for place, symbol in places.items() if symbol in changes},
    )
    return pairing if changes and pairing.outputs else None


def _shared_rows(
    model: Model, symbol: Symbol, old: int, new: Dim
) -> tuple[_SizeChange, dict[str, Region]] | None:
    if not is_independent(model.graph, symbol):
        return None
    change = _SizeChange(old, new if isinstance(new, int) else old + _EXTRA_ROWS, is_batch=True)
    return change, {
        port.name: dict.fromkeys(axes_with(symbol, value.shape), slice(-min(change[:2]), None))
        for port, value in zip(model.outputs, model.output_values)
        if all(value.shape[axis] == symbol.dim for axis in axes_with(symbol, value.shape))
    }


def _shared_prefix(
    model: Model, symbol: Symbol, old: int, new: Dim
) -> tuple[_SizeChange, dict[str, Region]]:
    """Return the change of length, and the leading steps that both lengths must agree on."""
    named = {each: Symbol(f"other {each}").dim for each in model.symbols} | {symbol: TIME.dim}
    model = bound(stateless(model), named)
    try:
        streamed = finest_stream(model)
        frames, timelines = streamed.frames, streamed.outputs
    except UnsupportedError:
        frames, timelines = 1, {}
    change = _SizeChange(old, new if isinstance(new, int) else old + _EXTRA_CALLS * frames, False)
    is_even = old % frames == change.new % frames == 0  # or else SAME padding may differ
    calls = min(old, change.new) // frames if is_even else 0
    return change, {
        name: {axis: slice(calls * steps - delay)}
        for name, (axis, steps, delay) in timelines.items()
        if calls * steps > delay
    }
