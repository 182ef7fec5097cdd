"""The op that stands for a source's operator that lstmconv cannot read."""

from dataclasses import dataclass, replace
from typing import Any

from lstmconv.errors import Problem, UnsupportedError
from lstmconv.ir import Graph, Inputs, Op, TensorType, Value, fresh_size


@dataclass(frozen=True, kw_only=True)
class Opaque(Op):
    """Only the types of its results are known. A format's own subclass can be written back."""

    kind: str
    problems: tuple[Problem, ...]
    """These say why the operator was not read."""
    types: tuple[TensorType, ...]
    """A size of -1 is known only at run time."""
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    """The input and output names are those of the source file."""
    input_types: tuple[TensorType | None, ...] = ()

    folds = False
    defines_sizes = True

    @property
    def label(self) -> str:
        return self.kind

    @property
    def settings(self) -> object:
        """Return a key that is equal for two ops that are known to do the same."""
        return self

    def on(self, inputs: Inputs) -> tuple[Value, ...]:
        types = tuple(value.type if value else None for value in inputs)
        return replace(self, input_types=types).apply(*inputs)

    def infer(self, *inputs: TensorType | None) -> tuple[TensorType, ...]:
        """Refuse inputs of other types than the file's, as their results' types are unknown."""
        for new, old in zip(filter(None, inputs), filter(None, self.input_types)):
            resized = new.is_static and old.is_static and new.shape != old.shape
            if resized or new.with_shape(old.shape) != old:
                raise UnsupportedError.of(self.problems)
        return tuple(
            t.with_shape(fresh_size() if d == -1 else d for d in t.shape) for t in self.types
        )

    def evaluate(self, *arrays: Any) -> Any:
        raise UnsupportedError.of(self.problems)


def unread(graph: Graph) -> list[Problem]:
    """Return the reasons why the graph's opaque ops were not read."""
    return [problem for node in graph.find(Opaque) for problem in node.op.problems]
