"""Lists the tests that use pytest-benchmark's fixture, or runs one of them."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Generator
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import pytest

from .harness import enter, mistake, never_ran
from .lazy import has_not_run
from .protocol import Problem, Skip

_MOST_ROUNDS = 2000  # a fast call gets a hundred thousand. So many of them, evenly spaced, give the same median


def run(places: dict[str, Any], paths: list[str], args: list[str], entry: dict[str, Any] | None = None) -> Any:
    if missing := enter(places, paths):
        return missing
    # These outrank the project's `addopts`, which often switch the benchmarks off, and keep pytest out of its folder.
    ours = ["-p", "benchmark", "--benchmark-only", "--benchmark-enable", "--color=no"]
    ours += [f"--benchmark-storage=file://{places['scratch']}/storage", "-o", f"cache_dir={places['scratch']}/cache"]
    sys.argv = ["pytest"]
    if entry is None:
        return _list([*ours, *args, "--collect-only", "--continue-on-collection-errors", "-q", *paths])
    return _measure(entry["name"], [*ours, *args, entry["name"].partition("::")[0]])


class _Plugin:
    def __init__(self, wanted: str | None = None) -> None:
        self.wanted, self.start = wanted, os.getcwd()
        self.entries: dict[str, dict[str, Any]] = {}
        self.fixtures: list[Any] = []
        self.reports: list[Any] = []

    def _name(self, node: Any) -> str:
        """The node's id, with its path from `cwd` rather than from where pytest takes its root to be."""
        return "".join([os.path.relpath(node.path, self.start), *node.nodeid.partition("::")[1:]])

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: Any, args: list[str]) -> Generator[None, Any, None]:
        """xdist switches the timing off, and coverage would be timed with the code."""
        options = early_config.known_args_namespace
        args += [flag for name, flag in (("numprocesses", "-n0"), ("no_cov", "--no-cov")) if hasattr(options, name)]
        yield

    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self, collector: Any) -> Generator[None, Any, None]:
        if (report := (yield).get_result()).failed:
            name, output = self._name(collector), report.longreprtext
            error = f"pytest cannot collect it: {_cause(output)}"
            self.entries[name] = {"name": name, "error": error, "output": output}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        benchmarks = {self._name(item): item for item in items if "benchmark" in getattr(item, "fixturenames", ())}
        self.entries |= {name: {"name": name} for name in benchmarks}
        items[:] = [item for name, item in benchmarks.items() if name == self.wanted]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, Any, None]:
        """A project may wrap the fixture in one of its own, of the same name."""
        outcome = yield
        if fixturedef.argname == "benchmark" and not outcome.excinfo:
            self.fixtures.append(fixture := outcome.get_result())
            for name in ("_raw", "_raw_pedantic"):  # each times a function, and returns its result
                if hasattr(fixture, name):
                    setattr(fixture, name, _refusing_lazy_results(getattr(fixture, name)))

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)


def _refusing_lazy_results(measure: Any) -> Any:
    def checked(*arguments: Any, **keywords: Any) -> Any:
        if has_not_run(result := measure(*arguments, **keywords)):
            pytest.fail(never_ran(type(result).__name__, "pytest-benchmark"))
        return result

    return checked


def _cause(output: str) -> str:
    lines = [line for line in output.splitlines() if line.strip()]
    marked = [line[1:].strip() for line in lines if line.startswith("E ")]
    errors = [line for line in marked + lines if "Error" in line.partition(":")[0] or "error:" in line]
    return (errors or marked or lines[-1:] or ["no reason given"])[0][:1000]


def _list(arguments: list[str]) -> list[dict[str, Any]]:
    plugin, output = _Plugin(), io.StringIO()
    with redirect_stderr(output), redirect_stdout(output):
        code = pytest.main(arguments, [plugin])
    if plugin.entries:
        return list(plugin.entries.values())
    if code == pytest.ExitCode.NO_TESTS_COLLECTED:
        return mistake("pytest found no test that uses the `benchmark` fixture. Name their files in `benchmarks`")
    return [{"name": "", "error": f"pytest did not start: {_cause(output.getvalue())}", "output": output.getvalue()}]


def _measure(name: str, arguments: list[str]) -> dict[str, Any]:
    plugin = _Plugin(name)
    code = pytest.main(arguments, [plugin])
    for report in plugin.reports:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            raise Problem(crash.message[:2000] if crash else _cause(report.longreprtext))
        if report.skipped:
            raise Skip(report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is expected to fail")
    if not plugin.reports:
        raise Problem(f"pytest did not find this test again (exit code {code:d}). Its id must not change between runs")
    if not (timed := [fixture.stats for fixture in plugin.fixtures if getattr(fixture, "stats", None)]):
        raise Problem("the test takes the `benchmark` fixture, and timed nothing with it")
    rounds = timed[0].stats.data
    return {"details": {"rounds": rounds[:: -(-len(rounds) // _MOST_ROUNDS)]}}
