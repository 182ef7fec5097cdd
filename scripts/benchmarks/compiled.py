"""An LSTM with `--profile compiled`, beside the fused operator, in processor time."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, quantiles

import numpy as np

import lstmconv
from benchmarks.measuring import Row, label, milliseconds
from benchmarks.models import on_litert, random, stacked_lstm

UNITS = (8, 16, 32, 64, 128, 256, 512)
STEPS = (1, 10, 100, 1000)


def measure(folder: Path) -> Iterator[Row]:
    """CompiledModel loads no fused operator, so both files run on the Interpreter."""
    ratios = []
    for units in UNITS:
        for steps in STEPS:
            source = stacked_lstm(folder / "m.onnx", 1, steps, units, units)
            x, calls, forms = random(steps, 1, units), {}, {}
            for profile in ("compiled", "litert"):
                target = folder / f"{profile}{units}-{steps}.tflite"
                result = lstmconv.convert(source, target, profile=profile, verify=False)
                calls[profile], forms[profile] = on_litert(target, x), result.plan[0].form
            assert np.allclose(calls["compiled"](), calls["litert"](), atol=1e-4)
            times = milliseconds(calls, seconds=0.3, clock=time.thread_time)
            ratios.append(times["compiled"] / times["litert"])
            what = f"{label((1, steps, units, units))}, {forms['compiled']}"
            yield Row(what, times["compiled"], times["litert"], "ms", "fused")
    yield Row("The ninth decile of the ratios", quantiles(ratios, n=10)[-1], 1.1, "", "aim")
    yield Row("The geometric mean of the ratios", geometric_mean(ratios), 0.8, "", "aim")
