import os

import pytest
from typer.testing import CliRunner

from lstmconv.cli import app

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests already use every core


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LSTMCONV_TRACEBACK", raising=False)
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )
