"""Convert LSTM models among TFLite, ONNX and Android NNAPI, and prove each conversion.

The names in `__all__` are the public API. Each is imported on first use, so that importing the
package, and the command's `--help`, cost nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lstmconv.api.comparison import verify
    from lstmconv.api.conversion import Conversion, convert, save
    from lstmconv.api.inspection import Inspection, inspect
    from lstmconv.api.model import Model, load, run
    from lstmconv.api.roundtrips import Trip, roundtrip
    from lstmconv.errors import (
        Error,
        InvalidModelError,
        LimitError,
        RuntimeCrashError,
        UnsupportedError,
        UsageError,
        VerificationError,
        WriteError,
    )
    from lstmconv.verification.result import Check, Diagnosis, Verification

__all__ = [
    "Check",
    "Conversion",
    "Diagnosis",
    "Error",
    "Inspection",
    "InvalidModelError",
    "LimitError",
    "Model",
    "RuntimeCrashError",
    "Trip",
    "UnsupportedError",
    "UsageError",
    "Verification",
    "VerificationError",
    "WriteError",
    "convert",
    "inspect",
    "load",
    "roundtrip",
    "run",
    "save",
    "verify",
]

_HOMES = {
    "api.comparison": ("verify",),
    "api.conversion": ("Conversion", "convert", "save"),
    "api.inspection": ("Inspection", "inspect"),
    "api.model": ("Model", "load", "run"),
    "api.roundtrips": ("Trip", "roundtrip"),
    "verification.result": ("Check", "Diagnosis", "Verification"),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lstmconv' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), "errors")
    return getattr(importlib.import_module(f"lstmconv.{home}"), name)


def __dir__() -> list[str]:
    return list(__all__)
