"""List the options of a test model. The command line reads this, so it imports nothing heavy."""

from typing import Literal

Gate = Literal["input", "forget", "cell", "output"]
Kind = Literal["step", "sequence", "bidirectional"]
ActivationName = Literal["tanh", "relu", "relu6", "sigmoid"]
FeatureName = Literal[
    "cifg",
    "peephole",
    "projection",
    "projection-bias",
    "layer-norm",
    "cross-linking",
    "parallel-linking",
    "no-bias",
    "lengths",
    "h-input",
    "c-input",
    "state-outputs",
    "weight-inputs",
    "cell-clip",
    "projection-clip",
    "gate-clip",
    "batch-major",
    "reverse",
    "merged",
    "float16",
    "relaxed",
    "int8",
    "uint8",
]
