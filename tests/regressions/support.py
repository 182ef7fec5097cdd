from pathlib import Path

from tests.support import OnnxRuntime, runtime

FILES = Path(__file__).parent / "files"


def source_runtime(name, file="m.onnx"):
    """Unchecked, as onnxruntime is less strict than ONNX's checker, and some of these need that."""
    path = FILES / name / file
    return OnnxRuntime(path, checked=False) if path.suffix == ".onnx" else runtime(path)
