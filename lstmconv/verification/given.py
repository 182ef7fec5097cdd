"""The user's own arrays as probes, for each pair of models that a verification compares."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lstmconv.errors import UsageError
from lstmconv.formats.labels import Labels
from lstmconv.formats.samples import Batch, count_samples
from lstmconv.hints import Option
from lstmconv.ir import Array, Model
from lstmconv.passes.stream.driver import Streamed
from lstmconv.verification.compare.overlap import Joined, as_probe
from lstmconv.verification.compare.pairing import ZERO, Pairing
from lstmconv.verification.inputs import replay
from lstmconv.verification.inputs.probes import Probe
from lstmconv.verification.models import ModelUnderTest


@dataclass(frozen=True)
class GivenInputs:
    reference: ModelUnderTest
    batches: Sequence[Batch]
    labels: Labels | None = None

    def probes(self, pairing: Pairing) -> list[Probe]:
        """Make a probe of each batch, or for a stream of each clip of the compared length."""
        model, streamed = pairing.reference, self.reference.streamed
        if not streamed:
            state, pinned = pairing.state_inputs, pairing.pinned
            # A file as it reads does not know its batch axes, which count the samples.
            model = model.with_interface(
                axes={**self.reference.recovered.interface.axes, **model.interface.axes}
            )
            probes = (replay.from_arrays(model, x, state, pinned) for x in self._usable(model))
            labelled = (replace(probe, labels=y) for probe, y in zip(probes, self._labels))
            return [part for probe in labelled for part in _without_leftovers(probe, pairing)]
        return [
            as_probe(pairing, [clip] if isinstance(pairing, Joined) else streamed.calls(clip), like)
            for clip, like in self._clips(streamed)
            if not isinstance(pairing, Joined) or streamed.length(clip) == pairing.length
        ]

    def clips(self, streamed: Streamed) -> list[dict[str, Array]]:
        return [clip for clip, _ in self._clips(streamed)]

    def _clips(self, streamed: Streamed) -> Iterator[tuple[dict[str, Array], Probe]]:
        """Yield each clip, with a probe that lacks only its calls."""
        state = dict.fromkeys(streamed.whole.state_pairs, ZERO)
        for batch, labels in zip(self._usable(streamed.whole), self._labels):
            clips = replay.clips(streamed, batch, state)
            count = count_samples(streamed.whole, clips[0])
            if labels is not None and len(labels) > count * len(clips):  # each call has one
                labels = labels.reshape(-1, count, *labels.shape[1:]).swapaxes(0, 1)
            for k, clip in enumerate(clips):
                own = None if labels is None else labels[k * count : (k + 1) * count]
                if own is not None and len(own) != count:
                    why = f"there is one label for {count * len(clips)} clips"
                    raise UsageError(why, at=str(Option("labels")), hint="a label for each clip")
                yield clip, Probe("given inputs", [], True, streamed.length(clip), None, count, own)

    @property
    def _labels(self) -> Sequence[Array | None]:
        return self.labels.batches if self.labels else [None] * len(self.batches)

    def fits(self, pairing: Pairing) -> bool:
        try:
            return bool(self.probes(pairing))
        except UsageError:
            return False

    def _usable(self, model: Model) -> list[Batch]:
        """Leave out the inputs that options added to this model, or took from it."""
        reference = self.reference
        ports = (*reference.model.inputs, *(reference.changed or model).inputs)
        absent = [port for port in ports if port not in model.inputs]

        def is_usable(name: str) -> bool:
            return name not in reference.constants and not any(p.answers_to(name) for p in absent)

        return [{name: batch[name] for name in filter(is_usable, batch)} for batch in self.batches]


def _without_leftovers(probe: Probe, pairing: Pairing) -> list[Probe]:
    """A labelled sequence starts afresh where a fused layer keeps its state only by accident."""
    states, calls = pairing.reference.states, len(probe.calls)
    is_accident = states and not any(each.deliberate for each in states) and probe.steps > calls
    if probe.labels is None or not is_accident or not calls <= len(probe.labels) == probe.samples:
        return [probe]
    return [
        replace(probe, calls=[call], steps=probe.steps // calls, samples=len(own), labels=own)
        for call, own in zip(probe.calls, np.split(probe.labels, calls))
    ]
