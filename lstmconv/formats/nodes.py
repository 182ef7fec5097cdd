"""Give ONNX and TFLite reading rules checked access to a node's inputs."""

from lstmconv import ops
from lstmconv.errors import InvalidModelError, UnsupportedError, require
from lstmconv.formats.reading import ImportContext
from lstmconv.ir import Array, Dim, Value, dims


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

    def _depends_on_data(self, position: int) -> UnsupportedError:
        why = f"input {position} is known only at run time, and it decides a rank or an option"
        return UnsupportedError(why, hint=self.context.hint_to_fix(self.input(position)))
