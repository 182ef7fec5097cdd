"""Files of arrays: NumPy's `.npz` and `.npy`, and ONNX's tensors. Nothing is ever unpickled."""

import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lstmconv import limits
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError, located
from lstmconv.formats.files import END_MARK
from lstmconv.formats.publishing import publish, staging
from lstmconv.hints import python_line, worded
from lstmconv.ir import Array

PathLike = str | os.PathLike[str]
Arrays = Mapping[str, Any] | ArrayLike | PathLike | Iterable[Any] | Callable[[], Iterable[Any]]
"""Data is arrays by name, one array, a file or a folder of them, or samples one by one."""

_UNREADABLE = (
    ValueError,
    EOFError,
    MemoryError,
    zipfile.BadZipFile,
    zlib.error,
    NotImplementedError,
    RuntimeError,
)
_PICKLED = ("pickled Python objects", "pickle", "pickle.load(open({}, 'rb'))")
_RAW = ("raw bytes, with no type or shape", "numpy", "numpy.fromfile({}, 'float32')")
_TORCH = ("PyTorch's tensors", "torch", "torch.load({}).detach().numpy()")
_HDF5 = ("HDF5", "h5py", "next(iter(h5py.File({}).values()))[:]")
# What else people keep samples in: what it is, and the module and the call that give an array.
_OTHER_FORMS = {
    ".txt": ("text", "numpy", "numpy.loadtxt({})"),
    ".json": ("JSON", "json", "json.load(open({}, 'rb'))"),
    ".parquet": ("a Parquet table", "pandas", "pandas.read_parquet({}).to_numpy('f')"),
    ".pb": ("one ONNX tensor", "onnx", "onnx.numpy_helper.to_array(onnx.load_tensor({}))"),
    ".mat": ("MATLAB's arrays", "scipy.io", "[*scipy.io.loadmat({}).values()][-1]"),
    ".safetensors": (
        "safetensors",
        "safetensors.numpy",
        "[*safetensors.numpy.load_file({}).values()][0]",
    ),
    **dict.fromkeys([".pt", ".pth"], _TORCH),
    **dict.fromkeys([".h5", ".hdf5"], _HDF5),
    **dict.fromkeys([".pkl", ".pickle"], _PICKLED),
    **dict.fromkeys([".bin", ".raw"], _RAW),
}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Data that cannot be opened is the user's mistake, and not a failed write."""
    try:
        yield
    except OSError as error:
        raise UsageError((error.strerror or str(error)).lower(), at=str(path)) from error


def load_arrays(path: Path) -> dict[str, Array | UsageError] | Array:
    """Read an archive's arrays by name, or the one array of an `.npy` file.

    An entry of Python objects is an error only for those who need it.
    """
    try:
        with reading(path), path.open("rb") as file, located(str(path)):
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            unpacked = sum(member.file_size for member in loaded.zip.infolist())
            limits.check(unpacked, limits.ARRAY_BYTES, "the size of the arrays in bytes")
            arrays = {name: _entry(loaded, name, path) for name in loaded.files}
            if arrays and all(isinstance(each, bytes) for each in arrays.values()):
                raise ValueError("an archive of other files")
            return arrays
    except _UNREADABLE as error:
        raise _not_numpy(path, error) from error


def _entry(archive: Any, name: str, path: Path) -> Any:
    try:
        return archive[name]
    except ValueError as error:
        if "Object arrays" not in str(error):
            raise
        return _not_numpy(path, error, [*archive].index(name))


def natural_order(path: Path) -> list[str | int]:
    """frame_2 comes before frame_10."""
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", path.name))]


def note_ignored(names: Sequence[Any], why: str, diagnostics: Diagnostics | None) -> None:
    if names and diagnostics is not None:
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        diagnostics.note("data-ignored", f"ignoring {', '.join(map(repr, names[:5]))}{more}, {why}")


def _not_numpy(path: Path, error: Exception, entry: int = 0) -> UsageError:
    if "Object arrays" in str(error):
        why = "this holds Python objects, as samples of different lengths do in one array"
        loaded = "numpy.load({}, allow_pickle=True)"
        samples = loaded if path.suffix.lower() == ".npy" else f"[*{loaded}.values()][{entry}]"
        return UsageError(why, at=str(path), hint=_converting(path, "numpy", samples, "*"))
    if form := _OTHER_FORMS.get(path.suffix.lower()):
        what, module, call = form
        why = f"this is {what}, and not a NumPy file"
        return UsageError(why, at=str(path), hint=_converting(path, module, call))
    why = "this is not an intact NumPy file of plain numbers"
    return UsageError(why, at=str(path), hint="write it with numpy.savez(file, name=array, ...)")


def _converting(path: Path, module: str, call: str, star: str = "") -> str:
    """Return a line of Python that makes arrays of a file."""
    modules = ", ".join(dict.fromkeys(["numpy", module]))
    arrays = star + call.format("'{file}'")
    line = worded(
        library=f"pass {call.format(repr(str(path)))}",
        shell=python_line(f"import {modules}; numpy.savez('{{file}}.npz', {arrays})", path),
    )
    return f"if you trust the file, {line}" if "pickle" in call else line


def load_tensor(path: Path) -> tuple[str, Array]:
    """Read the name and the elements of an ONNX `TensorProto`."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise ValueError("its elements are in another file")
        return tensor.name, onnx.numpy_helper.to_array(tensor)
    except (OSError, DecodeError, KeyError, TypeError, ValueError) as error:
        raise UsageError("this is not an intact ONNX tensor", at=str(path)) from error


def save_arrays(arrays: Mapping[str, Array], path: Path) -> None:
    """Write what `numpy.savez` does, but for any names, atomically and reproducibly."""
    with staging(path) as folder:
        with zipfile.ZipFile(folder / path.name, "w") as archive:
            archive.comment = END_MARK
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, np.asarray(array), allow_pickle=False)
        publish(folder / path.name, path)
