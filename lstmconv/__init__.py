"""Convert LSTM models among TFLite, ONNX and Android NNAPI, and prove each conversion.

The names in `__all__` are the public API. Each is imported on first use, so that importing the
package, and the command's `--help`, cost nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lstmconv.api.comparison import verify
    from lstmconv.api.conversion import Conversion, convert, save
    from lstmconv.api.inspection import Inspection, TargetSupport, inspect
    from lstmconv.api.making import Case, build, make
    from lstmconv.api.model import Model, load
    from lstmconv.api.parameters import Parameters
    from lstmconv.api.recording import write_recorder
    from lstmconv.api.roundtrips import roundtrip
    from lstmconv.api.running import Session, run
    from lstmconv.api.summary import InnerTensorInfo, LayerInfo, StateInfo, TensorInfo
    from lstmconv.api.trip import Trip
    from lstmconv.diagnostics import Note
    from lstmconv.errors import (
        Error,
        InvalidModelError,
        LimitError,
        Problem,
        RuntimeCrashError,
        UnsupportedError,
        UsageError,
        VerificationError,
        WriteError,
    )
    from lstmconv.maker.layer import Cell, Layer
    from lstmconv.passes.footprint import Footprint
    from lstmconv.passes.plan import LayerPlan
    from lstmconv.pipeline.reach import RuntimeSupport
    from lstmconv.verification.result import (
        Answers,
        Check,
        Diagnosis,
        LayerCheck,
        Task,
        Verification,
    )

__all__ = [
    "Answers",
    "Case",
    "Cell",
    "Check",
    "Conversion",
    "Diagnosis",
    "Error",
    "Footprint",
    "InnerTensorInfo",
    "Inspection",
    "InvalidModelError",
    "Layer",
    "LayerCheck",
    "LayerInfo",
    "LayerPlan",
    "LimitError",
    "Model",
    "Note",
    "Parameters",
    "Problem",
    "RuntimeCrashError",
    "RuntimeSupport",
    "Session",
    "StateInfo",
    "TargetSupport",
    "Task",
    "TensorInfo",
    "Trip",
    "UnsupportedError",
    "UsageError",
    "Verification",
    "VerificationError",
    "WriteError",
    "build",
    "convert",
    "inspect",
    "load",
    "make",
    "roundtrip",
    "run",
    "save",
    "verify",
    "write_recorder",
]

_MODULES = {
    "api.comparison": ("verify",),
    "api.conversion": ("Conversion", "convert", "save"),
    "api.inspection": ("Inspection", "TargetSupport", "inspect"),
    "api.making": ("Case", "build", "make"),
    "api.model": ("Model", "load"),
    "api.parameters": ("Parameters",),
    "api.recording": ("write_recorder",),
    "api.roundtrips": ("roundtrip",),
    "api.running": ("Session", "run"),
    "api.summary": ("InnerTensorInfo", "LayerInfo", "StateInfo", "TensorInfo"),
    "api.trip": ("Trip",),
    "diagnostics": ("Note",),
    "maker.layer": ("Cell", "Layer"),
    "passes.footprint": ("Footprint",),
    "passes.plan": ("LayerPlan",),
    "pipeline.reach": ("RuntimeSupport",),
    "verification.result": ("Answers", "Check", "Diagnosis", "LayerCheck", "Task", "Verification"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lstmconv' has no attribute {name!r}")
    found = next((module for module, names in _MODULES.items() if name in names), "errors")
    return getattr(importlib.import_module(f"lstmconv.{found}"), name)


def __dir__() -> list[str]:
    return list(__all__)
