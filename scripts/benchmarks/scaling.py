"""What ten times the model costs."""

from collections.abc import Iterator
from pathlib import Path

import lstmconv
from benchmarks.measuring import LSTMCONV, Row, Usage, milliseconds, usage
from benchmarks.models import on_litert, on_onnxruntime, random, stacked_lstm

# For each: the base model's sizes, the larger one's, and the options of `convert`.
CASES = {
    "weights": ((1, 4, 1024, 1024, 1), (1, 4, 3238, 3238, 1), ["--no-verify"]),
    "nodes": ((1, 4, 8, 8, 50), (1, 4, 8, 8, 500), ["--no-verify"]),
    "length, verified": ((1, 1000, 64, 64, 1), (1, 10_000, 64, 64, 1), []),
    "length, unrolled": ((1, 100, 8, 8, 1), (1, 1000, 8, 8, 1), ["--no-verify", "--lstm=unrolled"]),
}


def measure(folder: Path) -> Iterator[Row]:
    def convert(sizes: tuple[int, ...], options: list[str]) -> Usage:
        source = stacked_lstm(folder / "m.onnx", *sizes)
        return usage(LSTMCONV, "convert", source, folder / "m.tflite", *options)

    for name, (small, large, options) in CASES.items():
        base, ours = convert(small, options), convert(large, options)
        yield Row(f"10x the {name}", ours.seconds, base.seconds, "s", "base")
        yield Row("The same, peak memory", ours.megabytes, base.megabytes, "MB", "base")
    for name, suffix, runtime in [
        ("LiteRT", ".tflite", on_litert),
        ("onnxruntime", ".onnx", on_onnxruntime),
    ]:
        calls = {}
        for steps in (400, 4000):
            source = stacked_lstm(folder / "m.onnx", 1, steps, 64, 128)
            target = lstmconv.convert(
                source, folder / f"{steps}{suffix}", lstm="loop", verify=False
            )
            calls[str(steps)] = runtime(target.files[0], random(steps, 1, 64))
        times = milliseconds(calls)
        yield Row(
            f"A loop of 4,000 steps on {name}", times["4000"], times["400"], "ms", "400 steps"
        )
