"""Users' data in its many forms, as arrays by the names of a model's inputs."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lstmconv import limits
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import UsageError, hinted, located
from lstmconv.formats.arrays import (
    Arrays,
    load_arrays,
    load_tensor,
    natural_order,
    note_ignored,
    reading,
)
from lstmconv.hints import Hint, Option, worded
from lstmconv.ir import Array, Axes, Graph, Model, Port, Shape, Symbol, Value
from lstmconv.ir.model import find_port

Batch = dict[str, Array]
"""A batch has an array for each input: that of one call, or those of several calls stacked."""

LABELS = "\0labels"
"""A batch that is being read holds its labels under this key, which no input has."""

_NUMPY_SUFFIXES = (".npy", ".npz")
_POSITIONAL_KEY = re.compile(r"arr_\d+")


def drawn(given: Arrays | None) -> Arrays | None:
    """Return data that can be read again. A generator may reuse its arrays, so they are copied."""
    if callable(given):
        return drawn(given())
    if (
        given is None
        or isinstance(given, str | os.PathLike | Mapping | list | tuple)
        or _is_array(given)
    ):
        return given
    if not isinstance(given, Iterable):
        hint = "arrays by name, one array, a path, or an iterable of samples"
        raise UsageError(f"this {type(given).__name__} holds no samples", hint=hint)
    samples, size = [], 0

    def copied(item: Any) -> Any:
        nonlocal size
        if isinstance(item, Mapping):
            return {name: copied(each) for name, each in item.items()}
        if _holds_arrays(item):
            return [copied(each) for each in item]
        with suppress(UsageError):  # an extra key may hold anything
            item = as_array(item).copy()
            size += item.nbytes
        return item

    for item in given:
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
    labels: str | None = None,
) -> list[Batch]:
    """Read samples in order, with a new batch wherever the shapes change.

    The `state` inputs may be left out. Arrays with the `known` names are kept, and any that the
    model has no use for are left out with a note. The array named by `labels` becomes `LABELS`.
    """
    with hinted(lambda: layout(model, state)):
        return _Reader(model, state, diagnostics, known, labels=labels).batches(drawn(given))


def read_outputs(given: Arrays, model: Model, diagnostics: Diagnostics) -> list[Batch]:
    """Read some of a model's outputs, in any shapes. An array without a name is the first one."""
    values = tuple(
        Value(v.type.with_shape(Symbol(f"size{k}").dim for k in range(v.rank)))
        for v in model.output_values
    )
    outputs = Model(Graph(values, ()), model.outputs, ())
    listed = ", ".join(repr(port.name) for port in model.outputs)
    with hinted(lambda: f"arrays named as some of the outputs, which are {listed}"):
        with suppress(UsageError):
            named = Diagnostics()
            batches = _Reader(outputs, range(len(values)), named, (), "output").batches(given)
            if all(batches):
                diagnostics.extend(named)
                return batches
        return _Reader(outputs, range(1, len(values)), diagnostics, (), "output").batches(given)


def read_call(
    given: Arrays,
    model: Model,
    state: Collection[int],
    diagnostics: Diagnostics | None,
    known: Collection[str] = (),
) -> Batch:
    """Read the inputs of a single call, without the `known` arrays.

    Where no note can be given, an array of no use is an error: it may be a state, misnamed.
    """
    ports = [*zip(model.inputs, model.input_values)]
    with hinted(lambda: ", ".join(f"{port.name!r} as {value.type}" for port, value in ports)):
        batch, *others = _Reader(model, state, diagnostics, known).batches(drawn(given))
        call = {}
        for name in batch.keys() - known:
            index, array = find_port(model.inputs, name, "input"), batch[name]
            stack = array if array.ndim > model.input_values[index].rank else array[None]
            if others or len(stack) != 1:
                raise UsageError("these are the inputs of several calls, and not of one")
            call[model.inputs[index].name] = stack[0, ...]
    return call


