"""How fast converted models run, on one thread with each runtime's default options."""

import contextlib
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean

import numpy as np

import lstmconv
from benchmarks import peers
from benchmarks.measuring import Row, label, milliseconds, usage
from benchmarks.models import SIZES, Call, on_litert, on_onnxruntime, random


def measure(folder: Path) -> Iterator[Row]:
    exporter = [peers.program("torch"), "-W", "ignore", Path(__file__).with_name("torch_export.py")]
    subprocess.run([*exporter, folder, *(",".join(map(str, s)) for s in SIZES)], check=True)
    large = []
    for sizes in SIZES:
        for kind in ("classifier", "tagger"):
            source = folder / f"{kind}_{'_'.join(map(str, sizes))}.onnx"
            times, rows = compare(source, random(*sizes[:3]), f"{kind}, {label(sizes)}")
            yield from rows
            large += [times] if sizes[3] >= 256 else []
    fastest, fused = (geometric_mean(each[form] for each in large) for form in ("fastest", "auto"))
    yield Row("`fastest` at 256 units and up, geometric mean", fastest, fused, "ms", "fused")


def compare(source: Path, x: np.ndarray, name: str) -> tuple[dict[str, float], list[Row]]:
    files = {form: source.with_suffix(f".{form}.tflite") for form in ("auto", "fastest")}
    for form, path in files.items():
        lstmconv.convert(source, path, lstm=form, verify=False)
    back = lstmconv.convert(files["auto"], source.with_suffix(".back.onnx"), verify=False).files[0]
    calls = {form: on_litert(path, x) for form, path in files.items()}
    calls |= {"torch": on_onnxruntime(source, x), "back": on_onnxruntime(back, x)}
    expected = calls["torch"]()
    assert all(is_right(call, expected) for call in calls.values())
    peer, fused, right = onnx2tf(source, x, expected)
    times = milliseconds(calls | ({"peer": peer} if peer else {}))
    rows = [
        Row(f"{name}: via TFLite, on onnxruntime", times["back"], times["torch"], "ms", "PyTorch")
    ]
    if peer:
        title = f"onnx2tf ({'fused' if fused else 'not fused'}, {'right' if right else 'wrong'})"
        rows.append(Row(f"{name}: LiteRT", times["auto"], times["peer"], "ms", title))
        rows.append(Row(f"{name}: `fastest`", times["fastest"], times["peer"], "ms", title))
    else:
        rows.append(
            Row(
                f"{name}: `fastest`",
                times["fastest"],
                times["auto"],
                "ms",
                "fused (onnx2tf failed)",
            )
        )
    return times, rows


def is_right(call: Call, expected: np.ndarray) -> bool:
    """On a second call too."""
    results = call(), call()
    return all(r.shape == expected.shape and np.allclose(r, expected, atol=1e-4) for r in results)


def onnx2tf(source: Path, x: np.ndarray, expected: np.ndarray) -> tuple[Call | None, bool, bool]:
    """Its model, whether that has a fused operator, and whether it is right."""
    folder = source.with_suffix("")
    folder.mkdir()
    command = [peers.program("onnx2tf", "onnx2tf"), "-i", shutil.copy(source, folder), "-o", folder]
    with contextlib.suppress(ChildProcessError, RuntimeError, ValueError):
        usage(*command, "--keep_shape_absolutely_input_names", "x", repeats=1, folder=folder)
        path = folder / f"{source.stem}_float32.tflite"
        call = on_litert(path, x)
        fused = any("SEQUENCE_LSTM" in layer.origin for layer in lstmconv.load(path).lstms)
        return call, fused, is_right(call, expected)
    return None, False, False
