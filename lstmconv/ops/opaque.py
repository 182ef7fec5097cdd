"""What stands for a source's operator that lstmconv cannot read."""

from dataclasses import dataclass, replace
from typing import Any

from lstmconv.errors import Problem, UnsupportedError
from lstmconv.ir import Graph, Inputs, Op, TensorType, Value, fresh_size


@dataclass(frozen=True, kw_only=True)
class Opaque(Op):
    """Only the types of its results are known. A format's own subclass can be written back."""

    kind: str
    problems: tuple[Problem, ...]
    """Why it was not read."""
    types: tuple[TensorType, ...]
    """A size of -1 is known only at run time."""
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    """In the file that it was read from."""
    input_types: tuple[TensorType | None, ...] = ()

    folds = False
    defines_sizes = True

    @property
    def label(self) -> str:
        return self.kind

    @property
    def settings(self) -> object:
        """Equal for two that do the same, as far as that is known."""
        return self

    def on(self, inputs: Inputs) -> tuple[Value, ...]:
        return replace(self, input_types=tuple(v.type if v else None for v in inputs)).apply(
            *inputs
        )

    def infer(self, *inputs: TensorType | None) -> tuple[TensorType, ...]:
        """Nothing is known of what it makes of other inputs."""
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
    """Why the graph's opaque ops were not read."""
    return [problem for node in graph.find(Opaque) for problem in node.op.problems]
