"""Timing calls and whole processes, and comparing the figures."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

LSTMCONV = Path(sys.executable).with_name("lstmconv")
FIXTURES = Path(__file__).parents[2] / "fixtures"
# Linux counts a parent's peak memory as its child's, so a small process does the starting.
_WATCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class Row:
    what: str
    ours: float
    theirs: float
    unit: str
    peer: str

    def __str__(self) -> str:
        ratio = self.ours / self.theirs
        ours, theirs = (
            f"{n:,.{max(0, 3 - len(str(int(n)))) + (n < 1) + (n < 0.1)}f} {self.unit}".strip()
            for n in (self.ours, self.theirs)
        )
        return f"| {self.what} | {ours} | {self.peer}: {theirs} | {ratio:.3g} |"


@dataclass(frozen=True)
class Usage:
    seconds: float
    megabytes: float
    """The peak of the largest process."""


def usage(*command: object, repeats: int = 3, folder: Path | None = None) -> Usage:
    """The best of a few whole runs. Bytecode is cached, as it is in an installed package."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    environment["PATH"] = f"{Path(str(command[0])).parent}{os.pathsep}{environment['PATH']}"
    runs = []
    for _ in range(repeats):
        watcher = [sys.executable, "-S", "-c", _WATCHER, *map(str, command)]
        done = subprocess.run(watcher, capture_output=True, text=True, env=environment, cwd=folder)
        if done.returncode:
            raise ChildProcessError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
        runs.append([float(figure) for figure in done.stdout.split()])
    return Usage(min(run[0] for run in runs), min(run[1] for run in runs) / 1e6)


def milliseconds(
    calls: Mapping[str, Callable[[], object]],
    seconds: float = 1.5,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, float]:
    """The best time of each call. They take turns, so that a busy spell touches them all."""
    best = dict.fromkeys(calls, float("inf"))
    end, rounds = time.perf_counter() + seconds * len(calls), 0
    while rounds < 3 or time.perf_counter() < end:
        rounds += 1
        for name, call in calls.items():
            for _ in range(3):  # the first warms the cache
                start = clock()
                call()
                best[name] = min(best[name], 1000 * (clock() - start))
    return best


def label(sizes: Sequence[int]) -> str:
    return "batch {}, {} steps, {} in, {} units".format(*sizes)
