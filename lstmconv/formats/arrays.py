"""NumPy's `.npz` and `.npy` files. Nothing in them is ever unpickled."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lstmconv import limits
from lstmconv.errors import UsageError, located
from lstmconv.formats.files import publish, staging
from lstmconv.ir import Array, Model

PathLike = str | os.PathLike[str]
Arrays = Mapping[str, Any] | np.ndarray[Any, Any] | PathLike
"""Arrays by name, one array for a model with one input, or a `.npz` or `.npy` file."""
_UNREADABLE = (
    OSError,
    ValueError,
    EOFError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
    NotImplementedError,
    RuntimeError,
)


def named_arrays(given: Arrays, model: Model) -> Mapping[str, Any]:
    arrays = load_arrays(Path(given)) if isinstance(given, str | os.PathLike) else given
    if isinstance(arrays, Mapping):
        return arrays
    names = [port.name for port in model.inputs]
    if len(names) != 1:
        why = f"one array was given, and the model's inputs are {', '.join(map(repr, names))}"
        raise UsageError(why, hint="an .npz file with an array for each name")
    return {names[0]: arrays}


def load_arrays(path: Path) -> dict[str, Array] | Array:
    """An archive's arrays by name, or the one array of an `.npy` file."""
    try:
        with path.open("rb") as file, located(str(path)):
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            unpacked = sum(member.file_size for member in loaded.zip.infolist())
            limits.check(unpacked, limits.ARRAY_BYTES, "the size of the arrays in bytes")
            return {name: np.asarray(loaded[name]) for name in loaded.files}
    except _UNREADABLE as error:
        why = (
            getattr(error, "strerror", None) or "this is not an intact NumPy file of plain numbers"
        )
        hint = "write it with numpy.savez(file, name=array, ...)"
        raise UsageError(why[0].lower() + why[1:], at=str(path), hint=hint) from error


def save_arrays(arrays: Mapping[str, Array], path: Path) -> None:
    """As `numpy.savez`, but for any names, atomically, and with the same bytes each time."""
    with staging(path) as folder:
        with zipfile.ZipFile(folder / path.name, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, np.asarray(array), allow_pickle=False)
        publish(folder / path.name, path)
