"""How to call two models so that they should agree: their ports, their sizes and their state."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from lstmconv.executor import bind_sizes, filled, real, sizes_shown, stored
from lstmconv.hints import Option
from lstmconv.ir import Array, Dim, Model, Symbol, TensorType, dims
from lstmconv.ops import Dequantize
from lstmconv.runtimes.protocol import CallSequence
from lstmconv.verification.compare import ports
from lstmconv.verification.compare.ports import Match, PortRef, by_shape, inputs_of, unmatched
from lstmconv.verification.inputs.domains import domain_of
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.inputs.sizing import number
from lstmconv.verification.outputs import Outputs

ZERO = np.zeros(())


@dataclass(frozen=True, kw_only=True)
class Pairing:
    reference: Model
    other: Model
    inputs: Match
    outputs: Match
    feedback: Mapping[int, int]
    """This maps each state input of the reference to the output that feeds it."""
    starts: Mapping[str, Array]
    """These are the initial values of state inputs, by name. Any others start as zeros."""
    ports_changed: bool = False
    """An option changed which ports there are, or how state is held."""

    call_description: str = ""
    """This says how the other model is called, if not as the reference is."""

    @cached_property
    def spare_inputs(self) -> tuple[list[PortRef], list[PortRef]]:
        return unmatched(inputs_of(self.reference), inputs_of(self.other), self.inputs)

    @cached_property
    def spare_outputs(self) -> tuple[list[PortRef], list[PortRef]]:
        return unmatched(*ports.compared_outputs(self.reference, self.other), self.outputs)

    @cached_property
    def exposed(self) -> dict[int, int]:
        """Return the state that only the other model takes and returns.

        Another converter's file may not show its pairs, and then they are matched by shape.
        """
        inputs, outputs = self.spare_inputs[1], self.spare_outputs[1]
        pairs = self.other.state_pairs
        known = [(a, b) for a in inputs for b in outputs if pairs.get(a.index) == b.index]
        return positions(known + next(by_shape(*unmatched(inputs, outputs, known))))

    @cached_property
    def shared(self) -> dict[int, int]:
        """Return the reference's state that the other model takes and returns too."""
        inputs, outputs = positions(self.inputs), positions(self.outputs)
        return {k: v for k, v in self.feedback.items() if k in inputs and v in outputs}

    @cached_property
    def carries(self) -> bool:
        """Say whether state that the two hold in different ways lives on from call to call."""
        own = len(self.reference.states) + len(self.spare_inputs[0])
        theirs = len(self.other.states) + len(self.exposed)
        return own == theirs if self.ports_changed else bool(own and theirs)

    @cached_property
    def pinned(self) -> dict[Symbol, Dim]:
        """Return the dynamic axes that the other model fixes."""
        axes = (pair for a, b in self.inputs for pair in zip(a.type.shape, b.type.shape))
        return {s: size for dim, size in axes if (s := dims.as_symbol(dim)) and type(size) is int}

    @property
    def state_inputs(self) -> dict[int, Array]:
        """Return the reference's state inputs, with their initial values."""
        indices = {*self.feedback, *(ref.index for ref in self.spare_inputs[0])}
        return {k: self.starts.get(self.reference.inputs[k].name, ZERO) for k in sorted(indices)}

    @property
    def spans(self) -> dict[int, tuple[float, float]]:
        """Return what the other model's quantization leaves of each input's range."""
        graph = self.other.graph
        spans = {a.index: domain_of(graph, graph.inputs[b.index]).span for a, b in self.inputs}
        return {index: span for index, span in spans.items() if span}

    def output_step(self, output: int) -> float:
        """Return the step of an output that the reference rounds. The other may be off by it."""
        a, b = self.outputs[output]
        value = self.reference.output_values[a.index]
        while value.producer and (value.producer.op.moves_only or value.made_by(Dequantize)):
            value = value.producer.input
        own = value.type.quantization or completed(a.type, b.type)[0].quantization
        return max(max(q.scales) for q in (own, b.type.quantization) if q) if own else 0

    def remembers(self, probe: Probe) -> bool:
        """Say whether this probe's calls depend on the calls before them."""
        return self.carries or (probe.streams and bool(self.shared))

    def deciding_outputs(self, probe: Probe) -> list[int]:
        """List the paired outputs, without a state whose effect shows in the others."""
        state = {*self.shared.values()} if probe.streams and len(probe.calls) > 1 else set()
        others = [k for k, (ref, _) in enumerate(self.outputs) if ref.index not in state]
        return others or [*range(len(self.outputs))]

    def fault(self) -> str | None:
        """Say why the two cannot be compared, if they cannot."""
        for a, b in self.inputs + self.outputs:
            if not ports.shapes_agree(a.type, b.type):
                return f"{a} has shape {list(b.type.shape)}, not {list(a.type.shape)}"
        strict, state = not self.ports_changed, Option("state")
        faults = {
            "the other model has no input like {}": strict and self.spare_inputs[0],
            "the other model has no output like {}": strict and self.spare_outputs[0],
            "the other model has a further input, {}": [
                ref
                for ref in self.spare_inputs[1]
                if ref.index not in self.exposed and not ref.port.scratch
            ],
            f"the other model takes state in {{}}, and the reference has none (see {state})": (
                strict
                and not self.reference.states
                and [r for r in self.spare_inputs[1] if not r.port.scratch]
            ),
        }
        return next((text.format(refs[0]) for text, refs in faults.items() if refs), None)

    def reference_calls(self, probe: Probe) -> CallSequence:
        spare = {ref.index: ref for ref in self.spare_inputs[0]}
        starts = self.state_inputs
        start = cache(lambda k, shape: filled(starts[k], shape, spare[k].type))
        calls = [
            [start(k, a.shape) if k in spare else a for k, a in enumerate(c)] for c in probe.calls
        ]
        feedback = {k: v for k, v in self.feedback.items() if k in spare and self.carries}
        resets = (1 if self.carries else len(calls)) if self.reference.states else 0
        feedback |= self.shared if probe.streams else {}
        return CallSequence(calls=calls, feedback=feedback, resets=resets)

    def other_calls(self, probe: Probe) -> CallSequence:
        inputs, outputs = positions(self.inputs), positions(self.outputs)
        feedback = {inputs[k]: outputs[v] for k, v in self.shared.items() if probe.streams}
        feedback |= self.exposed if self.carries else {}
        # A model that the IR shows no state in is never reset, so that leftovers show.
        each_call = self.ports_changed and not self.carries
        resets = (len(probe.calls) if each_call else 1) if self.other.states else 0
        spare: dict[object, dict[int, Array]] = {}
        calls = [self._translated(call, spare) for call in probe.calls]
        return CallSequence(calls=calls, feedback=feedback, resets=resets)

    @cached_property
    def _types(self) -> list[tuple[TensorType, TensorType]]:
        return [completed(a.type, b.type) for a, b in self.inputs + self.outputs]

    def _translated(self, call: list[Array], spare: dict[object, dict[int, Array]]) -> list[Array]:
        """`spare` keeps the arrays for the other model's further inputs, by the call's shapes."""
        arrays: dict[int, Array] = {}
        for (a, b), (ours, theirs) in zip(self.inputs, self._types):
            array = call[a.index]
            if (ours.dtype, ours.quantization) != (theirs.dtype, theirs.quantization):
                array = stored(real(array, ours), theirs)
            arrays[b.index] = (
                array if ours.rank == theirs.rank else array.reshape([1] * theirs.rank)
            )
        if (shapes := tuple(array.shape for array in call)) not in spare:
            feeds = {self.other.inputs[index].name: array for index, array in arrays.items()}
            sizes = bind_sizes(self.reference, call) | sizes_shown(self.other, feeds)
            spare[shapes] = {
                ref.index: filled(
                    self.starts.get(ref.port.name, ZERO),
                    tuple(number(dim, sizes) for dim in ref.type.shape),
                    ref.type,
                )
                for ref in self.spare_inputs[1]
            }
        arrays |= spare[shapes]
        return [arrays[index] for index in range(len(arrays))]

    def results(self, calls: Iterable[list[Array]], side: int) -> Outputs:
        """Return what is compared of all the calls of one probe."""
        return Outputs(self.real_outputs(call, side) for call in calls)

    def real_outputs(self, call: list[Array], side: int) -> list[Array]:
        """Give the paired outputs of the reference (side 0) or the other (1) as real numbers."""
        arrays = []
        for refs, types in zip(self.outputs, self._types[len(self.inputs) :]):
            array = real(call[refs[side].index], types[side]).astype(np.float64)
            arrays.append(array.reshape(1) if array.ndim == 0 else array)
        return arrays


def completed(a: TensorType, b: TensorType) -> tuple[TensorType, TensorType]:
    """An ONNX port does not state its quantization, so it takes that of its partner."""
    if a.dtype != b.dtype:
        return a, b
    first, second = a.quantization, b.quantization
    return replace(a, quantization=first or second), replace(b, quantization=second or first)


def positions(match: Match) -> dict[int, int]:
    return {a.index: b.index for a, b in match}
