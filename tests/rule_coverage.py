"""A run of the whole suite fails if a reading or writing rule was never used."""

import functools
from importlib import import_module

import pytest

from lstmconv.formats.catalog import FORMATS, TARGETS

_KEY = "exercised rules"


class RuleCoverage:
    def __init__(self):
        self.registered, self.exercised = set(), set()
        for name in (each.name for each in TARGETS):
            import_module(f"lstmconv.formats.{name}.rules")
            sides = [("writes", "writer", "WRITERS")]
            if name in FORMATS:
                sides.append(("reads", "reader", "READERS"))
            for verb, module, table in sides:
                rules = getattr(import_module(f"lstmconv.formats.{name}.{module}"), table)
                for key, rule in rules.items():
                    rules[key] = self.watched(
                        f"{name} {verb} {getattr(key, '__name__', key)}", rule
                    )

    def watched(self, name, rule):
        self.registered.add(name)

        @functools.wraps(rule)
        def run(*arguments):
            result = rule(*arguments)
            self.exercised.add(name)
            return result

        return run

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self.exercised.update(getattr(node, "workeroutput", {}).get(_KEY, ()))

    def pytest_sessionfinish(self, session):
        config = session.config
        if hasattr(config, "workeroutput"):
            config.workeroutput[_KEY] = list(self.exercised)
            return
        option = config.option
        narrowed = (
            config.args_source != config.ArgsSource.TESTPATHS or option.keyword or option.markexpr
        )
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        partial = (
            narrowed or option.collectonly or session.exitstatus or "skipped" in reporter.stats
        )
        if not partial and (unused := self.registered - self.exercised):
            reporter.write_line(
                f"\nFAILED: no test uses these rules: {', '.join(sorted(unused))}", red=True
            )
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
