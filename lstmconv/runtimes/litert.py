"""Run a file on LiteRT's Interpreter."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from lstmconv.runtimes.protocol import Array, BaseSession, File, constant_input


def _load(path: str) -> Interpreter:
    """Load from memory on Windows, where LiteRT needs ASCII paths and up to 2.3 locks the file."""
    if os.name == "nt":
        return Interpreter(model_content=Path(path).read_bytes(), num_threads=1)
    return Interpreter(path, num_threads=1)


class Session(BaseSession):
    """Runs LiteRT as an app does, with the default delegates and strict resizing."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.interpreter = interpreter = _load(file["path"])
        interpreter.allocate_tensors()
        keys = list(interpreter.get_signature_list())
        key = file["signature"] or ("serving_default" if "serving_default" in keys else None)
        self.runner = interpreter.get_signature_runner(key) if key and len(keys) > 1 else None
        details = interpreter.get_signature_runner().get_input_details() if len(keys) == 1 else {}
        self.signature_names = {detail["index"]: name for name, detail in details.items()}
        self.inputs = interpreter.get_input_details()

    def _constant(self, detail: Mapping[str, Any], signature_name: str | None) -> Array | None:
        for name, value in self.file["constants"].items():
            if name in (signature_name, detail["name"]):
                return constant_input(value, detail["dtype"], detail["shape_signature"])
        return None

    def _call_signature(self, runner: Any, arrays: Sequence[Array]) -> list[Array]:
        feeds = {name: self._constant(d, name) for name, d in runner.get_input_details().items()}
        results = runner(**feeds | dict(zip(self.file["inputs"], arrays)))
        return [results[name] for name in self.file["outputs"]]

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        if self.runner:
            return self._call_signature(self.runner, arrays)
        interpreter, given = self.interpreter, iter(arrays)
        feeds, resized = {}, False
        for detail in self.inputs:
            index = detail["index"]
            constant = self._constant(detail, self.signature_names.get(index))
            feeds[index] = array = next(given) if constant is None else constant
            if array.shape != tuple(detail["shape"]):
                interpreter.resize_tensor_input(index, array.shape, strict=True)
                detail["shape"], resized = array.shape, True
        if resized:
            interpreter.allocate_tensors()
        for index, array in feeds.items():
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return list(map(self._output, interpreter.get_output_details()))

    def _output(self, detail: Mapping[str, Any]) -> Any:
        if 0 in detail["shape"]:  # it has no buffer, which `get_tensor` takes for an error
            return np.empty(detail["shape"], detail["dtype"])
        return self.interpreter.get_tensor(detail["index"])
