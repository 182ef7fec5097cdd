"""Manage the child processes that hold the real runtimes. They start early, and are reused.

This module imports nothing heavy, so that a command can start them before anything else.
"""

from __future__ import annotations

import atexit
import os
import pickle
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from lstmconv.errors import RuntimeCrashError
from lstmconv.runtimes.catalog import Runtime

if TYPE_CHECKING:
    from lstmconv.runtimes.protocol import Reply, Request

# The child imports this same copy of the package, and puts the parent's paths after its own. It
# leaves the working folder, or Windows would not let anyone remove that.
_BOOTSTRAP = """
import os, sys
sys.path.insert(0, sys.argv[2])
from lstmconv import runtimes
sys.path[:] = map(os.path.abspath, sys.path[1:] + sys.argv[3:])
os.chdir(os.sep)
from lstmconv.runtimes.child import serve
serve(sys.argv[1])
"""
T = TypeVar("T")
_WINDOWS_CRASH = 0xC0000000
# The key includes the process id, because a fork must not talk to its parent's children.
_idle: defaultdict[tuple[int, Runtime], list[subprocess.Popen[bytes]]] = defaultdict(list)


def preload(runtime: Runtime | None) -> None:
    """Start loading a runtime in the background, and return at once."""
    if runtime and not _idle[os.getpid(), runtime]:
        _idle[os.getpid(), runtime].append(_start(runtime))


def ask(
    runtime: Runtime, request: Request, collect: Callable[[Iterator[Any]], T]
) -> tuple[list[T | str], Reply]:
    """`collect` takes each call's outputs as they come. A text says why a sequence failed."""
    child = _take(runtime)
    assert child.stdin and child.stdout
    stdin, stdout, failures = child.stdin, child.stdout, []

    @contextmanager
    def talking() -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, pickle.UnpicklingError) as error:  # Windows has no EPIPE
            description = _exit_description(child.wait(), request)
            raise RuntimeCrashError(f"{runtime} {description}") from error

    def receive() -> Any:
        with talking():
            return pickle.load(stdout)

    def calls() -> Iterator[Any]:
        while not isinstance(message := receive(), str):
            yield message
        failures.append(message)

    try:
        with talking():
            pickle.dump(request, stdin, pickle.HIGHEST_PROTOCOL)
            stdin.flush()
        results = [collect(calls()) for _ in request["sequences"]]
        reply: Reply = receive()
    except BaseException:
        _stop(child)
        raise
    _idle[os.getpid(), runtime].append(child)
    return [why or result for why, result in zip(failures, results)], reply


def _take(runtime: Runtime) -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        while (child := _idle[os.getpid(), runtime].pop()).poll() is not None:
            _stop(child)
        return child
    return _start(runtime)


def _start(runtime: Runtime) -> subprocess.Popen[bytes]:
    paths = map(str, [Path(__file__).parents[2], *sys.path])
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _BOOTSTRAP, runtime.module, *paths],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
    )


def _exit_description(status: int, request: Request) -> str:
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    if status >= _WINDOWS_CRASH:
        return f"crashed (exception {status:#x})"
    return f"stopped with status {status}, or took over {request['deadline']:.0f} s"


def _stop(child: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), child:
        child.kill()


@atexit.register
def _stop_idle() -> None:
    for (owner, _), children in _idle.items():
        while owner == os.getpid() and children:
            _stop(children.pop())
