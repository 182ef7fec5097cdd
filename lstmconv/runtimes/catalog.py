"""A record for each real runtime. This imports nothing heavy, so runtimes can start first."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Runtime:
    name: str
    module: str
    """It has the runtime's `Session`, and only the child process imports it."""
    gaps: Mapping[str, str] = field(default_factory=dict)
    """Valid models that it cannot run: a part of its message, and the cause."""
    noise: str = ""
    """Why its integer results may be worse than a file says."""
    too_old: str | None = None
    """A pattern for its message about a file of a later version than it knows."""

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
    {"layout == 1": "it has no batch-major LSTM (layout=1)"},
    noise="its int8 products saturate on x86 processors without VNNI",
    too_old="is till opset|Unsupported model IR version",
)
LITERT = Runtime("LiteRT", "lstmconv.runtimes.litert", _FLEX, too_old=_OLD_KERNELS)
COMPILED_MODEL = Runtime(
    "LiteRT CompiledModel", "lstmconv.runtimes.compiled_model", _FLEX, too_old=_OLD_KERNELS
)
MICRO = Runtime("TFLite Micro", "lstmconv.runtimes.micro")
