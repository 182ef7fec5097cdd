import gc
import os
import random
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lstmconv.cli import app
from tests.devices import CHROMIUM, FLAGS, Browser
from tests.rule_coverage import RuleCoverage

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests already use every core
gc.set_threshold(50_000)  # graphs are many small objects, and collecting them often is slow

DEEP_ONE_IN, SAMPLED_ONE_IN = 8, 3


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as failed")
    parser.addoption("--thorough", action="store_true", help="run every sweep at its full depth")
    parser.addoption("--sample", help="draws the sweeps that go deep; by default, the commit")


def pytest_configure(config):
    config.pluginmanager.register(RuleCoverage())
    config.option.sample = config.option.sample or current_commit()
    config.addinivalue_line("markers", "sampled: each commit runs a third of these cases")


def pytest_collection_modifyitems(config, items):
    def runs(item):
        drawn = random.Random(f"{config.option.sample} {item.nodeid}").randrange(SAMPLED_ONE_IN)
        return config.option.thorough or not item.get_closest_marker("sampled") or drawn == 0

    items[:] = filter(runs, items)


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
def chromium():
    """A process can hold only one Playwright, so all tests share this browser."""
    if not (CHROMIUM and find_spec("playwright")):
        pytest.skip("this needs chromium and playwright")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS.split())


@pytest.fixture(scope="session")
def browser(chromium):
    """Tests that use it are marked `needs_browser`."""
    return Browser(chromium)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LSTMCONV_TRACEBACK", raising=False)
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )
