"""The values that options choose among. This imports nothing heavy, so the command can use it."""

from typing import Literal

FormatName = Literal["onnx", "tflite", "nnapi"]
TargetName = Literal[FormatName, "c"]
ProfileName = Literal["litert", "compiled", "gpu", "web", "micro", "ethos-u"]
StateMode = Literal["auto", "reset", "carry", "explicit"]
Assumption = Literal["scales", "fixed"]
Form = Literal["auto", "fused", "loop", "unrolled", "fastest"]
Precision = Literal["float32", "float16", "dynamic", "int8", "int16x8"]
LayerPrecision = Literal["float32", "dynamic", "int8", "int16x8"]
