"""Users' data in its many forms, as arrays by the names of a model's inputs."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lstmconv import limits
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import Error, UsageError, located
from lstmconv.formats.arrays import Arrays, load_arrays, load_tensor
from lstmconv.ir import Array, Model, Port, Shape
from lstmconv.passes.quantize.calibration import fitted_stack, layout

Batch = dict[str, Array]
"""An array for each input: one call's, or those of several calls stacked."""

_NUMPY_SUFFIXES = (".npy", ".npz")
_POSITIONAL_KEY = re.compile(r"arr_\d+")


class Drawn(list[Any]):
    """The samples that an iterator gave."""


def drawn(given: Arrays | None) -> Arrays | None:
    """Data that can be read again. A generator may reuse its arrays, so they are copied."""
    if (
        given is None
        or isinstance(given, str | os.PathLike | Mapping | list | tuple)
        or _is_array(given)
    ):
        return given
    items = given() if callable(given) else given
    if not isinstance(items, Iterable):
        hint = "arrays by name, one array, a path, or an iterable of samples"
        raise UsageError(f"a {type(items).__name__} holds no samples", hint=hint)
    samples, size = Drawn(), 0

    def copied(item: Any) -> Any:
        nonlocal size
        if isinstance(item, Mapping):
            return {name: copied(each) for name, each in item.items()}
        if _holds_arrays(item):
            return [copied(each) for each in item]
        array = _as_array(item).copy()
        size += array.nbytes
        return array

    for item in items:
        samples.append(copied(_without_signature(item)))
        limits.check(size, limits.ARRAY_BYTES, "the size of the samples in bytes")
        limits.check(len(samples), limits.SAMPLES, "the number of samples")
    return samples


def read_samples(
    given: Arrays,
    model: Model,
    state: Collection[int],
    diagnostics: Diagnostics,
    known: Collection[str] = (),
) -> list[Batch]:
    """In order, with a new batch wherever the shapes change.

    The `state` inputs may be left out. Arrays with the `known` names are kept, and any that the
    model has no use for are left out with a note.
    """
    try:
        return _Reader(model, state, diagnostics, known).batches(drawn(given))
    except Error as error:
        hint = layout(model, state)
        error.problems = [replace(each, hint=each.hint or hint) for each in error.problems]
        raise


def stacked(samples: Iterable[Batch]) -> list[Batch]:
    """Single calls, with each run of equally shaped ones stacked."""
    runs = itertools.groupby(samples, lambda each: {k: x.shape for k, x in each.items()})
    groups = ([*run] for _, run in runs)
    return [{name: np.stack([each[name] for each in run]) for name in run[0]} for run in groups]


