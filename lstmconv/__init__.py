"""Convert LSTM models among TFLite, ONNX and Android NNAPI, and prove each conversion.

The names in `__all__` are the public API. Each is imported on first use, so that importing the
package, and the command's `--help`, cost nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lstmconv.api.conversion import Conversion, convert, save
    from lstmconv.api.inspection import Inspection, inspect
    from lstmconv.api.model import Model, load, run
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
    from lstmconv.verification.result import Verification

__all__ = [
    "Conversion",
    "Error",
    "Inspection",
    "InvalidModelError",
    "LimitError",
    "Model",
    "RuntimeCrashError",
    "UnsupportedError",
    "UsageError",
    "Verification",
    "VerificationError",
    "WriteError",
    "convert",
    "inspect",
    "load",
    "run",
    "save",
]

_HOMES = {
    "api.conversion": ("Conversion", "convert", "save"),
    "api.inspection": ("Inspection", "inspect"),
    "api.model": ("Model", "load", "run"),
    "verification.result": ("Verification",),
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lstmconv' has no attribute {name!r}")
    home = next((module for module, names in _HOMES.items() if name in names), "errors")
    return getattr(importlib.import_module(f"lstmconv.{home}"), name)


def __dir__() -> list[str]:
    return list(__all__)
