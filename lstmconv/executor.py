"""Runs a model with NumPy."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lstmconv.errors import UsageError
from lstmconv.ir import Array, Dim, Environment, Model, Port, Symbol, TensorType, dims
from lstmconv.ir.graph import Observer
from lstmconv.ir.interpret import interpret
from lstmconv.ir.model import find_port
from lstmconv.ops.quantization import Quantize, real_values


class Executor:
    """Calls a model again and again. Hidden state is carried, until `reset`."""

    def __init__(
        self, model: Model, observe: Observer | None = None, environment: Environment | None = None
    ) -> None:
        self.model = model
        self._environment = replace(environment or Environment(), saturation=model.saturation)
        self._observe = observe
        self.reset()

    def reset(self) -> None:
        self.states = [state.initial for state in self.model.states]

    def __call__(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        model = self.model
        arrays = checked_inputs(model, feeds)
        sizes = bind_sizes(model, arrays, strict=True)
        for state, held, (before, _) in zip(model.states, self.states, model.state_values):
            shape = dims.static(dims.substitute(dim, sizes) for dim in before.shape)
            arrays.append(held if held.shape == shape else np.broadcast_to(state.initial, shape))
        with np.errstate(all="ignore"):
            results = interpret(
                model.graph, arrays, self._environment.with_sizes(sizes), self._observe
            )
        self.states = results[len(model.outputs) :]
        return {port.name: result for port, result in zip(model.outputs, results)}


def checked_inputs(model: Model, feeds: Mapping[str, Any]) -> list[Array]:
    """Return the arrays in the model's order and element types."""
    given = {find_port(model.inputs, name, "input"): array for name, array in feeds.items()}
    arrays = []
    for index, (port, value) in enumerate(zip(model.inputs, model.input_values)):
        if index not in given:
            raise UsageError(f"input {port.name!r} is missing", hint=f"give it as {value.type}")
        arrays.append(converted(port, value.type, np.asarray(given[index])))
    return arrays


def bind_sizes(model: Model, arrays: Sequence[Array], strict: bool = False) -> dict[Symbol, Dim]:
    """Return the size of each dynamic axis, given the inputs.

    Unless `strict`, an axis that the source would broadcast may be 1 where its like are longer.
    """
    sizes: dict[Symbol, Dim] = {}
    axes = [each for v, a in zip(model.input_values, arrays) for each in zip(v.shape, a.shape)]
    found = [(symbol, size) for dim, size in axes if (symbol := dims.as_symbol(dim))]
    loose = set() if strict else {symbol.dim for symbol, _ in found if symbol.is_checked}
    for symbol, size in found:
        if symbol not in sizes or (sizes[symbol] == 1 and symbol.dim in loose):
            sizes[symbol] = size
    for port, value, array in zip(model.inputs, model.input_values, arrays):
        expected = [dims.substitute(dim, sizes) for dim in value.shape]
        for axis, (dim, size) in enumerate(zip(value.shape, array.shape)):
            expected[axis] = 1 if size == 1 and dim in loose else expected[axis]
        if expected != list(array.shape):
            raise UsageError(
                f"input {port.name!r} has shape {list(array.shape)}, not {list(value.shape)}",
                hint=f"an array of shape {expected}",
            )
    return sizes


def sizes_shown(model: Model, feeds: Mapping[str, Any]) -> dict[Symbol, Dim]:
    """Return the sizes of dynamic axes that some of the inputs show, without checking them."""
    return {
        symbol: size
        for port, value in zip(model.inputs, model.input_values)
        for dim, size in zip(value.shape, np.shape(feeds.get(port.name, 0)))
        if (symbol := dims.as_symbol(dim))
    }


def with_initial_state(model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """Give each input that is left out the value that a state has on the first call."""
    sizes = dict.fromkeys(model.symbols, 1) | sizes_shown(model, feeds)
    fresh = {
        port.name: filled(
            model.initial_input(k),
            dims.static(dims.substitute(dim, sizes) for dim in value.shape),
            value.type,
        )
        for k, (port, value) in enumerate(zip(model.inputs, model.input_values))
        if port.name not in feeds
    }
    return {**fresh, **feeds}


def filled(values: Array, shape: tuple[int, ...], type_: TensorType) -> Array:
    return stored(np.broadcast_to(values, shape), type_)


def real(array: Array, type_: TensorType) -> Array:
    """Return the numbers that a tensor of this type stands for."""
    q = type_.quantization
    return real_values(array, q) if q else array


def stored(values: Array, type_: TensorType) -> Array:
    """Return real numbers as a tensor of this type holds them."""
    if q := type_.quantization:
        values = Quantize(type_.dtype, q).evaluate(values)
    with np.errstate(all="ignore"):
        return np.asarray(values, type_.dtype, order="C")


def converted(port: Port, type_: TensorType, array: Array) -> Array:
    if array.size == 1 == type_.size:
        array = array.reshape(type_.static_shape)
    if array.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = array.astype(type_.dtype, copy=False)
        if type_.is_float or np.array_equal(converted, array):
            return converted
    raise UsageError(
        f"input {port.name!r} holds {array.dtype} values that do not fit {type_.dtype}",
        hint=f"give it as {type_}",
    )
