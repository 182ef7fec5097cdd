"""Runs a model on the NumPy executor."""

from collections.abc import Mapping
from typing import Unpack

from lstmconv.api.keywords import RunKeywords, takes
from lstmconv.api.model import MappedFileOwner, Model, ModelLike, whole_model
from lstmconv.diagnostics import Diagnostics
from lstmconv.errors import titled
from lstmconv.executor import Executor, with_initial_state
from lstmconv.formats.arrays import Arrays
from lstmconv.formats.dataset import Request, is_recorded, read_one_window
from lstmconv.formats.mapping import releasing
from lstmconv.formats.samples import read_call
from lstmconv.ir import Array
from lstmconv.passes.state.pairs import with_given_pairs
from lstmconv.pipeline.options import check_hop


class Session(MappedFileOwner):
    """Calls a model again and again on the NumPy executor, as a stream is run.

    Hidden state is kept. A state input that is left out starts from its initial value, and is then
    fed from its output. `state_pairs` names any pairs that the model does not show.
    """

    @takes(RunKeywords)
    @releasing
    def __init__(
        self,
        model: ModelLike,
        *,
        state_pairs: Mapping[str, str] | None = None,
        **keywords: Unpack[RunKeywords],
    ) -> None:
        self._columns, self._hop = keywords.pop("columns", None), keywords.pop("hop", None)
        check_hop(self._hop)
        self._loaded = whole_model(model, keywords)
        self._title = f"cannot run {self._loaded.imported.source.name}"
        with titled(self._title):
            self._execute = Executor(with_given_pairs(self._loaded.model, state_pairs or {}))
        self._state: dict[str, Array] = {}

    @property
    def model(self) -> Model:
        return Model(self._loaded)

    def __call__(self, inputs: Arrays) -> dict[str, Array]:
        """Return the outputs of one call, in the model's order."""
        return self._call(inputs, None)

    def reset(self) -> None:
        """The next call starts from the initial state."""
        self._execute.reset()
        self._state = {}

    def _call(self, inputs: Arrays, diagnostics: Diagnostics | None) -> dict[str, Array]:
        model, fixed = self._execute.model, self._loaded.imported.options.constants
        with titled(self._title):
            if is_recorded(inputs):
                request = Request(
                    model=model,
                    state=model.state_pairs,
                    constants=fixed,
                    columns=self._columns,
                    hop=self._hop,
                )
                inputs = read_one_window(inputs, request, diagnostics)
            given = read_call(inputs, model, model.state_pairs, diagnostics, known=fixed)
            # These are copied, as the state may be a view of an input that the caller fills again.
            feeds = self._state | {name: array.copy() for name, array in given.items()}
            results = self._execute(with_initial_state(model, feeds))
        fresh = ", ".join(repr(port.name) for port in model.inputs if port.name not in feeds)
        if fresh and diagnostics is not None:
            diagnostics.note("state-mode", f"state that was left out starts afresh: {fresh}")
        pairs = model.state_pairs.items()
        self._state = {model.inputs[i].name: results[model.outputs[o].name] for i, o in pairs}
        return {name: array.copy() for name, array in results.items()}


@takes(RunKeywords)
@releasing
def run(model: ModelLike, inputs: Arrays, **keywords: Unpack[RunKeywords]) -> dict[str, Array]:
    """Make one call on the NumPy executor, from initial state. Outputs are in the model's order."""
    return Session(model, **keywords)(inputs)
