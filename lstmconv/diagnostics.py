"""What a conversion drops, assumes or changes, told as notes with stable codes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

Code = Literal[
    # Reading
    "option-ignored",
    "signature-chosen",
    "signature-renamed",
    "signature-dropped",
    "variable-frozen",
    "input-frozen",
    "metadata-dropped",
    "kernel-quirk",
    "size-implied",
    "layer-recovered",
    "loop-kept",
    "resized",
    "size-assumed",
    # Converting
    "state-mode",
    "streamed",
    "history-lost",
    "cell-clip-dropped",
    "layer-lowered",
    "operator-kept",
    "type-changed",
    "range-assumed",
    "float-fallback",
    "few-samples",
    "source-scales",
    "form-timed",
    # Writing
    "output-renamed",
    "rank-raised",
    "external-weights",
    "runtime-needed",
    # Verifying
    "ports-paired",
    "outputs-not-compared",
    "sizes-pinned",
    "state-reset",
    "executor-used",
    "executor-disagrees",
    "random-inputs",
    "probes-dropped",
    "probes-chaotic",
    "outputs-empty",
    "outputs-sampled",
    "reference-noisy",
    "reference-changed",
    "parameters-differ",
    "layers-unchecked",
    "drift",
]


@dataclass(frozen=True)
class Note:
    code: Code
    text: str


class Diagnostics:
    """The notes of one job, in order, and each only once."""

    def __init__(self, notes: Iterable[Note] = ()) -> None:
        self._notes = dict.fromkeys(notes)

    def note(self, code: Code, text: str) -> None:
        self._notes[Note(code, text)] = None

    def extend(self, notes: Iterable[Note]) -> None:
        self._notes.update(dict.fromkeys(notes))

    def __iter__(self) -> Iterator[Note]:
        return iter(self._notes)

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(note.text for note in self)
