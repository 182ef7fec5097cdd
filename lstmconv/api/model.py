"""Loading a model, and running it on the NumPy executor."""

from collections.abc import Mapping
from typing import Any

from lstmconv.api import summary
from lstmconv.api.opening import (
    Arrays,
    LoadedModel,
    Message,
    PathLike,
    Shapes,
    make_request,
    named_arrays,
    open_source,
)
from lstmconv.api.summary import LayerInfo, StateInfo, TensorInfo
from lstmconv.errors import titled
from lstmconv.executor import Executor
from lstmconv.formats.reading import Reading
from lstmconv.ir import Array


class Model:
    """A loaded model, to look at or to pass to the other calls. Get one from `load`."""

    def __init__(self, opened: LoadedModel) -> None:
        self._opened = opened

    @property
    def format(self) -> str | None:
        """`onnx`, `tflite` or `nnapi`; None for a model made from arrays."""
        return self._opened.format

    @property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return summary.port_infos(self._opened.model.inputs, self._opened.model.input_values)

    @property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return summary.port_infos(self._opened.model.outputs, self._opened.model.output_values)

    @property
    def state(self) -> tuple[StateInfo, ...]:
        return summary.state_infos(self._opened.model)

    @property
    def lstms(self) -> tuple[LayerInfo, ...]:
        """Each direction of each LSTM, GRU and RNN, in execution order."""
        return summary.layer_infos(self._opened.model)

    def __repr__(self) -> str:
        return f"<lstmconv.Model of {self._opened.name}>"


ModelLike = Model | PathLike | bytes | Message


def open_model(given: ModelLike, request: Reading) -> LoadedModel:
    if isinstance(given, Model):
        return given._opened.with_request(request)
    return open_source(given, request)


def load(
    source: ModelLike,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
) -> Model:
    """Read a model from a path, from bytes, or from an `onnx.ModelProto`."""
    return Model(open_model(source, make_request(shapes, constants, signature)))


def run(
    model: ModelLike,
    inputs: Arrays,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
) -> dict[str, Array]:
    """One call of the NumPy executor, from initial state. Outputs are in the model's order."""
    opened = open_model(model, make_request(shapes, constants, signature))
    graph = opened.model
    with titled(f"cannot run {opened.name}"):
        feeds = {
            k: v
            for k, v in named_arrays(inputs, graph).items()
            if k not in opened.request.constants
        }
        return {name: array.copy() for name, array in Executor(graph)(feeds).items()}