def layout(model: Model, state: Collection[int] = ()) -> str:
    """Describe the arrays that a model expects."""
    parts = [
        f"{port.name!r} of shape [{', '.join(map(str, ('N', *value.shape)))}]"
        + (" (or leave it out, to carry the state)" if index in state else "")
        for index, (port, value) in enumerate(zip(model.inputs, model.input_values))
    ]
    holder = worded(library="a dict", shell="an .npz file")
    return f"{holder} of N samples, with {', '.join(parts)}; N may replace a batch of 1"


def as_calls(
    name: str, array: Array, shape: Shape, batch_axis: int | None, by_rows: bool = False
) -> Array:
    """Stack an array's calls on a first axis. A call may lack its batch axis, if that is 1.

    An array that fits the input as it is makes one call, unless it is to be taken `by_rows`.
    """
    if array.size == 1 and all(size == 1 for size in shape):
        return array.reshape(1, *[1] * len(shape))
    for stack in (array, array[None]) if by_rows else (array[None], array):
        sizes = stack.shape[1:]
        axes = sorted(range(len(shape)), key=lambda axis: axis != batch_axis)
        for each in (sizes, *((*sizes[:k], 1, *sizes[k:]) for k in axes)) if stack.ndim else ():
            fits = all(a == b or not isinstance(a, int) for a, b in zip(shape, each))
            if fits and len(each) == len(shape):
                return stack.reshape(len(stack), *each)
    raise UsageError(f"{name!r} has shape {list(array.shape)}")


def stacks_of(model: Model, batch: Batch, by_rows: bool = False) -> Batch:
    """Stack the calls of each input that a batch has an array for, under the input's own name."""
    return {
        port.name: as_calls(name, batch[name], value.shape, model.axes(index).batch, by_rows)
        for index, (port, value) in enumerate(zip(model.inputs, model.input_values))
        if (name := next(filter(port.answers_to, batch), None))
    }


def count_samples(model: Model, batch: Batch, by_rows: bool = False) -> int:
    """A call has as many samples as its batch axis is long."""
    stacks = stacks_of(model, batch, by_rows)
    axes = (model.interface.axes.get(name, Axes()).batch for name in stacks)
    sizes = (
        stack.shape[axis + 1] for stack, axis in zip(stacks.values(), axes) if axis is not None
    )
    return max(map(len, stacks.values()), default=1) * next(sizes, 1)


def stacked(samples: Iterable[Batch]) -> list[Batch]:
    """Stack each run of single calls whose shapes are equal."""
    runs = itertools.groupby(samples, lambda each: {k: x.shape for k, x in each.items()})
    groups = ([*run] for _, run in runs)
    return [{name: np.stack([each[name] for each in run]) for name in run[0]} for run in groups]


