"""What the TFLite writer must know of a runtime, beyond the operators that it has."""

from collections.abc import Callable
from dataclasses import dataclass

from lstmconv.formats.profile import Profile
from lstmconv.formats.tflite.document import Document
from lstmconv.formats.tflite.gpu_device import has_gpu
from lstmconv.ir import I16, DType, Model
from lstmconv.ops import Recurrent
from lstmconv.runtimes.catalog import COMPILED_MODEL, GPU, MICRO, Runtime


@dataclass(frozen=True, kw_only=True)
class TfliteProfile(Profile):
    has_fill: bool = True
    """Its FILL operator takes every element type that is needed."""
    gathered_types: tuple[DType, ...] | None = None
    """Its GATHER operator takes only these element types."""
    empty_constants: bool = False
    """A constant with no elements counts as constant, though it has no buffer."""
    gpu_operators: frozenset[str] = frozenset()
    """The file is meant for a GPU, which takes these operators."""
    preferred: frozenset[str] = frozenset()
    """Its delegates take these operators, or run them faster than others that would do."""
    port_types: tuple[DType, ...] | None = None
    """Its interface passes only these element types."""
    guards_resizing: bool = False
    """Its default delegate must be kept from operators that it resizes wrongly."""
    left_by_npu: Callable[[Document], list[str]] = lambda document: []
    """The file is meant for an NPU, and this names the operators that stay on the CPU."""

    def prefers(self, name: str) -> bool:
        return name in self.preferred and name not in self.without_ops

    def runtime_for(self, model: Model) -> Runtime | None:
        """Only TFLite Micro has a 16x8 LSTM operator, and not every machine has a GPU."""
        if self.runtime is GPU and not has_gpu():
            return COMPILED_MODEL
        has_16x8 = any(node.input.dtype == I16 for node in model.graph.find(Recurrent))
        return MICRO if has_16x8 else self.runtime
