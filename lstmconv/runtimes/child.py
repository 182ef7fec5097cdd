"""Runs model files on their real runtimes, in a process of its own because kernels can crash.

This file is run as a script. It imports NumPy and one runtime, and nothing of lstmconv. Requests
and replies are pickles of plain data on standard input and output.
"""

import faulthandler
import importlib
import math
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
MODULES = {
    "onnxruntime": "onnxruntime",
    "LiteRT": "ai_edge_litert.interpreter",
    "LiteRT CompiledModel": "ai_edge_litert.compiled_model",
    "TFLite Micro": "tflite_micro.python.tflite_micro.runtime",
}
_CHATTER = re.compile("INFO|WARNING")
_TIMING_SECONDS = 0.1
_MIN_TIMED_CALLS = 5
_SPARE_ARENA_BYTES = 1 << 26


class CallSequence(TypedDict):
    """Calls to make in order, each with an array for every input."""

    calls: Sequence[Sequence[Array]]
    feedback: Mapping[int, int]
    """After the first call, these inputs take these outputs of the call before."""
    resets: int
    """Hidden state is reset before this many of the first calls."""


class File(TypedDict):
    """A model file, with what lstmconv read of its inputs and outputs."""

    path: str
    signature: str | None
    inputs: Sequence[str]
    outputs: Sequence[str]
    room: Sequence[int]
    """The most elements that each output will have."""
    constants: Mapping[str, Any]
    """Values for the file's further inputs."""


class Request(TypedDict):
    file: File
    sequences: Sequence[CallSequence]
    timed: bool
    deadline: float


class Reply(TypedDict):
    results: list[list[list[Array]] | str]
    """For each sequence, the outputs of each call, or why the runtime refused."""
    refusal: str
    """Why the file did not load, if it did not."""
    arena_bytes: NotRequired[int]
    seconds: NotRequired[float]


class Session(Protocol):
    def __call__(self, arrays: Sequence[Array], /) -> Sequence[Array]: ...


def play(
    sequence: CallSequence, session: Session, reset: Callable[[], object]
) -> list[list[Array]]:
    results: list[list[Array]] = []
    for number, given in enumerate(sequence["calls"]):
        if number < sequence["resets"]:
            reset()
        arrays = list(given)
        for place, output in sequence["feedback"].items() if results else ():
            arrays[place] = results[-1][output].reshape(arrays[place].shape)
        results.append(list(session(arrays)))
    return results


def _filled(value: Any, dtype: Any, shape: Sequence[Any]) -> Array:
    """A constant for an input whose dynamic axes are anything but a positive number."""
    array = np.asarray(value, dtype)
    sizes = [int(n) if isinstance(n, int | np.integer) and n > 0 else -1 for n in shape]
    if array.size == 1:
        return np.full([abs(n) for n in sizes], array.item(), dtype)
    return array if array.ndim == len(sizes) else array.reshape(sizes)


class Onnx:
    def __init__(self, runtime: Any, file: File) -> None:
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        # By default, a product with 8-bit weights rounds its input, which the file never asked for.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        self.session = runtime.InferenceSession(file["path"], options, ["CPUExecutionProvider"])
        self.file = file
        self.constants = {
            each.name: _filled(file["constants"][each.name], self._dtype(each.type), each.shape)
            for each in self.session.get_inputs()
            if each.name in file["constants"]
        }

    @staticmethod
    def _dtype(name: str) -> str:
        element = name.removeprefix("tensor(").removesuffix(")")
        return "float32" if element == "float" else element

    def __call__(self, arrays: Sequence[Array]) -> Any:
        feeds = self.constants | dict(zip(self.file["inputs"], arrays))
        return self.session.run(self.file["outputs"], feeds)


class Interpreter:
    """LiteRT as an app gets it: default delegates, and strict resizing."""

    def __init__(self, runtime: Any, file: File) -> None:
        self.interpreter = interpreter = runtime.Interpreter(file["path"], num_threads=1)
        interpreter.allocate_tensors()
        self.file = file
        keys = list(interpreter.get_signature_list())
        key = file["signature"] or ("serving_default" if "serving_default" in keys else None)
        self.runner = interpreter.get_signature_runner(key) if key and len(keys) > 1 else None
        signed = interpreter.get_signature_runner().get_input_details() if len(keys) == 1 else {}
        self.signed_names = {detail["index"]: name for name, detail in signed.items()}
        self.outputs = [detail["index"] for detail in interpreter.get_output_details()]
        self.inputs = interpreter.get_input_details()

    def _constant(self, detail: Mapping[str, Any], signed_name: str | None) -> Array | None:
        for name, value in self.file["constants"].items():
            if name in (signed_name, detail["name"]):
                return _filled(value, detail["dtype"], detail["shape_signature"])
        return None

    def _call_signature(self, runner: Any, arrays: Sequence[Array]) -> list[Array]:
        feeds = {name: self._constant(d, name) for name, d in runner.get_input_details().items()}
        results = runner(**feeds | dict(zip(self.file["inputs"], arrays)))
        return [results[name] for name in self.file["outputs"]]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        if self.runner:
            return self._call_signature(self.runner, arrays)
        interpreter, given = self.interpreter, iter(arrays)
        feeds, resized = {}, False
        for detail in self.inputs:
            index = detail["index"]
            constant = self._constant(detail, self.signed_names.get(index))
            feeds[index] = array = next(given) if constant is None else constant
            if array.shape != tuple(detail["shape"]):
                interpreter.resize_tensor_input(index, array.shape, strict=True)
                detail["shape"], resized = array.shape, True
        if resized:
            interpreter.allocate_tensors()
        for index, array in feeds.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in self.outputs]


