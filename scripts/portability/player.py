"""Runs files on one runtime, in that runtime's own environment, which has no lstmconv.

    python player.py RUNTIME < FOLDERS

Each folder has a model and `calls.npz`. It gains `RUNTIME.npz`, with the outputs, or `RUNTIME.txt`,
with the stage that failed and the message.
"""

import importlib
import os
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np

_SECONDS_A_FILE = 60


def litert(module, folder, calls, delegates=True):
    """One interpreter takes every call, so it is resized several times."""
    kernels = module.OpResolverType
    interpreter = module.Interpreter(
        str(folder / "model.tflite"),
        num_threads=1,
        experimental_op_resolver_type=(
            kernels.AUTO if delegates else kernels.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        ),
    )
    interpreter.allocate_tensors()

    def call(feeds):
        inputs = list(zip(interpreter.get_input_details(), feeds.values()))
        if any(tuple(detail["shape"]) != array.shape for detail, array in inputs):
            for detail, array in inputs:
                interpreter.resize_tensor_input(detail["index"], array.shape, strict=True)
            interpreter.allocate_tensors()
        for detail, array in inputs:
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [
            interpreter.get_tensor(each["index"]) if all(each["shape"]) else np.empty(each["shape"])
            for each in interpreter.get_output_details()
        ]

    return call


def tract(module, folder, calls):
    model = module.onnx().load(str(folder / "model.onnx")).into_model().into_runnable()
    return lambda feeds: [each.to_numpy() for each in model.run(list(feeds.values()))]


def opencv(module, folder, calls):
    net = module.dnn.readNetFromONNX(str(folder / "model.onnx"))

    def call(feeds):
        for name, array in feeds.items():
            net.setInput(module.Mat(array, wrap_channels=False), name)
        return net.forward(calls["outputs"].tolist())

    return call


_OLD, _NEW = "tflite_runtime.interpreter", "ai_edge_litert.interpreter"
# For each: its environment, the suffix of its files, its module, and how it loads one.
RUNTIMES = {
    "tflite-2.14": ("tflite-2.14", ".tflite", _OLD, litert),
    "tflite-2.14-plain": ("tflite-2.14", ".tflite", _OLD, partial(litert, delegates=False)),
    "litert-1.0.1": ("litert-1.0.1", ".tflite", _NEW, litert),
    "litert-1.0.1-plain": ("litert-1.0.1", ".tflite", _NEW, partial(litert, delegates=False)),
    "tract": ("tract", ".onnx", "tract", tract),
    "opencv": ("opencv", ".onnx", "cv2", opencv),
}


def play(name, load, folder):
    calls, outputs, stage = dict(np.load(folder / "calls.npz")), {}, "refuses"
    try:
        session, stage = load(folder, calls), "fails"
        for n in range(calls["count"]):
            feeds = {key: calls[f"x{n}_{k}"] for k, key in enumerate(calls["inputs"].tolist())}
            outputs |= {f"y{n}_{k}": np.array(y) for k, y in enumerate(session(feeds))}
    except Exception as error:  # noqa: BLE001 (each runtime raises types of its own)
        why = str(error).partition("Stack backtrace")[0]
        (folder / f"{name}.txt").write_text(f"{stage} {' '.join(why.split())}")
    np.savez(folder / f"{name}.npz", **outputs)


def main(name):
    _, _, module, load = RUNTIMES[name]
    load = partial(load, importlib.import_module(module))
    for folder in map(Path, sys.stdin.read().splitlines()):
        if not (child := os.fork()):  # a kernel may crash, or hang
            signal.alarm(_SECONDS_A_FILE)
            for printed in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), printed)
            play(name, load, folder)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            (folder / f"{name}.txt").write_text(f"crashes with status {status}")


if __name__ == "__main__":
    main(sys.argv[1])
