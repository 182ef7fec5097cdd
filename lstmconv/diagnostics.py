"""What a conversion drops, assumes or changes, told as notes with stable codes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypedDict

Code = Literal[
    # Reading
    "option-ignored",
    "data-ignored",
    "data-read",
    "operator-unsupported",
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
    "mixed-precision",
    "few-samples",
    "source-scales",
    "form-timed",
    "faster-form",
    # Writing
    "output-renamed",
    "rank-raised",
    "external-weights",
    "runtime-needed",
    "buffer-needed",
    "partly-accelerated",
    "arena",
    "self-test-loose",
    # Verifying
    "ports-paired",
    "outputs-not-compared",
    "part-compared",
    "sizes-pinned",
    "state-reset",
    "executor-used",
    "gpu-missing",
    "float16-cost",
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
    "branches-not-run",
    "drift",
]


_NAMED_PLACES = 3


@dataclass(frozen=True)
class Note:
    """Something that was dropped, assumed or changed. The code is stable, and the text is not."""

    code: Code
    text: str
    places: tuple[str, ...] = ()
    """It is about these layers or nodes, if it is about any."""


class NoteFields(TypedDict):
    """Every result holds its notes in these fields."""

    notes: tuple[str, ...]
    diagnostics: tuple[Note, ...]


def note_fields(notes: Iterable[Note]) -> NoteFields:
    """Notes that differ only in their places become one."""
    groups: dict[object, list[Note]] = {}
    for note in dict.fromkeys(notes):
        key = note.text.replace(note.places[0], "", 1) if len(note.places) == 1 else note.text
        groups.setdefault((note.code, key), []).append(note)
    merged = tuple(_merged(*group) for group in groups.values())
    return {"notes": tuple(note.text for note in merged), "diagnostics": merged}


def _merged(first: Note, *rest: Note) -> Note:
    others = [place for note in rest for place in note.places]
    if not others:
        return first
    listed = ", ".join(others) if len(others) < _NAMED_PLACES else f"{len(others)} more"
    return Note(first.code, f"{first.text}; likewise for {listed}", (*first.places, *others))


class Diagnostics:
    """Gathers the notes of one call, in order, and each only once."""

    def __init__(self, notes: Iterable[Note] = ()) -> None:
        self._notes = dict.fromkeys(notes)

    def note(self, code: Code, text: str, at: str = "") -> None:
        """`at` is the place that the text names."""
        self._notes[Note(code, text, (at,) if at else ())] = None

    def extend(self, notes: Iterable[Note]) -> None:
        self._notes.update(dict.fromkeys(notes))

    def __iter__(self) -> Iterator[Note]:
        return iter(self._notes)

    @property
    def texts(self) -> tuple[str, ...]:
        return note_fields(self)["notes"]
