import gc
import os
import random
from collections import defaultdict

import pytest
from typer.testing import CliRunner

from lstmconv.cli import app
from tests.rule_coverage import RuleCoverage

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests already use every core
gc.set_threshold(50_000)  # graphs are many small objects, and collecting them often is slow


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="count a skipped test as failed")
    parser.addoption("--thorough", action="store_true", help="run every case of the sampled tests")


def pytest_configure(config):
    config.pluginmanager.register(RuleCoverage())
    config.addinivalue_line("markers", "sampled(n): without --thorough, one case in n is run")


def pytest_collection_modifyitems(config, items):
    groups = defaultdict(list)
    for item in items:
        if not config.getoption("--thorough") and (mark := item.get_closest_marker("sampled")):
            groups[item.function, mark.args[0]].append(item)
    left_out = set()
    for (_, every), cases in groups.items():
        left_out.update(random.Random(0).sample(cases, len(cases) * (every - 1) // every))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    skipped = reporter.stats.get("skipped", []) if reporter else []
    if skipped and session.config.getoption("--fail-on-skip"):
        reporter.write_line(f"\nno test may be skipped, and {skipped[0].nodeid} was", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.fixture
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LSTMCONV_TRACEBACK", raising=False)
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )
