"""Runs model files on their real runtimes, in a process of its own because kernels can crash.

It is given the module of one runtime. Requests come on standard input, and replies leave on
standard output.
"""

import faulthandler
import importlib
import os
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from lstmconv.runtimes.protocol import (
    Array,
    BaseSession,
    CallSequence,
    File,
    Reply,
    Request,
    run_calls,
)

_LOG_NOISE = re.compile("INFO|WARNING")
_TIMING_SECONDS = 0.1
_MIN_TIMED_CALLS = 5


class _FileRunner:
    """Runs one file. It resets by loading the file again, which works on every runtime."""

    def __init__(self, module: str, file: File) -> None:
        self.module, self.file = module, file
        self.session: BaseSession | None = None
        self.refusal = ""

    def reset(self) -> None:
        self.session = None

    def __call__(self, arrays: Sequence[Array]) -> Sequence[Array]:
        if self.session is None:
            self.session = importlib.import_module(self.module).Session(self.file)
        return self.session(arrays)

    def attempt(self, sequence: CallSequence, send: Callable[[object], None]) -> str:
        """Send the outputs of each call. Return why one failed, or an empty text."""
        if self.refusal:
            return self.refusal
        _take_log()
        try:
            for outputs in run_calls(sequence, self, self.reset):
                send(outputs)
        except Exception as error:  # noqa: BLE001 (each runtime raises types of its own)
            printed = [line for line in _take_log().splitlines() if not _LOG_NOISE.match(line)]
            why = " ".join(" ".join([str(error), *printed[:2]]).split()) or repr(error)
            self.refusal = "" if self.session else why
            self.reset()
            return why
        return ""

    def best_seconds(self, arrays: Sequence[Array]) -> float:
        times: list[float] = []
        stop = time.perf_counter() + _TIMING_SECONDS
        while (start := time.perf_counter()) < stop or len(times) < _MIN_TIMED_CALLS:
            self(arrays)
            times.append(time.perf_counter() - start)
        return min(times)


def _take_log() -> str:
    """Return what the runtime has printed since the last call, and clear the log."""
    os.lseek(2, 0, os.SEEK_SET)
    text = os.read(2, 1 << 16).decode(errors="replace")
    os.ftruncate(2, 0)
    os.lseek(2, 0, os.SEEK_SET)
    return text


def _answer(module: str, request: Request, send: Callable[[object], None]) -> Reply:
    runner = _FileRunner(module, request["file"])
    for sequence in request["sequences"]:
        send(runner.attempt(sequence, send))
    reply = Reply(refusal=runner.refusal)
    if runner.session and request["timed"]:
        reply["seconds"] = runner.best_seconds(request["sequences"][0]["calls"][0])
    if runner.session:
        reply["arena_bytes"] = runner.session.arena_bytes(_take_log)
    return reply


def serve(module: str) -> None:
    with os.fdopen(os.dup(1), "wb") as replies, tempfile.TemporaryFile() as log, suppress(EOFError):
        for printed in (1, 2):
            os.dup2(log.fileno(), printed)
        with suppress(ImportError):  # each request will report the error
            importlib.import_module(module)
        send = partial(pickle.dump, file=replies, protocol=pickle.HIGHEST_PROTOCOL)
        while True:
            request: Request = pickle.load(sys.stdin.buffer)
            faulthandler.dump_traceback_later(request["deadline"], exit=True)
            send(_answer(module, request, send))
            faulthandler.cancel_dump_traceback_later()
            replies.flush()
