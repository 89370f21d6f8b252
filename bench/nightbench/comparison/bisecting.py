"""`bisect`: the first bad nightly or commit, each candidate measured in pairs against the good end."""

import dataclasses
import math
import platform
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nightbench import files
from nightbench.analysis import search
from nightbench.analysis.verdict import Verdict
from nightbench.comparison.sides import Side, SideSpec, Workbench, measure_sides, parse_side, require_one_torch
from nightbench.comparison.worktrees import git, resolve_ref
from nightbench.envs.build import base_interpreter
from nightbench.envs.family import check_date_applies
from nightbench.envs.index import Index, nightly_date
from nightbench.envs.installer import InstallerError, installer_for, real_url
from nightbench.envs.nightlies import Channel, parse_day
from nightbench.errors import BadInput, EnvironmentFailure, IndexUnreachable, RunFailure, failing_as
from nightbench.plan import DEFAULT_ENV, BenchRequest
from nightbench.results import store
from nightbench.results.record import RunRecord, title_of
from nightbench.runtime import Runtime
from nightbench.specs.envspec import load_envspec

_FORMAT = 1


def list_candidates(good: str, bad: str, request: BenchRequest, runtime: Runtime) -> list[str]:
    """As sides, oldest first, with the two ends."""
    if good.startswith("git:") != bad.startswith("git:"):
        raise BadInput("--good and --bad must be two days, or two git:REF")
    if good.startswith("git:"):
        first, last = (resolve_ref(word.removeprefix("git:"), runtime) for word in (good, bad))
        between = git(runtime, "rev-list", "--reverse", "--first-parent", f"{first}..{last}")
        if not between or git(runtime, "merge-base", "--is-ancestor", first, last) is None:
            raise BadInput(f"{good} is not an ancestor of {bad}")
        return [f"git:{commit}" for commit in (first, *between.split())]
    try:
        start, end = (parse_day(word.removeprefix("date:")) for word in (good, bad))
    except BadInput:
        raise BadInput(f"--good and --bad take days such as 2026-12-01, or commits as git:{good}") from None
    if start >= end:
        raise BadInput(f"--good must be a day before --bad, and {start} is not before {end}")
    spec = None if request.python else load_envspec(request.env or DEFAULT_ENV, runtime.settings.root)
    check_date_applies(spec, start)
    assert spec and spec.torch and spec.torch.index_url
    config = installer_for(base_interpreter(spec, runtime), runtime, None).config
    index = Index(real_url(spec.torch.index_url, runtime.settings), config)
    builds = Channel(index, spec.file.python or platform.python_version()).builds("torch")
    days = {day for day in map(nightly_date, builds) if day and start < day < end}
    return [f"date:{day}" for day in (start, *sorted(days), end)]


@dataclass
class Progress:
    """Saved after every step, so that the same command goes on where it stopped."""

    path: Path
    target: dict[str, Any] | None = None  # the verdict between the two ends that is being traced
    only: str = ""
    marks: dict[str, str] = field(default_factory=dict)
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def load(cls, candidates: list[str], request: BenchRequest, results: Path) -> "Progress":
        name = files.short_digest([candidates[0], candidates[-1], dataclasses.asdict(request)])
        path = results / ".bisections" / f"{name}.json"
        saved = files.read_json_object(path) or {}
        progress = cls(path, **saved["progress"]) if saved.get("format") == _FORMAT else cls(path)
        # What did not install is tried again: the cause may have been this machine's.
        progress.marks = {name: mark for name, mark in progress.marks.items() if mark != "skipped"}
        return progress

    def save(self) -> None:
        with failing_as(RunFailure, f"write {self.path}"):
            store.make_results_folder(self.path.parents[1])
            self.path.parent.mkdir(exist_ok=True)
            files.write_json(
                self.path, {"format": _FORMAT, "progress": {k: v for k, v in vars(self).items() if k != "path"}}
            )

    def step(self, name: str) -> dict[str, Any]:
        return {"side": name, **self.steps[name]}

    def note(self, name: str, mark: str, reason: str, run: RunRecord | None = None) -> None:
        environment = run["environment"] if run else {"packages": {}, "torch": None}
        commit = (environment["torch"] or {}).get("git_version")
        self.marks[name] = mark
        self.steps[name] = {
            "reason": reason,
            "run": run and run["id"],
            "packages": environment["packages"],
            "torch_commit": commit,
        }


