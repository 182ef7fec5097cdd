"""Running a model on the NumPy executor."""

from collections.abc import Mapping, Sequence
from typing import Any

from lstmconv.api.model import MappedFileOwner, Model, ModelLike, open_model
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import titled
from lstmconv.executor import Executor, with_zeros_for_rest
from lstmconv.formats.arrays import Arrays
from lstmconv.formats.mapping import releasing
from lstmconv.formats.options import Shapes
from lstmconv.formats.samples import read_call
from lstmconv.ir import Array
from lstmconv.passes.state import modes
from lstmconv.pipeline.options import read_options
from lstmconv.pipeline.stages import LOADING


class Session(MappedFileOwner):
    """Calls a model again and again on the NumPy executor, as a stream is run.

    Hidden state is kept. A state input that is left out starts as zeros, and is then fed from its
    output. `state_pairs` names any pairs that the graph does not show.
    """

    @releasing
    def __init__(
        self,
        model: ModelLike,
        *,
        shapes: Shapes | None = None,
        constants: Mapping[str, Any] | None = None,
        state_pairs: Mapping[str, str] | None = None,
        signature: str | None = None,
        keep_outputs: Sequence[str] = (),
        cut_inputs: Sequence[str] = (),
    ) -> None:
        options = read_options(shapes, constants, signature, keep_outputs, cut_inputs)
        self._job = open_model(model, options)
        self._model = self._job.run(LOADING)
        with titled(f"cannot run {self._job.name}"):
            self._pairs = modes.fed_back(self._model, state_pairs or {})
        self._execute = Executor(self._model)
        self._state: dict[str, Array] = {}

    @property
    def model(self) -> Model:
        return Model(self._job)

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        """The outputs of one call, in the model's order."""
        return self._call(inputs, None)

    def reset(self) -> None:
        """The next call starts from the initial state."""
        self._execute.reset()
        self._state = {}

    def _call(self, inputs: Arrays, diagnostics: Diagnostics | None) -> dict[str, Array]:
        model, fixed = self._model, self._job.options.read.constants
        with titled(f"cannot run {self._job.name}"):
            given = read_call(inputs, model, self._pairs, diagnostics, known=fixed)
            # Copies, as the state may be a view of an input that the caller fills again.
            feeds = self._state | {name: array.copy() for name, array in given.items()}
            results = self._execute(with_zeros_for_rest(model, feeds))
        fresh = [repr(port.name) for port in model.inputs if port.name not in feeds]
        if fresh and diagnostics is not None:
            diagnostics.note("state-mode", f"state that was left out is zeros: {', '.join(fresh)}")
        pairs = self._pairs.items()
        self._state = {model.inputs[i].name: results[model.outputs[o].name] for i, o in pairs}
        return {name: array.copy() for name, array in results.items()}


@releasing
def run(
    model: ModelLike,
    inputs: Arrays,
    *,
    shapes: Shapes | None = None,
    constants: Mapping[str, Any] | None = None,
    signature: str | None = None,
    keep_outputs: Sequence[str] = (),
    cut_inputs: Sequence[str] = (),
) -> dict[str, Array]:
    """One call of the NumPy executor, from initial state. Outputs are in the model's order."""
    return Session(
        model,
        shapes=shapes,
        constants=constants,
        signature=signature,
        keep_outputs=keep_outputs,
        cut_inputs=cut_inputs,
    )(inputs)