@dataclass(frozen=True)
class _Reader:
    model: Model
    state: Collection[int]
    diagnostics: Diagnostics
    known: Collection[str]

    @property
    def _needed(self) -> list[Port]:
        return [port for k, port in enumerate(self.model.inputs) if k not in self.state]

    def batches(self, given: Any) -> list[Batch]:
        if isinstance(given, str | os.PathLike):
            path = Path(given)
            if path.is_dir():
                return self._one_by_one(self._folder(path), f"{path} holds no samples")
            with located(str(path)):
                return self.batches(load_arrays(path))
        if isinstance(given, Mapping):
            is_listed = len(given) > 1 and all(_POSITIONAL_KEY.fullmatch(str(k)) for k in given)
            if is_listed and len(self._needed) == 1 and not any(map(self._shape_of, given)):
                return self._one_by_one(((repr(k), x) for k, x in given.items()), "")
            return [self._named(given)]
        if (array := self._whole(given)) is not None:
            return [self._named(array)]
        return self._one_by_one(
            ((f"sample {k}", x) for k, x in enumerate(given)), "there are no samples"
        )

    def _whole(self, given: Any) -> Array | None:
        """The one array that this is, unless it is a list of samples."""
        if isinstance(given, Drawn):
            return None
        if _is_array(given):
            array = _as_array(given)
            return None if array.dtype == object and array.ndim else array
        with suppress(ValueError, TypeError, RuntimeError):
            if len(self._needed) == 1 and (array := np.asarray(given)).dtype.kind in "biuf":
                shape = self._shape_of(self._needed[0].name) or ()
                return array if array.size > 0 and array.ndim <= len(shape) + 1 else None
        return None

    def _folder(self, folder: Path) -> Iterator[tuple[str, Any]]:
        """NumPy's files, or ONNX's `test_data_set_N`: one such folder, or their parent."""
        entries = sorted((p for p in folder.iterdir() if p.name[0] != "."), key=_natural_order)
        if sets := [p for p in entries if re.fullmatch(r"test_data_set_\d+", p.name)]:
            yield from itertools.chain.from_iterable(map(self._folder, sets))
        elif tensors := [p for p in entries if re.fullmatch(r"input_\d+\.pb", p.name)]:
            named = [load_tensor(path) for path in tensors]
            by_name = all(self._is_wanted(name) for name, _ in named)
            yield str(folder), dict(named) if by_name else [array for _, array in named]
        else:
            files = [p for p in entries if p.suffix.lower() in _NUMPY_SUFFIXES]
            if others := [p.name for p in entries if p not in files]:
                if not files and (folder / others[0]).is_file():
                    load_arrays(folder / others[0])  # which says what it is
                self._ignore(others, f"in {folder}, as only .npy and .npz files are read")
            yield from ((str(path), load_arrays(path)) for path in files)

    def _one_by_one(self, items: Iterable[tuple[str, Any]], if_none: str) -> list[Batch]:
        calls: list[Batch] = []
        for place, item in items:
            with located(place):
                arrays = self._named(self._by_position(_without_signature(item)))
                rows = {name: self._calls(name, array) for name, array in arrays.items()}
                if len({len(each) for each in rows.values()}) > 1:
                    raise UsageError("the arrays must hold equally many samples")
                calls += (dict(zip(rows, call)) for call in zip(*rows.values()))
        if not calls:
            raise UsageError(if_none or "there are no samples")
        return stacked(calls)

    def _by_position(self, item: Any) -> Any:
        """A list has an array for each input, as TensorFlow's converter takes them."""
        if not _holds_arrays(item):
            return item
        for ports in (self._needed, self.model.inputs):
            if len(item) == len(ports):
                return {port.name: array for port, array in zip(ports, item)}
        raise UsageError(f"it has {len(item)} arrays, and the model's inputs are {self._listed}")

    def _named(self, given: Any) -> Batch:
        arrays: Mapping[Any, Any] = given if isinstance(given, Mapping) else {None: given}
        if len(arrays) == 1 and not self._is_wanted(*arrays):
            if len(self._needed) != 1:
                raise UsageError(f"one array was given, and the model's inputs are {self._listed}")
            return {self._needed[0].name: _as_array(*arrays.values())}
        for port in self._needed:
            if not any(map(port.answers_to, arrays)):
                found = ", ".join(map(repr, arrays)) or "no arrays"
                raise UsageError(f"there is no array named {port.name!r}; found {found}")
        self._ignore(
            [k for k in arrays if not self._is_wanted(k)], "as the model has no such input"
        )
        return {name: _as_array(each) for name, each in arrays.items() if self._is_wanted(name)}

    def _calls(self, name: str, array: Array) -> Sequence[Array]:
        """One sample, which may lack its batch axis of 1, or else a stack of them."""
        shape = self._shape_of(name)
        if shape is None:
            return [array]
        for stack in (array[None], array):
            if (fitted := fitted_stack(stack, shape)) is not None:
                return [fitted[k, ...] for k in range(len(fitted))]
        raise UsageError(f"{name!r} has shape {list(array.shape)}")

    def _shape_of(self, name: Any) -> Shape | None:
        ports = zip(self.model.inputs, self.model.input_values)
        return next((value.shape for port, value in ports if port.answers_to(name)), None)

    def _is_wanted(self, name: Any) -> bool:
        return name is not None and (name in self.known or self._shape_of(name) is not None)

    def _ignore(self, names: Sequence[Any], why: str) -> None:
        if names:
            more = f" and {len(names) - 5} more" if len(names) > 5 else ""
            listed = ", ".join(map(repr, names[:5]))
            self.diagnostics.note("data-ignored", f"ignoring {listed}{more}, {why}")

    @property
    def _listed(self) -> str:
        return ", ".join(repr(port.name) for port in self.model.inputs)


def _natural_order(path: Path) -> list[str | int]:
    """frame_2 comes before frame_10."""
    return [int(part) if k % 2 else part for k, part in enumerate(re.split(r"(\d+)", path.name))]


def _is_array(item: Any) -> bool:
    return hasattr(item, "__array__") or isinstance(item, int | float)


def _holds_arrays(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(
        hasattr(each, "shape") and not np.isscalar(each) for each in item
    )


def _without_signature(item: Any) -> Any:
    """TensorFlow's converter also takes a signature's key with its arrays."""
    match item:
        case (str(), Mapping() as arrays):
            return arrays
    return item


def _as_array(item: Any) -> Array:
    try:
        return np.asarray(item)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"a {type(item).__name__} cannot be made an array: {error}") from error