@dataclass
class Bisection:
    candidates: list[str]
    request: BenchRequest
    progress: Progress
    runtime: Runtime

    def run(self) -> None:
        progress, console = self.progress, self.runtime.console
        if progress.target:
            console.say(f"going on from {progress.path}, with {len(progress.marks)} candidates known")
        self._workbench = Workbench(self._spec(self.candidates[-1]), self.runtime)
        good = self._workbench.build(self._spec(self.candidates[0]))
        if not progress.target:
            self._measure_ends(good)
        while name := search.next_candidate(self.candidates, progress.marks):
            self._try(name, good)
            progress.save()
            console.line(f"{name} is {progress.marks[name]}: {progress.steps[name]['reason']}")

    def _spec(self, name: str) -> SideSpec:
        return parse_side(name, self.request, self.runtime)

    def _build(self, name: str, good: Side) -> Side:
        side = self._workbench.build(self._spec(name))
        if name.startswith("git:"):
            require_one_torch(good, side)
        return side

    def _measure_ends(self, good: Side) -> None:
        verdicts, runs = measure_sides(good, self._build(self.candidates[-1], good), "bisect")
        worked = {(case["suite"], case["name"]) for case in runs[0]["cases"] if case["status"] == "ok"}
        broken = [v for v in verdicts if v.verdict in ("failed", "missing") and (v.suite, v.case) in worked]
        slower = sorted((v for v in verdicts if v.verdict == "regressed"), key=_clarity, reverse=True)
        if not (found := broken or slower):
            said = "; ".join(f"{v.case}: {v.verdict} ({v.reason})" for v in verdicts[:3]) or "no case ran"
            raise RunFailure(
                f"{self.candidates[-1]} is not worse than {self.candidates[0]}, so there is nothing to find: {said}"
            )
        cases = runs[0]["cases"]
        index = next(
            i for i, case in enumerate(cases) if (case["suite"], case["name"]) == (found[0].suite, found[0].case)
        )
        self.progress.target, self.progress.only = (
            found[0].as_json(),
            title_of(cases[cases[index].get("part_of", index)]),
        )
        self.progress.note(self.candidates[0], "good", "the good end", runs[0])
        self.progress.note(self.candidates[-1], "bad", found[0].reason, runs[1])
        self.progress.save()
        self.runtime.console.line(f"Tracing {found[0].case}, {found[0].metric or 'its failure'}: {found[0].reason}")

    def _try(self, name: str, good: Side) -> None:
        assert self.progress.target
        target = Verdict(**self.progress.target)
        try:
            side = self._build(name, good)
        except EnvironmentFailure as failure:
            if (isinstance(failure, InstallerError) and failure.transient) or isinstance(failure, IndexUnreachable):
                raise
            self.progress.note(name, "skipped", str(failure).partition("\n")[0])
            return

        def is_clear(verdicts: list[Verdict]) -> bool:
            own = _about(target, verdicts)
            return target.verdict != "regressed" or own is None or _mark(own, target)[1]

        verdicts, runs = measure_sides(self._narrowed(good), self._narrowed(side), "bisect", is_clear)
        if target.verdict != "regressed":
            own = next(
                (
                    v
                    for v in verdicts
                    if (v.suite, v.case, v.metric, v.verdict)
                    == (target.suite, target.case, target.metric, target.verdict)
                ),
                None,
            )
            self.progress.note(name, "bad" if own else "good", own.reason if own else "it works", runs[1])
        elif (own := _about(target, verdicts)) is None or own.head is None:
            self.progress.note(name, "skipped", "the case does not run there", runs[1])
        else:
            mark, is_sure = _mark(own, target)
            reason = f"{own.head:.4g} against {own.base:.4g} {own.unit}" + (
                "" if is_sure else "; a guess, as the budget was spent"
            )
            self.progress.note(name, mark, reason, runs[1])

    def _narrowed(self, side: Side) -> Side:
        """Only the traced case is measured, after its baseline if it has one."""
        traced = next(case for case in side.plan.cases if case.title == self.progress.only)
        cases = [c for c in side.plan.cases if c is traced or c.params == traced.workload.baseline_of(traced)]
        return dataclasses.replace(side, plan=dataclasses.replace(side.plan, cases=cases))


def _about(target: Verdict, verdicts: list[Verdict]) -> Verdict | None:
    return next(
        (v for v in verdicts if (v.suite, v.case, v.metric) == (target.suite, target.case, target.metric)), None
    )


def _clarity(verdict: Verdict) -> float:
    return min(abs(math.log(end)) for end in verdict.interval) if verdict.interval else math.inf


def _mark(measured: Verdict, target: Verdict) -> tuple[str, bool]:
    """Nearer to which end, and whether the interval rules the other out."""
    if not (measured.ratio and target.ratio):
        assert measured.head is not None and target.base is not None and target.head is not None
        is_bad = abs(measured.head - target.head) < abs(measured.head - target.base)
        return "bad" if is_bad else "good", measured.verdict != "inconclusive"
    share = math.log(measured.ratio) / math.log(target.ratio)
    ends = sorted(math.log(end) / math.log(target.ratio) for end in measured.interval or ())
    return ("bad", bool(ends) and ends[0] > 0) if share > 0.5 else ("good", bool(ends) and ends[1] < 1)
