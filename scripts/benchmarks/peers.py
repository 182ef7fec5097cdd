"""The other tools, each installed in an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("BENCHMARK_HOME", Path(__file__).parents[2] / ".benchmark"))
_PYTHON311 = os.environ.get("PYTHON311", "python3.11")
# For each peer: its Python, and what to install.
PEERS = {
    "onnx2tf": (os.environ.get("PYTHON312", "python3.12"), ["onnx2tf==2.6.9"]),
    "tf2onnx": (sys.executable, ["tf2onnx==1.17.*", "tensorflow"]),
    "torch": (sys.executable, ["torch==2.13.0", "onnx"]),
    "tflite-2.14": (_PYTHON311, ["tflite-runtime==2.14.0", "numpy<2"]),
    "litert-1.0.1": (_PYTHON311, ["ai-edge-litert==1.0.1", "numpy<2"]),
    "emx": (sys.executable, ["emx-onnx-cgen==1.4.0"]),
    "tract": (sys.executable, ["tract==0.23.*"]),
    "opencv": (sys.executable, ["opencv-python-headless==5.*"]),
}


def program(peer: str, name: str = "python") -> Path:
    python, requirements = PEERS[peer]
    folder = HOME / peer
    if not (folder / "installed").exists():
        print(f"Installing {' '.join(requirements)} into {folder}", file=sys.stderr)
        subprocess.run([python, "-m", "venv", folder], check=True)
        install = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements]
        subprocess.run(install, check=True, stdout=sys.stderr)
        (folder / "installed").touch()
    return folder / "bin" / name
