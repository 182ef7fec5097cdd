"""Compiling C against the recorder."""

import os
import shutil
import subprocess

import pytest

needs_cc = pytest.mark.skipif(
    os.name != "posix" or not shutil.which("cc"), reason="needs a C compiler and a POSIX system"
)
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-std=c11"]
BAD_DATA, OP_FAILED, BAD_STATE, UNAVAILABLE_DEVICE = 4, 5, 6, 9


def link(folder, recorder, *arguments):
    """Builds the program `main`."""
    library = [f"-I{recorder}", f"-L{recorder}", "-lneuralnetworks", f"-Wl,-rpath,{recorder}"]
    subprocess.run(["cc", *STRICT, *arguments, "-o", "main", *library], cwd=folder, check=True)
    return folder / "main"
