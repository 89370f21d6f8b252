"""The flags that choose which history a task judges."""

from __future__ import annotations

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, NoRuns, RunFailure
from nightbench.model.verdict import Outcome
from nightbench.tasks.options import Count, Repeated, Value
from nightbench.tasks.shared import MinChange, Results

if TYPE_CHECKING:
    from nightbench.guard.runtime import Runtime
    from nightbench.history.accepted import Accepted
    from nightbench.judge.night import Checked, Checker
    from nightbench.model.series import CaseHistory

_MOST_WARNINGS, _MOST_EXPLAINED = 20, 10
_LONGEST_LAST = 10  # that the runs which were kept for a smaller --last still serve
LEFT_OUT = "those of `compare` and `bisect` stay out, as do running, damaged and excluded ones"


class History(MinChange, Results):
    last: Count = Count("How many of each series' newest runs to judge (default: 1).")
    where: Repeated = Repeated("KEY=GLOB: only these series, by env, suite, case, metric, gpu, branch and more.")
    csv: Value = Value("Judge this file instead: columns series, run, value, better.")
    max_age: Value = Value("A series with no run this recent, such as 2d, is `missing` (default: only a warning).")

    @property
    def asks_for_a_branch(self) -> bool:
        return any(rule.startswith("branch=") for rule in self.where)


def judge(options: History, runtime: Runtime, whole: bool = True) -> tuple[Checker, list[Checked]]:
    """Unless `whole`, the histories hold only the runs that the verdicts need."""
    if options.csv:
        checker = _checker(_from_csv(Path(options.csv).expanduser()), None, options, runtime)
        checks = checker.check()
    else:
        checker, checks = _judge_store(options, runtime, whole)
    if not checks and options.where and not any(checker.chooses(history, None) for history in checker.silence.retired):
        raise BadInput(f"no series matches --where {' '.join(options.where)}")
    warnings = list(checker.warnings())
    for warning in warnings[:_MOST_WARNINGS]:
        runtime.console.warn(warning)
    if len(warnings) > _MOST_WARNINGS:
        runtime.console.warn(f"there are {len(warnings) - _MOST_WARNINGS} more such warnings; --where narrows them")
    return checker, checks


def judge_newest(options: History, runtime: Runtime) -> tuple[Checker, list[Checked]]:
    """For a task whose exit code is the answer, which must not pass for lack of verdicts."""
    checker, checks = judge(options, runtime, whole=False)
    if not checks and not checker.silence.retired:
        raise RunFailure("there is nothing to judge: no case has a metric whose better direction is known")
    return checker, checks


def with_causes(checks: list[Checked], checker: Checker, runtime: Runtime) -> list[Checked]:
    """Gives the worst regressions of each incident the first cause that their runs' evidence shows."""
    worst = (c for incident in checker.incidents(checks)[:_MOST_EXPLAINED] for c in incident.changes[:_MOST_EXPLAINED])
    if not (suspects := {id(c) for c in worst if c.verdict.verdict is Outcome.REGRESSED and not c.newest.ingested}):
        return checks
    from nightbench.investigate.explaining import with_cause

    return [
        dataclasses.replace(c, verdict=with_cause(c.verdict, c.before.folder, c.newest.folder, runtime))
        if id(c) in suspects and c.before
        else c
        for c in checks
    ]


def _from_csv(path: Path) -> list[CaseHistory]:
    from nightbench.formats.history_csv import read_history_csv
    from nightbench.judge.baseline import move_strays

    histories = read_history_csv(path)
    for history in histories:
        move_strays(history)
    return histories


def _judge_store(options: History, runtime: Runtime, whole: bool) -> tuple[Checker, list[Checked]]:
    from nightbench.history import accepted
    from nightbench.history.access import open_history
    from nightbench.judge.bookmark import Bookmark
    from nightbench.judge.histories import histories_from

    settings, place = runtime.settings, runtime.settings.remote_results or runtime.settings.results
    with open_history(runtime) as index:
        if not (heads := index.heads()):
            if index.runs():
                raise NoRuns(f"no run in {place} makes a history: {LEFT_OUT}. Run `bench` first")
            raise NoRuns(f"there are no runs in {place}. Give --results or --csv")
        rules = [settings.min_change, settings.default_branch, settings.mute]
        bookmark = Bookmark.of(heads, rules, [path.name for path in accepted.files_in(settings.results)])
        if not (whole or options.asks_for_a_branch or (options.last or 1) > _LONGEST_LAST):
            bookmark = bookmark.recalled(index.recall("bookmark"))
        in_project = not settings.remote_results and settings.results.is_relative_to(settings.root)
        histories = histories_from(index.digests(bookmark.wanted()), in_project, bookmark.since)
        checker = _checker(histories, accepted.load_accepted(settings.results), options, runtime)
        checks = checker.check()
        if not (whole or options.asks_for_a_branch):
            index.remember("bookmark", bookmark.after(checker))
    return checker, checks


def _checker(histories: list[CaseHistory], accepted: Accepted | None, options: History, runtime: Runtime) -> Checker:
    from nightbench.judge.night import Checker

    @functools.cache
    def commits_of(branch: str) -> set[str]:
        from nightbench.measure.source import git

        refs = (f"refs/{place}/{branch}" for place in ("heads", "remotes/origin"))
        return set((git(runtime, "rev-list", "--ignore-missing", *refs) or "").split())

    settings = runtime.settings
    return Checker(
        histories,
        options.last or 1,
        settings.min_change,
        options.where,
        settings.default_branch,
        accepted,
        settings.mute,
        settings.max_age,
        lambda sha, branch: sha in commits_of(branch),
    )
