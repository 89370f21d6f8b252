"""The comparisons in a history, with their causes, for the report. Nothing is built or measured here."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput
from nightbench.guard.runtime import Runtime
from nightbench.history.access import fetch_records
from nightbench.history.entries import Summary
from nightbench.history.index import Index
from nightbench.investigate.explaining import explain_runs, open_run
from nightbench.judge.causes.cases import CHANGED
from nightbench.judge.judging import Judge
from nightbench.model.run import RunStatus
from nightbench.report.page.comparisons import comparison_outline, comparison_results
from nightbench.report.verdicts import in_order

# The newest are read in full, up to these limits. They keep the page small, and a remote history's requests few.
_MOST_READ, _MOST_VERDICTS, _MOST_EXPLAINED = 30, 5000, 10

Sides = list[tuple[Path, Summary]]  # the base and the head


def find_comparisons(index: Index) -> list[Sides]:
    """The newest first."""
    runs = {run["id"]: (folder, run) for folder, run in index.runs() if run["id"] not in index.excluded}
    heads = (head for head in reversed(runs.values()) if _is_head(head[1]))
    return [[base, head] for head in heads if (base := runs.get(head[1]["group"] or ""))]


def _is_head(run: Summary) -> bool:
    """The first release stored the verdicts of a swap, but not those of `compare`."""
    is_second = run["purpose"] == "compare" and run["group"] != run["id"]
    return run["has_verdicts"] or (is_second and run["status"] in (RunStatus.OK, RunStatus.FAILED))


def describe_comparisons(found: list[Sides], cited: Collection[str], runtime: Runtime) -> list[dict[str, Any]]:
    """Of a bisection's steps, only those that an incident cites are kept. What is cited is read first."""
    kept = {head["id"]: sides for sides in found if (head := sides[1][1])["purpose"] != "bisect" or head["id"] in cited}
    described = {name: comparison_outline(base, head) for name, ((_, base), (_, head)) in kept.items()}
    wanted, room = sorted(kept, key=lambda name: name not in cited)[:_MOST_READ], _MOST_VERDICTS
    fetch_records([folder for name in wanted for folder, _ in kept[name]], runtime)
    for name in wanted:
        if room > 0:
            try:
                described[name] |= _results(kept[name], runtime)
            except BadInput as error:
                runtime.console.warn(f"the report lacks the verdicts of the comparison {name}: {error}")
            room -= len(described[name].get("verdicts", ()))
    return list(described.values())


def _results(sides: Sides, runtime: Runtime) -> dict[str, Any]:
    base, head = (open_run(folder, runtime) for folder, _ in sides)
    verdicts = head.run.verdicts or Judge(base.run, head.run, runtime.settings.min_change).verdicts()
    changed = [*dict.fromkeys((v.suite, v.case) for v in in_order(verdicts) if v.verdict in CHANGED)][:_MOST_EXPLAINED]
    explanation = explain_runs(base, head, [v for v in verdicts if (v.suite, v.case) in changed], runtime)
    return comparison_results(base.run, head.run, verdicts, explanation)
