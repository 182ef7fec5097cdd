"""Standalone C on an emulated Cortex-M4 and on this machine, and the time that converting takes.

The Cortex-M4's figures are instructions that QEMU counts. They are not cycles on a board.
"""

import ctypes
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter

import lstmconv
from benchmarks import board, peers
from benchmarks.measuring import FIXTURES, LSTMCONV, Row, milliseconds, usage
from benchmarks.models import from_text, random

EMX, BY_HAND = "emx-onnx-cgen", "C written for this model"
_REPEATS = 200


class Network(NamedTuple):
    name: str
    source: Path
    stream: int | None
    by_hand: dict[str, tuple[int, int, int]]
    """These instructions, flash and RAM were recorded for C that is not in this repository."""


def classifier(path: Path, kind: str) -> Path:
    gates, options = {"GRU": (3, ", linear_before_reset = 1"), "LSTM": (4, "")}[kind]
    graph = f"""(float[1, 49, 10] x) => (float[1, 12] y) {{
        steps = Transpose<perm = [1, 0, 2]>(x)
        all, last = {kind}<hidden_size = 64{options}>(steps, w, r, b)
        row = Flatten(last)  y = Gemm<transB = 1>(row, head, offset)
    }}"""
    rows = 64 * gates
    shapes = {"w": (1, rows, 10), "r": (1, rows, 64), "b": (1, 2 * rows), "head": (12, 64)}
    weights = {name: random(*shape, scale=0.2) for name, shape in shapes.items()}
    return from_text(path, graph, offset=random(12), **weights)


def like_dtln(path: Path) -> Path:
    """The layers of DTLN's first stage, with random weights."""
    graph = """(float[20, 1, 257] x) => (float[20, 1, 257] y) {
        a = LSTM<hidden_size = 128>(x, w0, r0, b)  first = Squeeze(a, axis)
        c = LSTM<hidden_size = 128>(first, w1, r1, b1)  second = Squeeze(c, axis)
        product = MatMul(second, head)  sums = Add(product, offset)  y = Sigmoid(sums)
    }"""
    shapes = {"w0": (1, 512, 257), "b": (1, 1024), "head": (128, 257), "offset": (257,)}
    weights = {name: random(*shape, scale=0.2) for name, shape in shapes.items()}
    weights |= dict(zip(("r0", "w1", "r1"), random(3, 1, 512, 128, scale=0.2)))
    return from_text(path, graph, axis=np.int64([1]), b1=-weights["b"], **weights)


def networks(folder: Path) -> list[Network]:
    gru, lstm = (classifier(folder / f"{kind}.onnx", kind) for kind in ("GRU", "LSTM"))
    rows = [
        ("GRU 64, a step", gru, 1, (46_714, 63_464, 1_960), (30_100, 20_464, 1_828)),
        ("LSTM 64, a step", lstm, 1, (62_714, 82_108, 1_720), (39_637, 25_404, 1_580)),
        ("GRU 64, 49 steps", gru, None, (2_160_832, 63_648, 3_880), (1_409_571, 20_652, 2_316)),
        ("LSTM 64, 49 steps", lstm, None, (2_944_978, 82_308, 3_640), (1_877_030, 25_604, 2_068)),
        (
            "gestures",
            FIXTURES / "gestures.onnx",
            None,
            (271_445, 12_868, 984),
            (180_094, 6_296, 748),
        ),
        (
            "denoiser, a frame",
            FIXTURES / "denoiser.onnx",
            1,
            (18_235, 22_156, 1_072),
            (11_830, 8_588, 828),
        ),
    ]
    found = [Network(*row[:3], dict(zip(("float32", "int8"), row[3:]))) for row in rows]
    dtln = {"float32": (965_126, 1_454_476, 6_256), "int16x8": (579_502, 379_496, 4_764)}
    return [*found, Network("DTLN, a frame", like_dtln(folder / "dtln.onnx"), 1, dtln)]


def arrays(ports: tuple[lstmconv.TensorInfo, ...]) -> list[np.ndarray]:
    return [random(*p.shape, scale=50 if p.scale else 1).astype(p.dtype) for p in ports]