@dataclass(frozen=True)
class _Reader:
    model: Model
    state: Collection[int]
    diagnostics: Diagnostics | None
    known: Collection[str]
    kind: str = "input"
    labels: str | None = None

    @property
    def _needed(self) -> list[Port]:
        return [port for k, port in enumerate(self.model.inputs) if k not in self.state]

    def batches(self, given: Any) -> list[Batch]:
        if isinstance(given, str | os.PathLike):
            path = Path(given)
            with reading(path):
                is_folder = path.is_dir()
            if is_folder:
                return self._one_by_one(self._folder(path), f"{path} holds no samples")
            with located(str(path)):
                return self.batches(load_arrays(path))
        if isinstance(given, Mapping):
            is_listed = len(given) > 1 and all(_POSITIONAL_KEY.fullmatch(str(k)) for k in given)
            is_listed = is_listed and len(self._needed) == 1 and not self._stand_in(given)
            if is_listed and not any(map(self._shape_of, given)):
                return self._one_by_one(((repr(k), x) for k, x in given.items()), "")
            return [self._batch(given)]
        if (array := self._whole(given)) is not None:
            return [self._batch(array)]
        return self._one_by_one(
            ((f"sample {k}", x) for k, x in enumerate(given)), "there are no samples"
        )

    def _whole(self, given: Any) -> Array | None:
        """Return the one array that this is, unless it is a list of samples."""
        if _is_array(given):
            array = as_array(given)
            return None if array.dtype == object and array.ndim else array
        if not _holds_numbers(given):
            return None
        with suppress(ValueError, TypeError, RuntimeError):
            if len(self._needed) == 1 and (array := np.asarray(given)).dtype.kind in "biuf":
                shape = self._shape_of(self._needed[0].name) or ()
                return array if array.size > 0 and array.ndim <= len(shape) + 1 else None
        return None

    def _folder(self, folder: Path) -> Iterator[tuple[str, Any]]:
        """Read NumPy's files, or ONNX's `test_data_set_N`: one such folder, or their parent."""
        with reading(folder):
            entries = sorted((p for p in folder.iterdir() if p.name[0] != "."), key=natural_order)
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
                why = f"in {folder}, as its .npy and .npz files are read"
                note_ignored(others, why, self.diagnostics)
            yield from ((str(path), load_arrays(path)) for path in files)

    def _one_by_one(self, items: Iterable[tuple[str, Any]], if_none: str) -> list[Batch]:
        calls: list[Batch] = []
        for place, item in items:
            with located(place):
                arrays = self._named(self._by_position(_without_signature(item)))
                labels = arrays.pop(LABELS, None)
                rows = {name: self._stack(name, array) for name, array in arrays.items()}
                if len({len(each) for each in rows.values()}) > 1:
                    raise UsageError("the arrays must hold equally many samples")
                if labels is not None:
                    rows[LABELS] = _for_each_call(labels, len(next(iter(rows.values()))))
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
        raise UsageError(
            f"it has {len(item)} arrays, and the model's {self.kind}s are {self._listed}"
        )

    def _named(self, given: Any) -> Batch:
        arrays: Mapping[Any, Any] = given if isinstance(given, Mapping) else {None: given}
        labels = {} if self.labels is None else {LABELS: _labels(arrays, self.labels)}
        arrays = {
            k: x for k, x in arrays.items() if self._is_wanted(k) or not labels or k != self.labels
        }
        if len(arrays) > 1 and self.diagnostics is not None and (key := self._stand_in(arrays)):
            name = self._needed[0].name
            text = f"{key!r} is taken for the input {name!r}, as no other array fits that"
            self.diagnostics.note("data-read", text)
            arrays = {name if each == key else each: x for each, x in arrays.items()}
        if len(arrays) == 1 and not self._is_wanted(*arrays):
            if len(self._needed) != 1:
                raise UsageError(
                    f"one array was given, and the model's {self.kind}s are {self._listed}"
                )
            arrays = dict.fromkeys([self._needed[0].name], *arrays.values())
        for port in self._needed:
            if not any(map(port.answers_to, arrays)):
                found = ", ".join(map(repr, arrays)) or "no arrays"
                why = f"there is no array named {port.name!r}; found {found}"
                raise UsageError(why, hint=self._hint_to_pair(port))
        extra = [name for name in arrays if not self._is_wanted(name)]
        if extra and self.diagnostics is None:
            raise UsageError(f"the model has no input named {extra[0]!r}")
        note_ignored(extra, f"as the model has no such {self.kind}", self.diagnostics)
        return {k: _numbers(k, x) for k, x in arrays.items() if self._is_wanted(k)} | labels

    def _stand_in(self, arrays: Mapping[Any, Any]) -> Any:
        """Name the only array that fits a model's one input, if none has that input's name."""
        if len(self._needed) != 1 or any(map(self._needed[0].answers_to, arrays)):
            return None
        ranks = {}
        for key in (key for key in arrays if key != self.labels and not self._is_wanted(key)):
            with suppress(UsageError):
                self._stack(self._needed[0].name, array := _numbers(key, arrays[key]))
                ranks[key] = array.ndim
        # A dynamic shape takes a list of labels too, as if it were one short sample.
        fitting = [key for key, rank in ranks.items() if rank > 1] or [*ranks]
        return fitting[0] if len(fitting) == 1 and self.kind == "input" else None

    def _hint_to_pair(self, port: Port) -> Hint | str:
        """An input that an output could feed may be state that the graph does not show."""
        model = self.model
        type_ = model.input_values[model.inputs.index(port)].type
        outputs = enumerate(zip(model.outputs, model.output_values))
        for k, (output, value) in sorted(
            outputs, key=lambda each: port.name not in each[1][0].name
        ):
            if value.type == type_ and k not in model.state_pairs.values() and self._needed[1:]:
                pair = Option("state_pairs", {port.name: output.name})
                return Hint("{}; or if it is state, {}", layout(model, self.state), pair)
        return ""

    def _batch(self, given: Any) -> Batch:
        """An array that fits as one call stays as it is, since its rows may yet be samples."""
        batch = self._named(given)
        for name, array in batch.items():
            if self._shape_of(name) is None:
                continue
            calls = self._stack(name, array)
            batch[name] = array if calls.shape == (1, *array.shape) else calls
        return batch

    def _stack(self, name: str, array: Array) -> Array:
        if (shape := self._shape_of(name)) is None:
            return array[None]
        index = find_port(self.model.inputs, name, "input")
        return as_calls(name, array, shape, self.model.axes(index).batch)

    def _shape_of(self, name: Any) -> Shape | None:
        ports = zip(self.model.inputs, self.model.input_values)
        return next((value.shape for port, value in ports if port.answers_to(name)), None)

    def _is_wanted(self, name: Any) -> bool:
        return name is not None and (name in self.known or self._shape_of(name) is not None)

    @property
    def _listed(self) -> str:
        return ", ".join(repr(port.name) for port in self.model.inputs)


