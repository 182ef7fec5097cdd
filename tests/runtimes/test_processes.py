"""A runtime's process imports the same lstmconv as its parent, and the installed runtime."""

import subprocess
import sys

from tests.support import FIXTURES

SCRIPT = """
import pathlib, sys
sys.path.append(pathlib.Path("plugins"))
import lstmconv
print(lstmconv.convert(sys.argv[1], "m.tflite").verification.gates[0].reference)
"""


def test_the_callers_own_paths_do_not_get_in_the_way(tmp_path):
    (tmp_path / "onnxruntime.py").write_text("")
    command = [sys.executable, "-c", SCRIPT, FIXTURES / "gestures.onnx"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.strip().endswith("on onnxruntime")
