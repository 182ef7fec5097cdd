"""The user's own arrays as probes, for each pair of models that a verification compares."""

from collections.abc import Sequence
from dataclasses import dataclass

from lstmconv.errors import UsageError
from lstmconv.formats.samples import Batch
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

    def probes(self, pairing: Pairing) -> list[Probe]:
        """Make a probe of each batch, or for a stream of each clip of the compared length."""
        model, streamed = pairing.reference, self.reference.streamed
        if not streamed:
            state, pinned = pairing.state_inputs, pairing.pinned
            return [replay.from_arrays(model, each, state, pinned) for each in self._usable(model)]
        return [
            as_probe(
                pairing,
                [clip] if isinstance(pairing, Joined) else streamed.calls(clip),
                Probe("given inputs", [], True, streamed.length(clip)),
            )
            for clip in self.clips(streamed)
            if not isinstance(pairing, Joined) or streamed.length(clip) == pairing.length
        ]

    def clips(self, streamed: Streamed) -> list[dict[str, Array]]:
        state = dict.fromkeys(streamed.whole.state_pairs, ZERO)
        batches = self._usable(streamed.whole)
        return [clip for each in batches for clip in replay.clips(streamed, each, state)]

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
