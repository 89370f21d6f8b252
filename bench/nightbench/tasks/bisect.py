"""The `bisect` task."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any

from nightbench.base.errors import BadInput
from nightbench.tasks.options import Value
from nightbench.tasks.shared import Measuring, Metrics, MinChange

if TYPE_CHECKING:
    from nightbench.guard.runtime import Runtime
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Bisect(Measuring, Metrics, MinChange):
    """Find the first bad nightly or commit, and the package or default to blame.

    Example: bisect --env nightly-cpu --good 2026-12-01 --bad yesterday
    """

    good: Value = Value("A day, git:REF, run, env spec or interpreter that was fine.")
    bad: Value = Value("A later one of the same kind that is not.")

    def check(self, settings: Settings) -> None:
        if not (self.good and self.bad):
            raise BadInput("bisect needs --good and --bad: two days, or two git:REF, or two runs")


def bisect(options: Bisect, call: Call) -> object:
    from nightbench.base.files import read_json_object
    from nightbench.history.access import fetch_named
    from nightbench.investigate.bisection.candidates import list_candidates
    from nightbench.investigate.bisection.progress import Progress, save_state, state_file
    from nightbench.investigate.bisection.search import Bisection
    from nightbench.investigate.bisection.trials import Clock

    runtime, request = call.runtime, options.request()
    good, bad = (str(call.with_latest(word)) for word in (options.good, options.bad))
    fetch_named([good, bad], runtime)
    candidates = list_candidates(good, bad, request, runtime)
    first, *_, last = candidates
    path = state_file([first, last, request.as_asked(), *options.metric], runtime.settings.results)
    progress = Progress.of(read_json_object(path))
    if options.plan:
        steps = math.ceil(math.log2(len(candidates) - 1))
        lines = [f"{name}: {progress.marks[name]}" if name in progress.marks else name for name in candidates]
        below = ["swap the packages that differ", "set changed defaults back", "explain the difference"]
        return call.show_plan({f"build the two ends, then about {steps} of the others": lines, "then": below})
    if progress.target:
        runtime.console.say(f"going on from {path}, with {len(progress.marks)} candidates known")
    found = Bisection(candidates, progress, functools.partial(save_state, path), Clock(runtime)).run()
    _show(found, runtime)
    path.unlink()
    return found


def _show(found: dict[str, Any], runtime: Runtime) -> None:
    from nightbench.measure.source import git
    from nightbench.report.bisections import bisection_lines

    good, bad = (found[end].get("commit") for end in ("last_good", "first_bad"))
    subject = git(runtime, "log", "-1", "--format=%s", bad) if bad and bad != good else None
    runtime.console.line("\n".join(["", *bisection_lines(found, subject, runtime.settings.results_as_flag)]))
