"""A stored comparison, as the page shows it."""

from collections.abc import Mapping, Sequence
from typing import Any

from nightbench.history.entries import Summary
from nightbench.judge.judging import in_unit
from nightbench.judge.pairs import Pairs, Process
from nightbench.model.dates import moment
from nightbench.model.run import CaseRecord, Run
from nightbench.model.verdict import Verdict, differing_packages
from nightbench.report.explanations import case_title, remarks
from nightbench.report.page.cases import describe_verdict
from nightbench.report.page.packing import packed
from nightbench.report.verdicts import describe_packages, in_order, tally, title

_Paired = dict[tuple[str, str], dict[int, CaseRecord]]  # by suite and name, then by pair


def comparison_outline(base: Summary, head: Summary) -> dict[str, Any]:
    """All that the index knows of it."""
    sides = [{key: side[key] for key in ("id", "env", "variant", "branch", "sha", "hardware")} for side in (base, head)]
    return {"id": head["id"], "time": moment(head["started"]).timestamp(), "sides": sides}


def comparison_results(
    base: Run, head: Run, verdicts: Sequence[Verdict], explanations: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    sides = _paired(base), _paired(head)
    packages = differing_packages(*(run.environment.packages for run in (base, head)))
    return {
        "tally": tally(verdicts),
        "packages": describe_packages(packages),
        "peculiar": list(map(_peculiar, (base, head))),
        "verdicts": [
            describe_verdict(verdict)
            | {"title": title(verdict), "flags": list(verdict.flags.items()), "pairs": _pairs(verdict, *sides)}
            for verdict in in_order(verdicts)
        ],
        "causes": [
            {"title": case_title(case), "causes": [c["text"] for c in case["causes"]], "remarks": list(remarks(case))}
            for case in explanations
        ],
    }


def _peculiar(run: Run) -> str:
    """What its environment and its commit do not say of a side."""
    assignments = [f"--set {text}" for text in run.request.assignments or ()]
    return ", ".join(["with uncommitted changes"] * bool(run.source.dirty) + assignments)


def _paired(run: Run) -> _Paired:
    found: _Paired = {}
    for entry in run.cases:
        if entry.pair is not None and entry.status == "ok":
            found.setdefault((entry.suite, entry.name), {})[entry.pair] = entry
    return found


def _pairs(verdict: Verdict, *sides: _Paired) -> list[bytes]:
    """For each side, its level in every pair: as the verdict took it, without the time lost to other programs."""
    base, head = (_processes(verdict, side.get((verdict.suite, verdict.case), {})) for side in sides)
    both = sorted(base.keys() & head.keys())
    pairs = [found for n in both if (found := Pairs.of([[base[n]], [head[n]]], str(verdict.better), 0, 0))]
    return [packed(pair.levels[side] for pair in pairs) for side in (0, 1)]


def _processes(verdict: Verdict, entries: Mapping[int, CaseRecord]) -> dict[int, Process]:
    found = {}
    for pair, entry in entries.items():
        if (metric := entry.metrics.get(verdict.metric or "")) and metric.samples:
            found[pair] = in_unit(entry, str(verdict.metric), verdict.unit)
    return found
