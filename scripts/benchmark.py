"""Measure lstmconv beside its peers, and print each ratio. Unix only.

    python scripts/benchmark.py                 # everything: about 7 minutes, and 10 GB of disk
    python scripts/benchmark.py startup latency

The peers are installed under `.benchmark` on first use. onnx2tf needs a `python3.12` on the
path, or in $PYTHON312.
"""

import argparse
import os
import platform
import tempfile
from pathlib import Path

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # every runtime is timed on one thread

from benchmarks import (
    compiled,
    dynamic,
    executor,
    large,
    latency,
    loops,
    micro,
    scaling,
    standalone,
    startup,
    verification,
)

SECTIONS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        startup,
        latency,
        loops,
        compiled,
        dynamic,
        micro,
        standalone,
        executor,
        large,
        scaling,
        verification,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}")
    print(f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for name in names:
        print(f"\n## {name}\n\n| What | lstmconv | Beside | Ratio |\n{'| --- ' * 4}|")
        with tempfile.TemporaryDirectory() as folder:
            for row in SECTIONS[name].measure(Path(folder)):
                print(row, flush=True)


if __name__ == "__main__":
    main()
