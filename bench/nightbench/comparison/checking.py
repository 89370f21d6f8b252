"""`check`: picks each series' newest runs and its baseline, and has them judged."""

import dataclasses
import fnmatch
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nightbench.analysis import shifts
from nightbench.analysis.history import costs_of, judge_history, rebased
from nightbench.analysis.verdict import Verdict, differing_packages
from nightbench.errors import BadInput, suggest
from nightbench.results.accepted import Accepted
from nightbench.results.record import FAILED_STATUSES, UNFINISHED_STATUSES, comes_and_goes
from nightbench.results.series import CaseHistory, Point, RunInfo, Setting, all_runs, default_branch, is_mainline
from nightbench.specs.documents import as_text

_KEYS = ("repo", "env", "variant", "hardware", "gpu", "suite", "case", "metric", "series", "branch")


@dataclass(frozen=True)
class Checked:
    verdict: Verdict
    history: CaseHistory
    newest: RunInfo
    before: RunInfo | None = None  # the last run before the change
    acceptance: dict[str, Any] | None = None  # what `--accept` would store


def _told_apart(checks: list[Checked]) -> list[Checked]:
    """`--set` makes another series under the same name. Its verdicts get the parameters in which it differs."""
    namesakes: dict[tuple[Setting, str], set[CaseHistory]] = {}
    for checked in checks:
        namesakes.setdefault((checked.history.setting, checked.history.title), set()).add(checked.history)

    def marked(checked: Checked) -> Checked:
        others = namesakes[checked.history.setting, checked.history.title]
        own = {k: v for k, v in checked.history.params.items() if any(other.params.get(k) != v for other in others)}
        return dataclasses.replace(checked, verdict=dataclasses.replace(checked.verdict, differs_in=own))

    return list(map(marked, checks))


