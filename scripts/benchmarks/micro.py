"""Flash and RAM of a small GRU on TFLite Micro, as a loop and unrolled."""

from collections.abc import Iterator
from pathlib import Path

import lstmconv
from benchmarks.measuring import Row
from benchmarks.models import gru, random


def measure(folder: Path) -> Iterator[Row]:
    source = gru(folder / "m.onnx", 49, 10, 32, every_step=False)
    for precision in ("float32", "int8", "int16x8"):
        samples = random(100, 49, 1, 10) if "int" in precision else None
        options = {"profile": "micro", "quantize": precision, "calibration": samples}
        loop, unrolled = (
            lstmconv.convert(source, folder / "m.tflite", lstm=form, **options).verification
            for form in ("auto", "unrolled")
        )
        name = f"{precision}, at {loop.snr_db:.0f} dB"
        yield Row(f"{name}: file", loop.other_bytes, unrolled.other_bytes, "bytes", "unrolled")
        yield Row(f"{name}: arena", loop.arena_bytes, unrolled.arena_bytes, "bytes", "unrolled")
