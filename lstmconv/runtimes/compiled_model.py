"""Run a file on LiteRT's CompiledModel."""

import math
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel, TensorBuffer

from lstmconv.runtimes.protocol import Array, BaseSession, File, constant_input


class Session(BaseSession):
    """Reads and writes buffers as bytes, because the Python API does not support int16."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.model = self.compile(Path(file["path"]).read_bytes())
        self.key = file["signature"] or self.model.get_signature_by_index(0)["key"]

    @staticmethod
    def compile(content: bytes) -> CompiledModel:
        return CompiledModel.from_buffer(content)

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        model, key, names = self.model, self.key, self.file["outputs"]
        feeds = dict(zip(self.file["inputs"], arrays))
        for name, detail in model.get_input_tensor_details(key).items():
            if name not in feeds:
                value = self.file["constants"][name]
                feeds[name] = constant_input(value, detail["dtype"], detail["shape"])
            if list(feeds[name].shape) != list(detail["shape"]):
                model.resize_input_tensor_by_name(key, name, feeds[name].shape)
        inputs = {name: model.create_input_buffer_by_name(key, name) for name in feeds}
        for name, array in feeds.items():
            inputs[name].write(array.reshape(-1).view(np.int8))
        outputs = dict(map(self._output_buffer, names, self.file["max_output_sizes"]))
        model.run_by_name(key, inputs, outputs)
        details = model.get_output_tensor_details(key)
        return [self._read(outputs[name], details[name]) for name in names]

    def _output_buffer(self, name: str, max_size: int) -> tuple[str, Any]:
        """Allocate `max_size` elements, as an output that follows a loop has no size yet."""
        detail = self.model.get_output_tensor_details(self.key)[name]
        if max_size <= math.prod(detail["shape"]):
            return name, self.model.create_output_buffer_by_name(self.key, name)
        aligned = mmap.mmap(-1, max_size * np.dtype(detail["dtype"]).itemsize)
        return name, TensorBuffer.create_from_host_memory(np.frombuffer(aligned, np.int8))

    @staticmethod
    def _read(buffer: Any, detail: Mapping[str, Any]) -> Any:
        shape, dtype = detail["shape"], np.dtype(detail["dtype"])
        return buffer.read(math.prod(shape) * dtype.itemsize, np.int8).view(dtype).reshape(shape)
