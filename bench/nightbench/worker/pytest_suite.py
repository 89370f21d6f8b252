"""Lists the tests that use pytest-benchmark's fixture, or runs one of them."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Generator
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import pytest

from . import harness, protocol
from .harness import enter, mistake, never_ran
from .lazy import has_not_run
from .protocol import Problem, Skip

_MOST_ROUNDS = 2000  # a fast call gets a hundred thousand. So many of them, evenly spaced, give the same median


def run(places: dict[str, Any], paths: list[str], args: list[str], entry: Any = None, device: str = "cpu") -> Any:
    if missing := enter(places, paths):
        return missing
    # These outrank the project's `addopts`, which often switch the benchmarks off, and keep pytest out of its folder.
    ours = ["-p", "benchmark", "--benchmark-only", "--benchmark-enable", "--color=no"]
    ours += [f"--benchmark-storage=file://{places['scratch']}/storage", "-o", f"cache_dir={places['scratch']}/cache"]
    sys.argv = ["pytest"]
    if entry is None:
        collecting = [*ours, *args, "--collect-only", "--continue-on-collection-errors", "-q", *paths]
        return harness.listed(lambda: _list(collecting))
    harness.thaw()
    return _measure(entry["name"], device, [*ours, *args, entry["name"].partition("::")[0]])


class _Plugin:
    def __init__(self, wanted: str | None = None, device: str = "cpu") -> None:
        self.wanted, self.device, self.start = wanted, device, os.getcwd()
        self.entries: dict[str, dict[str, Any]] = {}
        self.fixtures: list[_Fixture] = []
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
        fixture = outcome.get_result() if fixturedef.argname == "benchmark" and not outcome.excinfo else None
        if hasattr(fixture, "_raw") and not any(fixture is known.theirs for known in self.fixtures):
            self.fixtures.append(_Fixture(fixture, self.device))

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)


class _Fixture:
    """Stands in for the two methods of pytest-benchmark's fixture that time a function and return its result."""

    def __init__(self, theirs: Any, device: str) -> None:
        self.theirs, self._raw, self._raw_pedantic = theirs, theirs._raw, theirs._raw_pedantic
        self.details: dict[str, Any] = {}
        theirs._timer = harness.waiting_for(device, theirs._timer)
        theirs._raw, theirs._raw_pedantic = self._time, self._time_pedantically

    def _time(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        work = functools.partial(function, *arguments, **keywords)
        if protocol.takes_turns():
            runner, stats = self.theirs._make_runner(function, arguments, keywords), self.theirs._make_stats(1)
            for seconds in harness.sample_in_turns(lambda n: runner(range(n)) / n, self.theirs._max_time, self.details):
                stats.update(seconds)
            result = _done(work())
        else:
            result = _done(self._raw(function, *arguments, **keywords))
        harness.record_evidence(work)
        return result

    def _time_pedantically(self, target: Any, **options: Any) -> Any:
        """Its own loop makes exactly the rounds that it asks for, and the turns come between them."""
        make_stats = self.theirs._make_stats

        def taking_turns(iterations: int) -> Any:
            def update(seconds: float) -> None:
                store(seconds)
                after_sample(seconds)

            stats = make_stats(iterations)
            store, stats.update = stats.update, update
            return stats

        self.theirs._make_stats = taking_turns
        with harness.turns_for_fixed_calls(self.details) as after_sample:
            result = _done(self._raw_pedantic(target, **options))
        _profile_a_round(target, **options)
        return result


def _profile_a_round(target: Any, args: Any, kwargs: Any, setup: Any, teardown: Any = None, **_: Any) -> None:
    made: list[tuple[Any, Any]] = []  # the arguments of the round that is not yet torn down

    def finish() -> None:
        if made and teardown:
            teardown(*made[0][0], **made[0][1])
        made.clear()

    def reset() -> None:
        finish()
        made.append((setup and setup()) or (args, kwargs or {}))

    harness.record_evidence(lambda: target(*made[0][0], **made[0][1]), reset)
    finish()


def _done(result: Any) -> Any:
    if has_not_run(result):
        pytest.fail(never_ran(type(result).__name__, "pytest-benchmark"))
    return result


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


def _measure(name: str, device: str, arguments: list[str]) -> dict[str, Any]:
    plugin = _Plugin(name, device)
    code = pytest.main(arguments, [plugin])
    for report in plugin.reports:
        if report.failed:
            if any(fixture.theirs.stats for fixture in plugin.fixtures):
                harness.disown_evidence()
            crash = getattr(report.longrepr, "reprcrash", None)
            raise Problem(crash.message[:2000] if crash else _cause(report.longreprtext))
        if report.skipped:
            raise Skip(report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is expected to fail")
    if not plugin.reports:
        raise Problem(f"pytest did not find this test again (exit code {code:d}). Its id must not change between runs")
    if not (timed := [fixture for fixture in plugin.fixtures if fixture.theirs.stats]):
        raise Problem("the test takes the `benchmark` fixture, and timed nothing with it")
    rounds, details = timed[0].theirs.stats.stats.data, timed[0].details
    step = 1 if "turns" in details else -(-len(rounds) // _MOST_ROUNDS)
    return {"details": {"rounds": rounds[::step], "sampled": details}}
