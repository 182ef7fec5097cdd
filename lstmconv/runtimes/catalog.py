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

    def known_gap(self, refusal: str) -> str | None:
        gaps = {"No module named": "it is not installed", **self.gaps}
        return next((gap for sign, gap in gaps.items() if sign in refusal), None)

    def __str__(self) -> str:
        return self.name


_FLEX = {"Select TensorFlow op": "the model has Flex operators"}

ONNXRUNTIME = Runtime(
    "onnxruntime",
    "lstmconv.runtimes.ort",
    {"layout == 1": "it has no batch-major LSTM (layout=1)"},
)
LITERT = Runtime("LiteRT", "lstmconv.runtimes.litert", _FLEX)
COMPILED_MODEL = Runtime("LiteRT CompiledModel", "lstmconv.runtimes.compiled_model", _FLEX)
MICRO = Runtime("TFLite Micro", "lstmconv.runtimes.micro")
