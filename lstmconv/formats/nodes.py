"""Give ONNX and TFLite reading rules checked access to a node's inputs."""

from collections.abc import Sequence

from lstmconv import ops
from lstmconv.errors import InvalidModelError, UnsupportedError, require
from lstmconv.formats.reading import ImportContext
from lstmconv.ir import Array, Dim, Value, dims
from lstmconv.ops.elementwise import BINARY, UNARY

# Operators go by their names in either format, in lower case and without underscores.
_RANK_INDEPENDENT = {"reshape", "gemm", "conv", "lstm", "gru", "rnn"}
"""These operators ignore their input's rank, or fail on any other."""
_ELEMENTWISE = {
    *UNARY, *BINARY, "cast", "clip", "greater", "identity", "leakyrelu", "logistic", "max", "min",
    "reciprocal", "relu", "relu6", "reducemax", "reducemean", "reducemin", "reducesum", "where",
}  # fmt: skip
"""These give the same numbers for a scalar as for a vector of one element."""


class NodeInputs:
    """The inputs of a source's node. An input that is absent or of the wrong kind raises."""

    context: ImportContext
    input_count: int

    def optional(self, position: int) -> Value | None:
        raise NotImplementedError

    def input(self, position: int = 0) -> Value:
        value = self.optional(position)
        if value is None:
            raise InvalidModelError(f"input {position} is missing")
        return value

    @property
    def inputs(self) -> list[Value]:
        return [self.input(position) for position in range(max(self.input_count, 1))]

    def constant(self, position: int) -> Array:
        data = ops.known_data(self.input(position))
        if data is None:
            raise self._depends_on_data(position)
        return data

    def number(self, position: int, default: float | None = None) -> float:
        """Return an input that must be one constant number."""
        if default is not None and not self.optional(position):
            return default
        data = self.constant(position)
        require(data.size == 1, f"input {position} must be one number")
        return data.item()  # type: ignore[no-any-return]

    def sizes(self, position: int) -> list[Dim]:
        """Return an input that holds sizes or positions, which may depend on the data."""
        value = self.input(position)
        require(value.dtype.kind == "i", f"input {position} must hold integers")
        if not isinstance(value.type.size, int):
            raise self._depends_on_data(position)
        return ops.as_sizes(value)

    def integers_at(self, position: int) -> tuple[int, ...]:
        known = self.sizes(position)
        if not dims.is_static(known):
            raise self._depends_on_data(position)
        return dims.static(known)

    def integer_at(self, position: int) -> int:
        known = self.integers_at(position)
        require(len(known) == 1, f"input {position} must be one number")
        return known[0]

    def without_singletons(self, readers: Sequence[str] = ("",)) -> Value:
        """Drop the first input's axes of size 1, given the kinds of the nodes that read the result.

        Dynamic axes stay. Where the source would drop one and that could show, the call fails.
        """
        x = self.input()
        x = ops.squeeze(x, *(axis for axis, dim in enumerate(x.shape) if dim == 1))
        unsure = [dim for dim in x.shape if not isinstance(dim, int) and not dims.at_least(dim, 2)]
        if not unsure or _RANK_INDEPENDENT.issuperset(map(str.lower, readers)):
            return x
        if x.rank == 1 and self._is_read_elementwise():
            return x
        listed = " or ".join(map(dims.as_declared, unsure))
        text = f"a squeeze names no axes, so a call fails where {listed} is 1"
        self.context.diagnostics.note("size-implied", text)
        ones = sum(dims.minimum(n, 1) - dims.minimum(dims.maximum(n - 1, 0), 1) for n in unsure)
        return ops.pick(ops.unsqueeze(x, 0), 0, ones)

    def _is_read_elementwise(self) -> bool:
        """Return whether this is a squeeze of the main graph that only `_ELEMENTWISE` follow."""
        own = next(reversed(self.context.places.values()), None)
        if not own or own.kind.lower() != "squeeze":
            return False
        names = set(own.outputs)
        for ref in (ref for ref in self.context.name_graph.nodes if names & set(ref.inputs)):
            kind = ref.kind.lower().replace("_", "")
            if kind in _ELEMENTWISE:
                names.update(ref.outputs)
            elif kind not in _RANK_INDEPENDENT:
                return False
        return True

    def _depends_on_data(self, position: int) -> UnsupportedError:
        why = f"input {position} is known only at run time, and it decides a rank or an option"
        return UnsupportedError(why, hint=self.context.hint_to_fix(self.input(position)))
