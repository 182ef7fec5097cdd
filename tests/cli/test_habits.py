"""What is expected of any command: pipes, signals, and help with a file of the wrong kind."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import lstmconv
from tests.support import FIXTURES, converted, onnx_file, posix_only

GRAPH = "(float[2] x) => (float[2] y) { y = Neg(x) }"
HANG_UP = """
import os, signal
from lstmconv.cli import main
from lstmconv.formats.catalog import Format
Format.write = lambda *_: os.kill(os.getpid(), signal.SIGHUP)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
main()
"""


@pytest.mark.parametrize("arguments", [["--help"], ["inspect", "missing.onnx", "--json"]])
def test_a_closed_pipe_ends_quietly(arguments):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "lstmconv", *arguments]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert done.returncode == 141
    assert "Error" not in done.stderr


def test_a_table_ends_quietly_too():
    code = "from lstmconv.cli import terminal; terminal.show_table(['a'], [[1]])"
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([sys.executable, "-c", code], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


@posix_only
def test_a_terminal_that_has_gone_is_not_taken_for_a_difference():
    screen, terminal = os.openpty()
    os.close(screen)
    command = [sys.executable, "-m", "lstmconv", "inspect", "missing.onnx"]
    done = subprocess.run(command, stdout=terminal, stderr=terminal)
    os.close(terminal)
    assert done.returncode == 141


@posix_only
def test_a_hang_up_leaves_no_staging_folder(tmp_path):
    arguments = ["convert", FIXTURES / "keras3_last_step.tflite", "m.tflite", "--no-verify"]
    done = subprocess.run([sys.executable, "-c", HANG_UP, *arguments], cwd=tmp_path)
    assert (done.returncode, [*tmp_path.iterdir()]) == (128 + signal.SIGHUP, [])


def paste(line):
    """Windows hands a program its command line whole, so no shell is needed there."""
    how = {"executable": sys.executable} if os.name == "nt" else {"shell": True}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(line, check=True, env=os.environ | {"PATH": path}, **how)


@pytest.mark.parametrize(
    ("suffix", "what"),
    [
        (".onnxtxt", "ONNX in text syntax"),
        (".textproto", "ONNX as protobuf text"),
        (".json", "ONNX as JSON"),
        (".tflite.cc", "a C array"),
    ],
)
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_a_model_as_text_comes_with_the_line_that_converts_it(suffix, what, command):
    source, text = onnx_file(Path("m.onnx"), GRAPH), Path(f"Jo's $5 model{suffix}")
    converted(source, text) if suffix == ".tflite.cc" else onnx.save(onnx.load(source), text)
    result, before = command("inspect", text, "--json"), set(Path().iterdir())
    (problem,) = json.loads(result.stdout)["error"]["problems"]
    assert (result.exit_code, what in problem["why"]) == (2, True)
    paste(problem["hint"])
    (binary,) = set(Path().iterdir()) - before
    assert lstmconv.verify(source, binary).verdict == "equivalent"
