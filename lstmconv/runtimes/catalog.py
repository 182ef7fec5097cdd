"""A record for each real runtime. This imports nothing heavy, so runtimes can start first."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lstmconv.ir.graph import Rounding


@dataclass(frozen=True, eq=False)
class Runtime:
    name: str
    module: str
    """This module has the runtime's `Session`, and only the child process imports it."""
    gaps: Mapping[str, str] = field(default_factory=dict)
    """It cannot run some valid models. This maps a part of its message to the cause."""
    noise: str = ""
    """This says why its integer results may be worse than a file says."""
    inexact_transforms: bool = False
    """Its Fourier transforms lose several digits, unless their length is a power of two."""
    too_old: str | None = None
    """Its message about a file of a later version than it knows matches this pattern."""
    rounding: "Rounding" = "litert"
    needs_output_sizes: bool = False
    """The caller must allocate each output, even one whose size depends on the data."""
    checks_versions: bool = False
    """It refuses a file whose operators have later versions than it knows."""

    def known_gap(self, refusal: str) -> str | None:
        gaps = {"No module named": "it is not installed", **self.gaps}
        return next((gap for sign, gap in gaps.items() if sign in refusal), None)

    def __str__(self) -> str:
        return self.name


_FLEX = {"Select TensorFlow op": "the model has Flex operators"}
_OLD_KERNELS = "Didn't find op for builtin opcode"

ONNXRUNTIME = Runtime(
    "onnxruntime",
    "lstmconv.runtimes.ort",
    {
        "layout == 1": "it has no batch-major LSTM (layout=1)",
        "No Op registered for CudnnRNN": "it has no cuDNN operator",
    },
    noise="its int8 products saturate on x86 processors without VNNI",
    inexact_transforms=True,
    too_old="is till opset|Unsupported model IR version",
)
LITERT = Runtime(
    "LiteRT", "lstmconv.runtimes.litert", _FLEX, too_old=_OLD_KERNELS, checks_versions=True
)
COMPILED_MODEL = Runtime(
    "LiteRT CompiledModel",
    "lstmconv.runtimes.compiled_model",
    _FLEX,
    too_old=_OLD_KERNELS,
    checks_versions=True,
    needs_output_sizes=True,
)
GPU = replace(COMPILED_MODEL, name="LiteRT's GPU accelerator", module="lstmconv.runtimes.gpu")
MICRO = Runtime("TFLite Micro", "lstmconv.runtimes.micro", rounding="micro")
NO_COMPILER = "no C compiler was found"
COMPILED_C = Runtime(
    "this machine",
    "lstmconv.runtimes.compiled_c",
    {NO_COMPILER: f"{NO_COMPILER}; install gcc or clang, or name one in $CC"},
    rounding="nearest",
)