@dataclass
class Checker:
    histories: list[CaseHistory]
    last: int
    min_change: float
    where: Sequence[str] = ()
    branch: str | None = None
    accepted: Accepted | None = None  # none for a CSV, which has nowhere to keep them
    runs: list[RunInfo] = field(init=False)  # oldest first
    _rules: dict[str, list[str]] = field(default_factory=dict)
    _lanes: dict[tuple[str, str | None], list[RunInfo]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        known = {*_KEYS, *(key for history in self.histories for key in history.params)}
        for key, equals, pattern in (rule.partition("=") for rule in self.where):
            if not equals or key not in known:
                raise BadInput(f"--where takes KEY=GLOB, and '{key}' is no key. {suggest(key, known)}")
            self._rules.setdefault(key, []).append(pattern)
        self.runs = all_runs(self.histories)
        self.branch = default_branch(self.runs, self.branch)
        for run in self.runs:
            self._lanes.setdefault((run.lane, self._line(run)), []).append(run)
        self._titles = {(h.setting, h.title, p.run) for h in self.histories for p in h.points[-self.last - 1 :]}

    def _line(self, run: RunInfo) -> str | None:
        """None for the default branch, which alone makes baselines."""
        return None if is_mainline(run, self.branch) else f"{run.branch or 'HEAD'}{' (dirty)' * run.dirty}"

    def _fits(self, facts: dict[str, Any]) -> bool:
        texts = {key: as_text(value) for key, value in facts.items() if key in self._rules}
        return all(any(text == p or fnmatch.fnmatch(text, p) for p in self._rules[key]) for key, text in texts.items())

    def chooses(self, history: CaseHistory, metric: str | None) -> bool:
        facts = dict.fromkeys(self._rules.keys() - {"branch"}, "") | history.params | history.setting._asdict()
        facts |= {"gpu": history.setting.hardware, "suite": history.suite, "case": history.name, "metric": metric}
        if "series" in self._rules:
            facts["series"] = history.series(metric)
        return self._fits({key: value for key, value in facts.items() if key != "metric" or metric})

    def check(self) -> list[Checked]:
        found = [checked for history in self.histories for checked in self._check_case(history)]
        return _told_apart([checked for checked in found if self.chooses(checked.history, checked.verdict.metric)])

    def _check_case(self, history: CaseHistory) -> Iterator[Checked]:
        lines: dict[str | None, list[Point]] = {}
        for point in history.points:
            if point.status not in UNFINISHED_STATUSES:
                lines.setdefault(self._line(point.run), []).append(point)
        mainline = lines.pop(None, [])
        if mainline and self._fits({"branch": self.branch}):
            yield from self._check_line(history, None, mainline[: -self.last], mainline[-self.last :])
        for line, points in lines.items():
            newest = points[-1].run
            # Unless it is asked for, a branch is of interest until the default branch has run again.
            is_current = "branch" in self._rules or not mainline or newest.started > mainline[-1].run.started
            if is_current and self._fits({"branch": newest.branch}):
                earlier = [point for point in mainline if point.run.started < newest.started]
                yield from self._check_line(history, line, earlier, points[-self.last :])

    def _check_line(
        self, history: CaseHistory, line: str | None, earlier: list[Point], new: list[Point]
    ) -> Iterator[Checked]:
        newest, previous = new[-1], [*earlier[-1:], *new[:-1]]
        lane = self._lanes[newest.run.lane, line]
        seen = {point.run for point in history.points[-2 * self.last :]}
        if self.accepted is not None and lane[-1] is not newest.run and lane[-1] not in seen:
            # Gone, unless it goes on as a new series, with other parameters or another version of the workload.
            goes_on = (history.setting, history.title, lane[-1]) in self._titles
            if newest.status == "ok" and newest.run in lane[-self.last - 1 :] and not goes_on:
                yield self._news(history, line, None, "missing", "the case is gone", newest.run, lane[-1])
            return
        good = next((point for point in reversed(previous) if point.status == "ok"), None)
        if newest.status in FAILED_STATUSES:
            is_news = good or not earlier
            reason = (
                f"{newest.status if is_news else 'it still fails'}: {(newest.error or '').partition(chr(10))[0][:200]}"
            )
            yield self._news(
                history, line, None, "failed" if is_news else "inconclusive", reason, good and good.run, newest.run
            )
        elif newest.status == "skipped" and good:
            yield self._news(history, line, None, "missing", f"it is now skipped: {newest.error}", good.run, newest.run)
        elif newest.status == "ok":
            for metric in (name for name, about in history.metrics.items() if about["better"]):
                if metric in newest.values:
                    yield self._check_metric(history, line, metric, earlier, new)
                elif good and metric in good.values and not comes_and_goes(metric):
                    yield self._news(history, line, metric, "missing", "the metric is gone", good.run, newest.run)

    def _blank(self, history: CaseHistory, line: str | None, metric: str | None) -> Verdict:
        series = history.series(metric) + (f" @ {line}" if line else "")
        return Verdict(series, history.suite, history.name, metric, "", "")

    def _news(
        self,
        history: CaseHistory,
        line: str | None,
        metric: str | None,
        word: str,
        reason: str,
        before: RunInfo | None,
        newest: RunInfo,
    ) -> Checked:
        verdict = self._blank(history, line, metric)
        acceptance = {"kind": "news", "run": newest.started}
        if acceptance in (self.accepted or {}).get(verdict.series, []):
            word, reason = "inconclusive", f"accepted: {reason}"
        packages = differing_packages(before.packages, newest.packages) if before else {}
        since = None if word == "inconclusive" else newest.id
        verdict = dataclasses.replace(verdict, verdict=word, reason=reason, since=since, packages=packages)
        return Checked(verdict, history, newest, before, acceptance if since else None)

    def _check_metric(
        self, history: CaseHistory, line: str | None, metric: str, earlier: list[Point], new: list[Point]
    ) -> Checked:
        about, verdict = history.metrics[metric], self._blank(history, line, metric)
        acceptances = [
            entry for name in {history.series(metric), verdict.series} for entry in (self.accepted or {}).get(name, [])
        ]
        floor = max((entry["run"] for entry in acceptances if entry["kind"] == "drift"), default="")
        usable = [
            p for p in earlier[-4 * shifts.WINDOW :] if metric in p.values and not p.flags and p.run.started >= floor
        ]
        measured = [point for point in new if metric in point.values]
        judged = [point for point in measured if not point.flags] or measured
        points = [*usable[-shifts.WINDOW :], *judged]
        values = [point.values[metric] for point in points]
        costs = costs_of(values, about["better"])
        for began in sorted(entry["run"] for entry in acceptances if entry["kind"] == "shift"):
            costs = rebased(costs, sum(point.run.started < began for point in points))
        persistent = self.accepted is not None and line is None
        result = judge_history(costs, len(judged), about.get("min_change", self.min_change), persistent)
        start = result.start or len(points) - len(judged)
        verdict = dataclasses.replace(
            verdict,
            unit=about["unit"],
            better=about["better"],
            base=statistics.median(values[max(0, start - 5) : start]) if start else None,
            head=statistics.median(values[-len(judged) :]),
            flags=judged[-1].flags,
        ).found(result.finding, has_ratio=min(values) > 0)
        if acceptances and verdict.ratio and verdict.head:
            verdict = dataclasses.replace(verdict, base=verdict.head / verdict.ratio)  # the level that was accepted
        left_out = sum(metric in point.values for point in history.points[-shifts.WINDOW :]) - len(points)
        if result.finding.change is None and left_out > 0:
            verdict = verdict.held_back(f"{verdict.reason}; flagged, dirty or of another branch: {left_out} more")
        if result.start is None:
            return Checked(verdict, history, new[-1].run)
        before, first = points[start - 1].run, points[start].run
        packages = differing_packages(before.packages, (new[-1].run if result.gradual else first).packages)
        verdict = dataclasses.replace(verdict, since=first.id, packages=packages)
        if verdict.verdict == "regressed" and verdict.flags and start >= len(points) - len(judged):
            verdict = verdict.held_back(f"it looks worse, but the run was flagged ({', '.join(verdict.flags)})")
        # After a drift, the baseline starts anew with the last few runs.
        kind, run = ("drift", points[-shifts.FEWEST_RUNS - len(judged)].run) if result.gradual else ("shift", first)
        acceptance = {"kind": kind, "run": run.started} if verdict.verdict == "regressed" else None
        return Checked(verdict, history, new[-1].run, before, acceptance)