def _is_array(item: Any) -> bool:
    return hasattr(item, "__array__") or isinstance(item, int | float)


def _holds_arrays(item: Any) -> bool:
    return isinstance(item, list | tuple) and any(
        hasattr(each, "shape") and not np.isscalar(each) for each in item
    )


def _holds_numbers(item: Any) -> bool:
    """Say whether these are nested lists of numbers, as `tolist` gives them."""
    while isinstance(item, list | tuple) and item:
        item = item[0]
    return np.isscalar(item)


def _without_signature(item: Any) -> Any:
    """TensorFlow's converter also takes a signature's key with its arrays."""
    match item:
        case (str(), Mapping() as arrays):
            return arrays
    return item


def _labels(arrays: Mapping[Any, Any], name: str) -> Array:
    if name not in arrays:
        found = ", ".join(repr(key) for key in arrays if key is not None) or "no names"
        why = f"there is no array of labels named {name!r}; found {found}"
        raise UsageError(why, hint=Hint("{} with the name of an array", Option("labels")))
    if isinstance(arrays[name], UsageError):
        why = f"the labels in {name!r} are Python objects, which are never unpickled"
        raise UsageError(why, hint="save them as text, with numpy.array(labels, str)")
    return as_array(arrays[name])


def _for_each_call(labels: Array, calls: int) -> Array:
    if labels.size == 1 or calls == 1:
        return np.broadcast_to(labels, (calls, *labels.shape))
    if len(labels) != calls:
        raise UsageError(f"there are {len(labels):,} labels for {calls:,} samples")
    return labels


def _numbers(name: str, item: Any) -> Array:
    if isinstance(item, UsageError):
        raise item
    if _holds_arrays(item) and len({np.shape(each) for each in item}) > 1:
        hint = "a list of samples: [dict(zip(data, each)) for each in zip(*data.values())]"
        raise UsageError(f"{name!r} is a list of arrays of different shapes", hint=hint)
    array = as_array(item)
    if array.dtype.kind not in "biuf":
        raise UsageError(f"{name!r} holds values of type {array.dtype}, not finite numbers")
    return array


def as_array(item: Any) -> Array:
    try:
        return np.asarray(item)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"this {type(item).__name__} is no array: {error}") from error
