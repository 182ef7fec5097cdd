"""Each walk-through works from top to bottom. A fixture stands in for its export."""

import os
import re
import shutil
import subprocess
import sysconfig

import numpy as np
import pytest

from tests.devices import needs_browser
from tests.formats.c.support import needs_board, needs_compiler
from tests.support import FIXTURES, ROOT, LiteRt, OnnxRuntime, assert_same, needs_micro

GUIDES = ROOT / "docs" / "guides"
NEEDS_FRAMEWORK = re.compile(r"^import (torch|keras)$|expected=model", re.MULTILINE)


def follow(name, command):
    """Run its shell and Python blocks, in the current folder."""
    text, names = (GUIDES / name).read_text("utf-8"), {}
    shutil.copy(FIXTURES / re.search(r"`fixtures/(.+?)`", text)[1], ".")
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python" and not NEEDS_FRAMEWORK.search(block):
            exec(block, names)
        elif language == "sh" and re.fullmatch(r"lstmconv .*\n", block):
            assert command(*block.split()[1:]).exit_code == 0, block
        elif language == "sh":
            path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
            subprocess.run(["sh", "-ec", block], check=True, env=os.environ | {"PATH": path})
    return text, names


def test_pytorch_to_phone(command):
    _, names = follow("pytorch-to-phone.md", command)
    assert names["logits"].shape == (1, 6)


def test_android_compiled_model(command):
    _, names = follow("android-compiled-model.md", command)
    assert_same([names["logits"]], OnnxRuntime("gestures.onnx")(names["window"])[0])


@needs_browser
def test_web_page(command, browser, tmp_path):
    text, _ = follow("web-page.md", command)
    page = browser.open(re.search(r"```html\n(.*?)```", text, re.DOTALL)[1], tmp_path)
    shown = page.locator("output:not(:empty)").text_content(timeout=120_000)
    (logits,) = OnnxRuntime("gestures.onnx")(np.full((1, 24, 3), 0.5, "float32"))
    assert_same([np.float32(shown.split(","))], logits, 1e-4)


@needs_micro
def test_keras_to_microcontroller(command, tmp_path):
    text, _ = follow("keras-to-microcontroller.md", command)
    for block, stem in zip(re.findall(r"```cpp\n(.*?)```", text, re.DOTALL), ("model", "stream")):
        header = (tmp_path / f"{stem}.tflite.h").read_text()
        assert set(re.findall(r"\w+_tflite\w*", block)) <= set(re.findall(r"\w+", header))


@needs_compiler
@needs_board
def test_keras_to_c(command, tmp_path, capfd):
    blocks = re.findall(r"```c\n(.*?)```", (GUIDES / "keras-to-c.md").read_text("utf-8"), re.DOTALL)
    for name, block in zip(("main.c", "start.c"), blocks, strict=True):
        (tmp_path / name).write_text(block)
    follow("keras-to-c.md", command)
    window = np.tile(np.float32([0.5, -1, 0, 2, 1, -0.5]), (1, 7, 1))
    (scores,) = LiteRt(FIXTURES / "keras3_last_step.tflite")(window)
    assert re.findall(r"class (\d)", capfd.readouterr().out) == [str(scores.argmax())] * 2


def test_denoiser_to_stream(command):
    _, names = follow("denoiser-to-stream.md", command)
    assert names["streamed"].shape == (1, 100, 16)


@pytest.mark.skipif(not shutil.which("cc"), reason="no C compiler")
def test_leaving_nnapi(command):
    _, names = follow("leaving-nnapi.md", command)
    assert names["logits"].shape == (1, 6)
