"""`check`: has every series judged, on the default branch and on each other branch that is current."""

import dataclasses
import fnmatch
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nightbench.base.errors import BadInput, suggest
from nightbench.history.accepted import Accepted
from nightbench.judge.branches import FUTURE, OnBranch, assign_lines
from nightbench.judge.cases import check_case
from nightbench.judge.checked import Checked as Checked
from nightbench.judge.incidents import Incident, find_incidents
from nightbench.judge.shifts import LabelledShift, Line, shifts_of
from nightbench.judge.silence import RETIRED, Silence, describe_age, retirement
from nightbench.model.digest import FINISHED_EARLIER, LARGEST_VALUE
from nightbench.model.series import CaseHistory, Point, RunInfo, Setting, all_runs
from nightbench.model.verdict import Outcome
from nightbench.specs.documents import as_text

_KEYS = ("repo", "env", "variant", "hardware", "gpu", "suite", "case", "metric", "series", "branch")
_MOST_NAMED = 3
_DID_NOT_RUN = ("pending", "interrupted", FINISHED_EARLIER)


class Environment(NamedTuple):
    setting: Setting
    newest: RunInfo  # on the default branch
    overdue: bool


@dataclass
class Checker:
    histories: list[CaseHistory]
    last: int
    min_change: float
    where: Sequence[str] = ()
    branch: str | None = None  # the default branch
    accepted: Accepted | None = None  # none for a CSV, which has nowhere to keep them
    mute: Sequence[str] = ()
    max_age: float | None = None
    on_branch: OnBranch = lambda sha, branch: False
    runs: list[RunInfo] = field(init=False)  # oldest first
    judged: list[Checked] = field(init=False, default_factory=list)  # all that `check` judged, whatever `where` says
    _rules: dict[str, list[str]] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        known = {*_KEYS, *(key for history in self.histories for key in history.params)}
        for key, equals, pattern in (rule.partition("=") for rule in self.where):
            if not equals or key not in known:
                raise BadInput(f"--where takes KEY=GLOB, and '{key}' is no key. {suggest(key, known)}")
            self._rules.setdefault(key, []).append(pattern)
        self.runs = all_runs(self.histories)
        self._defaults = assign_lines(self.runs, self.branch, self.on_branch)
        self.branch = self._defaults[self.runs[-1].setting.repo] if self.runs else self.branch
        self.silence = Silence([run for run in self.runs if run.line != FUTURE], self.max_age)

    def _fits(self, facts: dict[str, Any]) -> bool:
        texts = {key: as_text(value) for key, value in facts.items() if key in self._rules}
        return all(any(text == p or fnmatch.fnmatch(text, p) for p in self._rules[key]) for key, text in texts.items())

    def chooses(self, history: CaseHistory, metric: str | None) -> bool:
        if not self._rules:
            return True
        facts = dict.fromkeys(self._rules.keys() - {"branch"}, "") | history.params | history.setting._asdict()
        facts |= {"gpu": history.setting.hardware, "suite": history.suite, "case": history.name, "metric": metric}
        if "series" in self._rules:
            facts["series"] = history.series(metric)
        return self._fits({key: value for key, value in facts.items() if key != "metric" or metric})

    def check(self) -> list[Checked]:
        self.judged = [checked for history in self.histories for checked in self._check_history(history)]
        chosen = [checked for checked in self.judged if self.chooses(checked.history, checked.verdict.metric)]
        namesakes: dict[tuple[Setting, str], set[CaseHistory]] = {}
        for history in (checked.history for checked in chosen):
            namesakes.setdefault((history.setting, history.title), set()).add(history)
        return [self._marked(c, namesakes[c.history.setting, c.history.title]) for c in chosen]

    def incidents(self, checks: Sequence[Checked]) -> list[Incident]:
        """Of these checks, whose verdicts may have been changed since, as by measuring again."""
        return find_incidents(checks, self.judged)

    def shifts(self, history: CaseHistory, metric: str) -> list[LabelledShift]:
        return shifts_of(history, metric, self.min_change)

    def environments(self) -> list[Environment]:
        newest = {run.setting: run for run in self.runs if run.line is None}
        overdue = set(self.silence.overdue.values())
        return [Environment(setting, run, run in overdue) for setting, run in newest.items()]

    def overdue(self) -> dict[CaseHistory, RunInfo]:
        """The chosen cases whose newest run is too old, with that run."""
        return {history: run for history, run in self.silence.overdue.items() if self.chooses(history, None)}

    def retirements(self) -> dict[str, dict[str, Any]]:
        return {history.series(None) + RETIRED: retirement(run) for history, run in self.overdue().items()}

    def warnings(self) -> Iterator[str]:
        for run in (run for run in self.runs if run.line == FUTURE):
            yield (
                f"the run {run.id} is dated {run.started[:16]}, in the future, so it is in no baseline. "
                "Mend that machine's clock; `exclude` removes the run from the history"
            )
        for history in self.histories:
            for (run, metric), value in history.strays.items():
                if not abs(value) < LARGEST_VALUE:
                    yield f"'{metric}' of {history.title} in the run {run.id} is left out: no usable number"
        late: dict[tuple[Setting, RunInfo], list[str]] = {}
        for history, run in self.overdue().items():
            late.setdefault((history.setting, run), []).append(history.title)
        for (setting, run), titles in late.items():
            more = f" and {len(titles) - _MOST_NAMED} more" * (len(titles) > _MOST_NAMED)
            yield (
                f"overdue: {', '.join(titles[:_MOST_NAMED])}{more} ({setting}) last ran on {run.started[:10]}, "
                f"{describe_age(time.time() - run.time)} ago. `check --accept` retires what is no longer run"
            )

    def _marked(self, checked: Checked, namesakes: set[CaseHistory]) -> Checked:
        """`--set` makes another series under the same name. Its verdicts get the parameters in which it differs."""
        own = {k: v for k, v in checked.history.params.items() if any(other.params.get(k) != v for other in namesakes)}
        muted = checked.verdict.matches(self.mute) if self.mute else False
        if not (own or self.mute):
            return checked
        older = (self._marked(found, namesakes) for found in checked.older)
        verdict = dataclasses.replace(checked.verdict, differs_in=own, muted=muted)
        return dataclasses.replace(checked, verdict=verdict, older=tuple(c for c in older if not c.verdict.muted))

    def _check_history(self, history: CaseHistory) -> Iterator[Checked]:
        lines: dict[str | None, list[Point]] = {}
        for point in history.points:
            lines.setdefault(point.run.line, []).append(point)
        mainline = lines.pop(None, [])
        if mainline and self._fits({"branch": self._defaults[mainline[-1].run.setting.repo]}):
            yield from self._check_line(history, None, mainline, [])
        for name, points in lines.items():
            newest = points[-1].run
            # Unless it is asked for, a branch is of interest until the default branch has run again.
            is_current = "branch" in self._rules or not mainline or newest.time > mainline[-1].run.time
            if is_current and self._fits({"branch": newest.branch}):
                checks = self._check_line(history, name, points, mainline)
                # A wrong date must not hide a regression. All else of such a run is unsure.
                yield from (
                    c for c in checks if name != FUTURE or c.verdict.verdict is Outcome.REGRESSED or not mainline
                )

    def _check_line(
        self, history: CaseHistory, name: str | None, own: list[Point], baseline: list[Point]
    ) -> list[Checked]:
        ran = [point for point in own if point.status not in _DID_NOT_RUN]
        line = Line(history, name, ran, baseline, self.accepted)
        return self.silence.amend(line, own, check_case(line, self.last, self.min_change))
