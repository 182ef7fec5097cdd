"""The ways to run a model: on the executor, or as a file on its real runtime."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from lstmconv import progress
from lstmconv.errors import InvalidModelError, LimitError, UnsupportedError, UsageError
from lstmconv.executor import Executor, bind_sizes, checked_inputs
from lstmconv.ir import F64, Array, Bindings, Model, dims
from lstmconv.ir.graph import Environment, Observer, Rounding
from lstmconv.ops.spectral import Dft
from lstmconv.runtimes import processes
from lstmconv.runtimes.catalog import Runtime
from lstmconv.runtimes.protocol import CallSequence, File, Reply, Request, run_calls
from lstmconv.verification.inputs.probes import TYPICAL, InputGenerator
from lstmconv.verification.inputs.sizing import number, work
from lstmconv.verification.models import ModelUnderTest
from lstmconv.verification.outputs import Outputs

EXECUTOR = "the executor"
_MIN_DEADLINE_SECONDS = 60
_DEADLINE_MARGIN = 1000
_LOAD_SECONDS_A_BYTE = 1e-5
"""This leaves time to compile a file of source code."""


@dataclass
class Runner:
    """Runs `model`, which is that of the model under test wherever `runtime` is set."""

    tested: ModelUnderTest
    model: Model
    runtime: Runtime | None = None
    refusal: str = ""
    """This says why the runtime did not load the file."""
    arena_bytes: int | None = None
    precise: bool = False
    """The runtime uses its slower kernels, which lack its `noise`."""
    rounding: Rounding = "litert"
    """The executor rounds integers as this runtime does."""

    @classmethod
    def real(cls, tested: ModelUnderTest) -> "Runner":
        """Run a model on its real runtime, if it has one."""
        return cls(tested, tested.model, tested.runtime)

    @property
    def name(self) -> str:
        changed = "" if self.model is self.tested.model else ", as the options changed it,"
        return f"{self.tested.name}{changed} on {self.runtime or EXECUTOR}"

    @property
    def runtime_name(self) -> str:
        return str(self.runtime or "executor")

    @property
    def recovered(self) -> Model:
        return self.tested.recovered if self.model is self.tested.model else self.model

    @property
    def has_inexact_transform(self) -> bool:
        lengths = (number(node.input.shape[-2], {}) for node in self.model.graph.find(Dft))
        is_inexact = self.runtime and self.runtime.inexact_transforms
        return bool(is_inexact) and any(length.bit_count() > 1 for length in lengths)

    def lacks_float64(self, refusal: str) -> bool:
        doubles = any(node.output.dtype == F64 for node in self.model.graph.walk())
        return doubles and ("double" in refusal or "NOT_IMPLEMENTED" in refusal)

    def known_gap(self, refusal: str) -> str | None:
        """Say why a refusal is no fault of the file's."""
        if self.lacks_float64(refusal):
            return "it has no float64 kernel for this model"
        return self.runtime.known_gap(refusal) if self.runtime else None

    def executed(self) -> "Runner":
        return Runner(
            self.tested, self.model, rounding=self.runtime.rounding if self.runtime else "litert"
        )

    def run(self, sequences: Sequence[CallSequence]) -> list[Outputs | str]:
        """Return the outputs of each sequence, or why it could not be run."""
        if not self.runtime:
            return [execute(self.model, each, rounding=self.rounding) for each in sequences]
        results, reply = self.ask(sequences)
        self.refusal = reply["refusal"]
        self.arena_bytes = reply.get("arena_bytes", self.arena_bytes)
        path = str(self.tested.path and self.tested.path.absolute())
        return [r.replace(path, self.tested.name) if isinstance(r, str) else r for r in results]

    def ask(
        self, sequences: Sequence[CallSequence], timed: bool = False
    ) -> tuple[list[Outputs | str], Reply]:
        tested, model = self.tested, self.model
        assert self.runtime and tested.path
        sizes: list[Bindings] = [bind_sizes(model, sequence["calls"][0]) for sequence in sequences]
        types = [value.type for value in model.output_values]
        file = File(
            path=str(tested.path.absolute()),
            folder=str((tested.folder or tested.path.parent).absolute()),
            signature=tested.signature,
            inputs=[port.name for port in model.inputs],
            outputs=[port.name for port in model.outputs],
            output_types=[(t.dtype.name, t.static_shape) for t in types if t.is_static],
            max_output_sizes=self._output_sizes(sequences),
            constants=dict(tested.constants),
            precise=self.precise,
        )
        call_seconds = cache(lambda items: work(model.graph, dict(items)))
        seconds = sum(
            len(s["calls"]) * call_seconds((*each.items(),)) for s, each in zip(sequences, sizes)
        )
        deadline = _MIN_DEADLINE_SECONDS + _DEADLINE_MARGIN * seconds
        deadline += tested.path.stat().st_size * _LOAD_SECONDS_A_BYTE
        request = Request(file=file, sequences=sequences, timed=timed, deadline=deadline)
        count = sum(len(sequence["calls"]) for sequence in sequences)
        with progress.step(f"Running {tested.name} on {self.runtime}", count) as advance:
            return processes.ask(
                self.runtime, request, lambda calls: Outputs(_with_progress(calls, advance))
            )

    def _output_sizes(self, sequences: Sequence[CallSequence]) -> list[int]:
        """Bound the elements of each output whose size depends on the data. Others get 0."""
        is_open = [dims.depends_on_data(value.type.size) for value in self.model.output_values]
        counts = [[0] * len(is_open)]
        if self.runtime and self.runtime.needs_output_sizes and any(is_open):
            runs = (execute(self.model, each) for each in sequences)
            calls = (call for run in runs if not isinstance(run, str) for call in run)
            counts += [[x.size * wanted for x, wanted in zip(call, is_open)] for call in calls]
        return [max(column) for column in zip(*counts)]


