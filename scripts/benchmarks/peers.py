"""The other tools, each installed in an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

HOME = Path(os.environ.get("BENCHMARK_HOME", Path(__file__).parents[2] / ".benchmark"))
# For each peer: its Python, and what to install.
PEERS = {
    "onnx2tf": (os.environ.get("PYTHON312", "python3.12"), ["onnx2tf==2.6.9"]),
    "tf2onnx": (sys.executable, ["tf2onnx==1.17.*", "tensorflow"]),
    "torch": (sys.executable, ["torch==2.13.0", "onnx"]),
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