class Compiled:
    """Buffers are written and read as bytes, because the Python API knows no int16."""

    def __init__(self, runtime: Any, file: File) -> None:
        self.model = runtime.CompiledModel.from_file(file["path"])
        self.key = file["signature"] or self.model.get_signature_by_index(0)["key"]
        self.runtime, self.file = runtime, file

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        model, key, names = self.model, self.key, self.file["outputs"]
        feeds = dict(zip(self.file["inputs"], arrays))
        for name, detail in model.get_input_tensor_details(key).items():
            if name not in feeds:
                feeds[name] = _filled(
                    self.file["constants"][name], detail["dtype"], detail["shape"]
                )
            if list(feeds[name].shape) != list(detail["shape"]):
                model.resize_input_tensor_by_name(key, name, feeds[name].shape)
        inputs = {name: model.create_input_buffer_by_name(key, name) for name in feeds}
        for name, array in feeds.items():
            inputs[name].write(array.reshape(-1).view(np.int8))
        outputs = dict(map(self._output_buffer, names, self.file["room"]))
        model.run_by_name(key, inputs, outputs)
        details = model.get_output_tensor_details(key)
        return [self._read(outputs[name], details[name]) for name in names]

    def _output_buffer(self, name: str, room: int) -> tuple[str, Any]:
        """After a loop, the runtime knows an output's size only once it has run."""
        detail = self.model.get_output_tensor_details(self.key)[name]
        if room <= math.prod(detail["shape"]):
            return name, self.model.create_output_buffer_by_name(self.key, name)
        memory = np.zeros(room * np.dtype(detail["dtype"]).itemsize, np.int8)
        return name, self.runtime.TensorBuffer.create_from_host_memory(memory)

    @staticmethod
    def _read(buffer: Any, detail: Mapping[str, Any]) -> Any:
        shape, dtype = detail["shape"], np.dtype(detail["dtype"])
        return buffer.read(math.prod(shape) * dtype.itemsize, np.int8).view(dtype).reshape(shape)


class Micro:
    def __init__(self, runtime: Any, file: File) -> None:
        data = Path(file["path"]).read_bytes()
        arena = _SPARE_ARENA_BYTES + 10 * len(data)
        self.interpreter = runtime.Interpreter.from_bytes(data, arena_size=arena)
        self.outputs = range(len(file["outputs"]))

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        for index, array in enumerate(arrays):
            self.interpreter.set_input(array, index)
        self.interpreter.invoke()
        return [np.array(self.interpreter.get_output(index)) for index in self.outputs]


_SESSIONS: dict[str, Callable[[Any, File], Session]] = dict(
    zip(MODULES, (Onnx, Interpreter, Compiled, Micro))
)


class _Job:
    """One request. Loading the file again is the only reset that every runtime has."""

    def __init__(self, runtime: str, file: File) -> None:
        self.runtime, self.file = runtime, file
        self.session: Session | None = None
        self.refusal = ""

    def reset(self) -> None:
        self.session = None

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        if self.session is None:
            module = importlib.import_module(MODULES[self.runtime])
            self.session = _SESSIONS[self.runtime](module, self.file)
        return self.session(arrays)

    def attempt(self, sequence: CallSequence) -> list[list[Array]] | str:
        if self.refusal:
            return self.refusal
        _take_log()
        try:
            return play(sequence, self, self.reset)
        except Exception as error:  # noqa: BLE001 (each runtime raises types of its own)
            printed = [line for line in _take_log().splitlines() if not _CHATTER.match(line)]
            why = " ".join(" ".join([str(error), *printed[:2]]).split()) or repr(error)
            self.refusal = "" if self.session else why
            self.reset()
            return why

    def best_seconds(self, arrays: Sequence[Array]) -> float:
        times: list[float] = []
        stop = time.perf_counter() + _TIMING_SECONDS
        while (start := time.perf_counter()) < stop or len(times) < _MIN_TIMED_CALLS:
            self(arrays)
            times.append(time.perf_counter() - start)
        return min(times)


def _take_log() -> str:
    """What the runtime has printed since the last look."""
    os.lseek(2, 0, os.SEEK_SET)
    text = os.read(2, 1 << 16).decode(errors="replace")
    os.ftruncate(2, 0)
    os.lseek(2, 0, os.SEEK_SET)
    return text


def _answer(runtime: str, request: Request) -> Reply:
    job = _Job(runtime, request["file"])
    results = [job.attempt(sequence) for sequence in request["sequences"]]
    reply = Reply(results=results, refusal=job.refusal)
    if job.session and request["timed"]:
        reply["seconds"] = job.best_seconds(request["sequences"][0]["calls"][0])
    if isinstance(job.session, Micro):
        job.session.interpreter.print_allocations()
        if total := re.search(r"allocation total (\d+)", _take_log()):
            reply["arena_bytes"] = int(total[1])
    return reply


def _serve(runtime: str) -> None:
    with os.fdopen(os.dup(1), "wb") as replies, tempfile.TemporaryFile() as log:
        for printed in (1, 2):
            os.dup2(log.fileno(), printed)
        with suppress(ImportError):  # each request will say so
            importlib.import_module(MODULES[runtime])
        while True:
            request: Request = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(request["deadline"], exit=True)
            reply = _answer(runtime, request)
            faulthandler.cancel_dump_traceback_later()
            pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


if __name__ == "__main__":
    with suppress(EOFError):
        _serve(sys.argv[1])
