"""Run a file on onnxruntime, on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from lstmconv.runtimes.protocol import Array, BaseSession, File, constant_input

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def _dtype(name: str) -> str:
    element = name.removeprefix("tensor(").removesuffix(")")
    return "float32" if element == "float" else element


class Session(BaseSession):
    def __init__(self, file: File) -> None:
        super().__init__(file)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        # By default, a product with 8-bit weights rounds its input, which the file never asked for.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        precise = "1" if file.get("precise") else "0"
        options.add_session_config_entry("session.x64quantprecision", precise)
        path: Any = Path(file["path"])
        # Only a model that is loaded from memory may have its weights in another folder.
        if path.parent != Path(file["folder"]):
            options.add_session_config_entry(_WEIGHTS_FOLDER, file["folder"])
            path = path.read_bytes()
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        inputs = *self.session.get_inputs(), *self.session.get_overridable_initializers()
        self.constants = {
            each.name: constant_input(file["constants"][each.name], _dtype(each.type), each.shape)
            for each in inputs
            if each.name in file["constants"]
        }

    def __call__(self, arrays: Sequence[Array]) -> Any:
        feeds = self.constants | dict(zip(self.file["inputs"], arrays))
        return self.session.run(self.file["outputs"], feeds)
