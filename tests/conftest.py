import gc
import os
import random
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lstmconv.cli import app
from tests.devices import Browser
from tests.rule_coverage import RuleCoverage

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests already use every core
gc.set_threshold(50_000)  # graphs are many small objects, and collecting them often is slow

DEEP_ONE_IN = 8


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as failed")
    parser.addoption("--thorough", action="store_true", help="run every sweep at its full depth")
    parser.addoption("--sample", help="draws the sweeps that go deep; by default, the commit")


def pytest_configure(config):
    config.pluginmanager.register(RuleCoverage())
    config.option.sample = config.option.sample or current_commit()


def current_commit():
    command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short=12", "HEAD"]
    found = shutil.which("git") and subprocess.run(command, capture_output=True, text=True).stdout
    return (found or "0").strip()


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    if exitstatus == pytest.ExitCode.TESTS_FAILED:
        terminalreporter.write_line(f"to run the same cases again: --sample {config.option.sample}")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter else []
    if skipped and session.config.getoption("--fail-on-skip"):
        reporter.write_line(f"\nno test may be skipped, and {skipped[0].nodeid} was", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def thorough(request):
    """Whether a sweep goes to its full depth. All together are slow, so each commit draws some."""
    option = request.config.option
    drawn = random.Random(f"{option.sample} {request.node.name}").randrange(DEEP_ONE_IN) == 0
    return option.thorough or drawn


@pytest.fixture(scope="session")
def browser():
    """Tests that use it are marked `needs_browser`."""
    with closing(Browser()) as opened:
        yield opened


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LSTMCONV_TRACEBACK", raising=False)
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )
