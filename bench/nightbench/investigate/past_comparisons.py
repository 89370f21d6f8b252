"""The comparisons in a history, with their causes, for the report. Nothing is built or measured here."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.errors import BadInput, RunFailure, failing_as
from nightbench.base.masking import mask_document
from nightbench.guard.runtime import Runtime
from nightbench.history import upgrade
from nightbench.history.access import fetch_records
from nightbench.history.index import Index
from nightbench.investigate.explaining import explain_runs, open_run
from nightbench.judge.causes.cases import has_causes, is_of_speed
from nightbench.judge.judging import Judge
from nightbench.model.bisection import Bisection
from nightbench.model.metrics import is_chosen
from nightbench.model.run import FORMAT, JudgedBy, RunStatus
from nightbench.model.series import RunInfo
from nightbench.model.verdict import Outcome, Verdict, with_mutes
from nightbench.report.page.comparisons import bisection_results, comparison_outline, comparison_results
from nightbench.report.verdicts import in_order, looks_of

# The newest are read in full, up to these limits. They keep the page small, and a remote history's requests few.
_MOST_READ, _MOST_VERDICTS, _MOST_EXPLAINED = 30, 5000, 10

Sides = tuple[RunInfo, RunInfo]  # the base and the head


def _bisection_file(head: str, runtime: Runtime) -> Path:
    return runtime.settings.results / head / "bisection.json"


def keep_bisection(found: Bisection, runtime: Runtime) -> None:
    """In the folder of its last comparison's head. `triage` keeps its own with their incidents."""
    if found.explanation and (path := _bisection_file(found.explanation.head, runtime)).parent.is_dir():
        with failing_as(RunFailure, f"write {path}"):
            files.write_json(path, mask_document({"format": FORMAT, **found.as_json()}))


def find_comparisons(index: Index) -> list[Sides]:
    """The newest first. Some runs of `compare` hold no verdicts, and are judged when they are shown."""
    runs = {run.id: run for run in index.runs() if run.id not in index.excluded}
    ended = {run for run in runs.values() if run.status is not RunStatus.RUNNING}
    compared = {run for run in ended if run.purpose == "compare" and run.group != run.id}
    heads = (run for run in reversed(runs.values()) if run.has_verdicts or run in compared)
    return [(runs[head.group], head) for head in heads if head.group in runs]


def describe_comparisons(found: list[Sides], cited: Collection[str], runtime: Runtime) -> list[object]:
    """Of a bisection's steps, only the last is kept. What an incident cites is read first."""
    kept = {
        head.id: (base, head)
        for base, head in found
        if head.purpose != "bisect" or head.id in cited or _bisection_file(head.id, runtime).exists()
    }
    described = {name: comparison_outline(*sides) for name, sides in kept.items()}
    wanted, room = sorted(kept, key=lambda name: name not in cited)[:_MOST_READ], _MOST_VERDICTS
    fetch_records([runtime.settings.results / run.folder for name in wanted for run in kept[name]], runtime)
    for name in wanted:
        if room > 0:
            try:
                described[name] |= _results(kept[name], runtime)
            except BadInput as error:
                runtime.console.warn(f"the report lacks the verdicts of the comparison {name}: {error}")
            room -= len(described[name].get("verdicts", ()))
    return list(described.values())


def _results(sides: Sides, runtime: Runtime) -> dict[str, Any]:
    base, head = (open_run(runtime.settings.results / run.folder, runtime) for run in sides)
    settings, judged = runtime.settings, head.run.request.judged or JudgedBy(min_change=0, metrics=[])
    verdicts = head.run.verdicts
    if not verdicts:
        judge = Judge(base.run, head.run, judged.min_change or settings.min_change)
        verdicts = [v for v in judge.verdicts() if not v.metric or is_chosen(v.metric, judged.metrics)]
    unfinished = {(case.suite, case.name) for case in head.run.cases if case.status.is_unfinished}
    verdicts = [v for v in verdicts if v.verdict is not Outcome.MISSING or (v.suite, v.case) not in unfinished]
    verdicts = with_mutes(verdicts, settings.mute)
    cases = [case for own in _worth_explaining(verdicts) for case in explain_runs(base, head, own, runtime).cases]
    results = comparison_results(base.run, head.run, verdicts, cases, settings.results_as_flag)
    path = _bisection_file(head.run.id, runtime)
    return results | (bisection_results(upgrade.read(Bisection, path)) if path.exists() else {})


def _worth_explaining(verdicts: Sequence[Verdict]) -> list[list[Verdict]]:
    """The worst first. A case's times have their causes in common, as do a kernel's facts."""
    groups: dict[object, list[Verdict]] = {}
    for verdict in in_order(verdicts):
        is_news = verdict.verdict in (Outcome.CHANGED, Outcome.REGRESSED, Outcome.IMPROVED) or looks_of(verdict)
        if is_news and has_causes(verdict):
            kind = None if is_of_speed(verdict) or verdict.exact else verdict.metric
            groups.setdefault((verdict.suite, verdict.case, kind), []).append(verdict)
    return list(groups.values())[:_MOST_EXPLAINED]
