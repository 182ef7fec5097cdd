"""Feed damaged files to each reader, under a memory cap and a time limit. Unix only.

    python scripts/fuzz.py --count 10000

Each kind of fault is printed once, and its file is kept in the folder that --keep names.
"""

import argparse
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests import fuzzing

MEMORY_CAP = 2 << 30
SECONDS = 10


class TooSlow(BaseException):
    """Not an Exception, so that nothing under test can catch it."""


def stop(*_: object) -> None:
    raise TooSlow


def fuzz(originals: dict[str, list[Path]], suffix: str, seeds: range, keep: Path) -> int:
    outcomes: Counter[str] = Counter()
    seen, slowest = set(), 0.0
    for seed in seeds:
        chance = random.Random(seed)
        path, start = fuzzing.damaged(originals, suffix, chance), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        try:
            outcomes[fuzzing.outcome(path, chance)] += 1
        except (Exception, TooSlow) as error:  # noqa: BLE001 (finding these is the point)
            outcomes["faults"] += 1
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if "lstmconv" in f.filename
            ]
            place = " < ".join(f"{Path(f.filename).name}:{f.lineno}" for f in frames[:-4:-1])
            if place not in seen:
                seen.add(place)
                keep.mkdir(exist_ok=True)
                shutil.copy(path, keep / f"{seed}{suffix}")
                print(f"seed {seed}{suffix}: {error!r:.150} at {place}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        slowest = max(slowest, time.process_time() - start)
    print(f"{suffix}: {dict(outcomes)}, slowest {slowest:.2f} s", flush=True)
    return outcomes["faults"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=10_000, help="files for each format")
    parser.add_argument("--seed", type=int, default=0, help="the first file's seed")
    parser.add_argument("--format", action="append", choices=fuzzing.SUFFIXES)
    parser.add_argument("--keep", type=Path, default=Path("fuzz-faults"))
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))
    signal.signal(signal.SIGPROF, stop)
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    with tempfile.TemporaryDirectory() as folder:
        originals = fuzzing.seeds(Path(folder))
        faults = [
            fuzz(originals, s, seeds, arguments.keep) for s in arguments.format or fuzzing.SUFFIXES
        ]
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main())
