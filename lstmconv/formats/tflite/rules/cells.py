"""List the position of each operand of the recurrent operators."""

from collections.abc import Mapping
from dataclasses import dataclass

from lstmconv.ops import Lstm, Operands, Recurrent, Rnn


def _lstm(start: int, h: int, norm: int | None = None, aux: int | None = None) -> Operands[int]:
    def four(first: int | None) -> tuple[int, ...]:
        return () if first is None else tuple(range(first, first + 4))

    return Operands(
        x=0,
        weights=four(start),
        recurrent=four(start + 4),
        peephole=(start + 8, start + 9, None, start + 10),
        bias=four(start + 11),
        projection=start + 15,
        projection_bias=start + 16,
        h=h,
        c=h + 1,
        norm=four(norm),
        aux=None if aux is None else 39,
        aux_weights=four(aux),
    )


def _rnn(start: int, aux: int | None = None) -> Operands[int]:
    extra = {} if aux is None else {"aux": 9, "aux_weights": (aux,)}
    return Operands(0, (start,), (start + 1,), (start + 2,), h=start + 3, **extra)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Layout:
    op: type[Recurrent]
    halves: tuple[Operands[int], ...]
    """This gives the position of each operand, for each direction."""
    single_step: bool = False

    @property
    def input_count(self) -> int:
        return 1 + max(k for half in self.halves for k in half.flat() if k is not None)


LAYOUTS: Mapping[str, Layout] = {
    "LSTM": Layout(Lstm, (_lstm(1, 18, norm=20),), single_step=True),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": Layout(Lstm, (_lstm(1, 18, norm=20),)),
    "BIDIRECTIONAL_SEQUENCE_LSTM": Layout(Lstm, (_lstm(1, 35, aux=40), _lstm(18, 37, aux=44))),
    "RNN": Layout(Rnn, (_rnn(1),), single_step=True),
    "UNIDIRECTIONAL_SEQUENCE_RNN": Layout(Rnn, (_rnn(1),)),
    "BIDIRECTIONAL_SEQUENCE_RNN": Layout(Rnn, (_rnn(1, aux=10), _rnn(5, aux=11))),
}