def on_cortex_m4(network: Network, precision: str, folder: Path) -> tuple[float, int, int]:
    """Return the instructions of a call, the flash, and the RAM with the ports and the stack."""
    options = {"stream": network.stream}
    if precision != "float32":
        samples = random(40, *lstmconv.load(network.source).inputs[0].shape)
        options |= {"quantize": precision, "precision": {"*": precision}, "calibration": samples}
    found = lstmconv.convert(network.source, folder / "m.standalone.c", **options)
    source, inputs, outputs = found.files[0], arrays(found.inputs), arrays(found.outputs)
    definitions = board.calls_of_standalone(source, len(inputs), len(outputs))
    run = board.run(board.CORTEX_M4, source, definitions, [inputs] * 5, outputs)
    flash, static = board.section_bytes(source, ["m_run", "m_reset"])
    ports = sum(array.nbytes for array in (*inputs, *outputs))
    return run.instructions, flash, static + found.footprint.ram_bytes + ports + run.stack_bytes


def emx_instructions(network: Network, folder: Path) -> float:
    found = lstmconv.convert(network.source, folder / "m.onnx", stream=network.stream)
    options = ["--model-name", "model", "--large-weight-threshold", "0"]
    command = [peers.program("emx", EMX), "compile", *options, "m.onnx", "emx.c"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    inputs, outputs = arrays(found.inputs), arrays(found.outputs)
    ports = [*(f"in[{k}]" for k in range(len(inputs))), *(f"out[{k}]" for k in range(len(outputs)))]
    definitions = f"void model();\n#define START\n#define CALL (model({', '.join(ports)}), 0)"
    return board.run(
        board.CORTEX_M4, folder / "emx.c", definitions, [inputs] * 5, outputs
    ).instructions


def steps_from_python(network: Network, folder: Path) -> dict[str, Callable[[], object]]:
    """Each runtime gets its fastest call, in which no array is copied or allocated."""
    found = lstmconv.convert(network.source, folder / "m.standalone.c", stream=1)
    library = folder / f"{network.source.stem}.so"
    flags = ["-O3", "-march=native", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, found.files[0], "-lm", "-o", library], check=True)
    held = [
        np.zeros(found.footprint.ram_bytes // 4, "float32"),
        *arrays(found.inputs + found.outputs),
    ]
    run, pointers = (
        ctypes.CDLL(str(library)).m_run,
        [x.ctypes.data_as(ctypes.c_void_p) for x in held],
    )

    tflite = lstmconv.convert(network.source, format="tflite", stream=1, lstm="fastest").data
    interpreter = Interpreter(model_content=tflite, num_threads=1)
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], random(*detail["shape"]).astype(detail["dtype"]))

    onnx, settings = (
        lstmconv.convert(network.source, format="onnx", stream=1),
        onnxruntime.SessionOptions(),
    )
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx.data, settings)
    binding = session.io_binding()
    for ports, bind in (
        (onnx.inputs, binding.bind_ortvalue_input),
        (onnx.outputs, binding.bind_ortvalue_output),
    ):
        for port, array in zip(ports, arrays(ports)):
            held.append(value := onnxruntime.OrtValue.ortvalue_from_numpy(array))
            bind(port.name, value)
    return {
        "C": lambda held=held: run(*pointers),
        "LiteRT": interpreter.invoke,
        "onnxruntime": lambda: session.run_with_iobinding(binding),
    }


def microseconds(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """A step is too short to time alone."""
    many = {k: lambda call=call: [call() for _ in range(_REPEATS)] for k, call in calls.items()}
    return {k: 1000 * t / _REPEATS for k, t in milliseconds(many, 0.5, time.thread_time).items()}


def measure(folder: Path) -> Iterator[Row]:
    every = networks(folder)
    for network in every:
        for precision, recorded in network.by_hand.items():
            ours, name = on_cortex_m4(network, precision, folder), f"{network.name}, {precision}"
            for what, *figures in zip(("instructions", "flash", "RAM"), ours, recorded):
                yield Row(f"Emulated M4, {name}: {what}", *figures, "", BY_HAND)
            if precision == "float32":
                theirs = emx_instructions(network, folder)
                yield Row(f"Emulated M4, {name}: instructions", ours[0], theirs, "", EMX)
    for network in (each for each in every if each.stream):
        times = microseconds(steps_from_python(network, folder))
        for peer in ("LiteRT", "onnxruntime"):
            yield Row(f"This machine, {network.name}", times["C"], times[peer], "µs", peer)
    seconds = [
        usage(LSTMCONV, "convert", every[-1].source, folder / name, "--stream", 1).seconds
        for name in ("m.standalone.c", "m.tflite")
    ]
    yield Row("Converting and verifying DTLN", *seconds, "s", "to TFLite")
