"""The comparisons in a history, with their causes, for the report. Nothing is built or measured here."""

from collections.abc import Collection
from typing import Any

from nightbench.base.errors import BadInput
from nightbench.guard.runtime import Runtime
from nightbench.history.access import fetch_records
from nightbench.history.index import Index
from nightbench.investigate.explaining import explain_runs, open_run
from nightbench.judge.causes.cases import CHANGED
from nightbench.judge.judging import Judge
from nightbench.model.run import RunStatus
from nightbench.model.series import RunInfo
from nightbench.report.page.comparisons import comparison_outline, comparison_results
from nightbench.report.verdicts import in_order

# The newest are read in full, up to these limits. They keep the page small, and a remote history's requests few.
_MOST_READ, _MOST_VERDICTS, _MOST_EXPLAINED = 30, 5000, 10

Sides = tuple[RunInfo, RunInfo]  # the base and the head


def find_comparisons(index: Index) -> list[Sides]:
    """The newest first. Some runs of `compare` hold no verdicts, and are judged when they are shown."""
    runs = {run.id: run for run in index.runs() if run.id not in index.excluded}
    ended = {run for run in runs.values() if run.status in (RunStatus.OK, RunStatus.FAILED)}
    compared = {run for run in ended if run.purpose == "compare" and run.group != run.id}
    heads = (run for run in reversed(runs.values()) if run.has_verdicts or run in compared)
    return [(runs[head.group], head) for head in heads if head.group in runs]


def describe_comparisons(found: list[Sides], cited: Collection[str], runtime: Runtime) -> list[object]:
    """Of a bisection's steps, only those that an incident cites are kept. What is cited is read first."""
    kept = {head.id: (base, head) for base, head in found if head.purpose != "bisect" or head.id in cited}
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
    verdicts = head.run.verdicts or Judge(base.run, head.run, runtime.settings.min_change).verdicts()
    changed = [*dict.fromkeys((v.suite, v.case) for v in in_order(verdicts) if v.verdict in CHANGED)][:_MOST_EXPLAINED]
    explanation = explain_runs(base, head, [v for v in verdicts if (v.suite, v.case) in changed], runtime)
    return comparison_results(base.run, head.run, verdicts, explanation)