def _with_progress(
    calls: Iterable[list[Array]], advance: Callable[[], None]
) -> Iterator[list[Array]]:
    for call in calls:
        advance()
        yield call


def execute(
    model: Model,
    sequence: CallSequence,
    observe: Observer | None = None,
    rounding: Rounding = "litert",
    observe_nested: Observer | None = None,
) -> Outputs | str:
    executor = Executor(model, observe, Environment({}, rounding, observe_nested))
    names = [port.name for port in model.inputs]

    def call(arrays: Sequence[Array]) -> list[Array]:
        results = executor(dict(zip(names, arrays)))
        return [results[port.name] for port in model.outputs]

    try:
        return Outputs(run_calls(sequence, call, executor.reset))
    except LimitError:
        raise
    except (InvalidModelError, UnsupportedError, UsageError) as error:
        return error.problems[0].why


def runs(tested: ModelUnderTest) -> bool:
    """Say whether its real runtime takes it."""
    runner, calls = Runner.real(tested), InputGenerator(tested.model).make(TYPICAL).calls
    return not isinstance(runner.run([CallSequence(calls=calls, feedback={}, resets=0)])[0], str)


def time_call(tested: ModelUnderTest, call: Sequence[Array]) -> float:
    """Measure the seconds that one call takes on the real runtime, at best."""
    runner, model = Runner.real(tested), tested.model
    if not runner.runtime:
        raise UnsupportedError(f"no runtime here can time {tested.name}")
    arrays = checked_inputs(model, dict(zip((port.name for port in model.inputs), call)))
    results, reply = runner.ask([CallSequence(calls=[arrays], feedback={}, resets=0)], timed=True)
    if "seconds" not in reply:
        why = str(results[0]).replace(str(tested.path), tested.name)
        raise UnsupportedError(f"{runner.runtime} cannot run {tested.name}: {why}")
    return reply["seconds"]
