"""Builds a model's C into a program, and runs it here or on an emulated Cortex-M4.

The tests use this too. The board needs Debian's gcc-arm-none-eabi, libnewlib-arm-none-eabi and
qemu-system-arm.
"""

import io
import shutil
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CORTEX_M4 = "arm-none-eabi-gcc -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16 -O2"
_FOR_BOARD = "-DON_BOARD --specs=nano.specs --specs=rdimon.specs -Wl,--section-start=.vectors=0"
_EMULATOR = """qemu-system-arm -M mps2-an386 -display none -monitor none -serial none -nic none
    -semihosting-config enable=on,target=native -icount shift=7,sleep=off -kernel"""
_TICKS_AN_INSTRUCTION = 3.2  # an instruction takes 2^7 ns, and the timer runs at 25 MHz
IS_INSTALLED = all(map(shutil.which, ("arm-none-eabi-gcc", "qemu-system-arm")))


@dataclass(frozen=True)
class Run:
    results: list[list[np.ndarray] | None]
    """Each call has its outputs, or None if it failed."""
    instructions: float = 0
    """The median call took so many on the board."""
    stack_bytes: int = 0


def calls_of_standalone(source: Path, inputs: int, outputs: int, self_test: bool = False) -> str:
    """Return the part of calls.h for a file that lstmconv wrote."""
    name = source.name.partition(".")[0]
    ports = [*(f"in[{k}]" for k in range(inputs)), *(f"out[{k}]" for k in range(outputs))]
    test = f"static {name}_self_test_memory memory; if ({name}_self_test(&memory)) return 4;"
    return f"""#include "{source.with_suffix(".h").name}"
        static {name}_context context;
        #define START {test * self_test} {name}_reset(&context)
        #define CALL {name}_run({", ".join(["&context", *ports])})
    """


def run(
    compiler: str,
    source: Path,
    definitions: str,
    calls: Sequence[Sequence[np.ndarray]],
    outputs: Sequence[np.ndarray],
) -> Run:
    """`definitions` give START and CALL. The results are typed and shaped like `outputs`."""
    folder, is_board = source.parent, compiler.startswith("arm-none-eabi")
    sizes = {"INPUT_BYTES": calls[0], "OUTPUT_BYTES": outputs}
    listed = (f"#define {k} {''.join(f'{x.nbytes}, ' for x in v)}\n" for k, v in sizes.items())
    (folder / "calls.h").write_text("".join(listed) + definitions.strip() + "\n")
    records = (b"\0" + b"".join(x.tobytes() for x in call) for call in calls)
    (folder / "inputs.bin").write_bytes(b"".join(records))
    flags = [*compiler.split(), *_FOR_BOARD.split() * is_board, "-I.", "-o", "main"]
    _output([*flags, Path(__file__).with_suffix(".c"), source.name, "-lm"], folder)
    printed = _output([*_EMULATOR.split() * is_board, folder / "main"], folder)
    file, results = io.BytesIO((folder / "outputs.bin").read_bytes()), []
    for _ in calls:
        failed = any(file.read(1))
        arrays = [np.frombuffer(file.read(y.nbytes), y.dtype).reshape(y.shape) for y in outputs]
        results.append(None if failed else arrays)
    if not is_board:
        return Run(results)
    ticks, stacks = zip(*(map(int, line.split()) for line in printed.splitlines()))
    return Run(results, statistics.median(ticks) / _TICKS_AN_INSTRUCTION, max(stacks))


def section_bytes(source: Path, entries: Sequence[str]) -> tuple[int, int]:
    """Return the flash and the static RAM of these functions, with all that they call."""
    flags = "-nostartfiles --specs=nano.specs -ffunction-sections -fdata-sections -Wl,--gc-sections"
    kept = [f"-Wl,--entry={entries[0]}", *(f"-Wl,--undefined={name}" for name in entries)]
    _output(
        [*CORTEX_M4.split(), *flags.split(), *kept, source, "-lm", "-o", "sized"], source.parent
    )
    code, data, zeros = map(
        int, _output(["arm-none-eabi-size", "sized"], source.parent).split()[6:9]
    )
    return code + data, data + zeros


def _output(command: Sequence[object], folder: Path) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise ChildProcessError(f"{words[0]} ended with {done.returncode}:\n{done.stderr[-3000:]}")
    return done.stdout
