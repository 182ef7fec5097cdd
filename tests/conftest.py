import os

import pytest
from typer.testing import CliRunner

from lstmconv.cli import app
from tests.rule_coverage import RuleCoverage

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests already use every core


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as failed")


def pytest_configure(config):
    config.pluginmanager.register(RuleCoverage())


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter else []
    if skipped and session.config.getoption("--fail-on-skip"):
        reporter.write_line(f"\nno test may be skipped, and {skipped[0].nodeid} was", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LSTMCONV_TRACEBACK", raising=False)
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )
