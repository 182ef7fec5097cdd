"""The user's own arrays as probes, for each pair of models that a verification compares."""

from collections.abc import Mapping
from dataclasses import dataclass

from lstmconv.errors import UsageError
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
    arrays: Mapping[str, Array]

    def probes(self, pairing: Pairing) -> list[Probe]:
        """One, or for a stream one for each clip."""
        model, streamed = pairing.reference, self.reference.streamed
        if not streamed:
            arrays = self._usable(model)
            return [replay.from_arrays(model, arrays, pairing.state_inputs, pairing.pinned)]
        return [
            as_probe(
                pairing,
                [clip] if isinstance(pairing, Joined) else streamed.calls(clip),
                Probe("given inputs", [], True, streamed.length(clip)),
            )
            for clip in self.clips(streamed)
        ]

    def clips(self, streamed: Streamed) -> list[dict[str, Array]]:
        state = dict.fromkeys(streamed.pairs, ZERO)
        return replay.clips(streamed, self._usable(streamed.whole), state)

    def fits(self, pairing: Pairing) -> bool:
        try:
            return bool(self.probes(pairing))
        except UsageError:
            return False

    def _usable(self, model: Model) -> dict[str, Array]:
        """Without the inputs that options added to this model, or took from it."""
        reference = self.reference
        ports = (*reference.model.inputs, *(reference.changed or model).inputs)
        absent = [port for port in ports if port not in model.inputs]
        return {
            name: array
            for name, array in self.arrays.items()
            if name not in reference.constants and not any(p.answers_to(name) for p in absent)
        }
