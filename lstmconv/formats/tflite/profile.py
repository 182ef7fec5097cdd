"""What the TFLite writer must know of a runtime, beyond the operators that it has."""

from dataclasses import dataclass

from lstmconv.formats.profile import Profile
from lstmconv.ir import I16, DType, Model
from lstmconv.ops import Recurrent
from lstmconv.runtimes.catalog import MICRO, Runtime


@dataclass(frozen=True, kw_only=True)
class TfliteProfile(Profile):
    has_fill: bool = True
    """Its FILL operator takes every element type that is needed."""
    gathered_types: tuple[DType, ...] | None = None
    """Its GATHER operator takes only these element types."""
    empty_constants: bool = False
    """A constant with no elements counts as constant, though it has no buffer."""
    fixed_output_buffers: bool = False
    """The caller gives each output a buffer, which an operator must not reallocate."""
    guards_resizing: bool = False
    """Its default delegate must be kept from operators that it resizes wrongly."""

    def runtime_for(self, model: Model) -> Runtime | None:
        """Only TFLite Micro has a 16x8 LSTM operator."""
        has_16x8 = any(node.input.dtype == I16 for node in model.graph.find(Recurrent))
        return MICRO if has_16x8 else self.runtime
