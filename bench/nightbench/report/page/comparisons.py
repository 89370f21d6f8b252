"""A stored comparison, as the page shows it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from nightbench.judge.pairs import Pairs, Process
from nightbench.model.bisection import Explanation
from nightbench.model.run import CaseRecord, Run, Status
from nightbench.model.series import RunInfo
from nightbench.model.verdict import Verdict, differing_packages
from nightbench.report.explanations import remarks
from nightbench.report.page.cases import describe_verdict
from nightbench.report.page.details import packed
from nightbench.report.verdicts import describe_packages, in_order, tally, title


def comparison_outline(base: RunInfo, head: RunInfo) -> dict[str, Any]:
    """All that the index knows of it."""
    sides = [
        {key: getattr(side, key) for key in ("id", "env", "variant", "branch", "sha", "hardware")}
        for side in (base, head)
    ]
    return {"id": head.id, "time": head.time, "sides": sides}


def comparison_results(base: Run, head: Run, verdicts: Sequence[Verdict], found: Explanation) -> dict[str, Any]:
    sides = _by_case(base), _by_case(head)
    return {
        "tally": tally(verdicts),
        "packages": describe_packages(differing_packages(base.environment.packages, head.environment.packages)),
        "peculiar": [_peculiar(base), _peculiar(head)],
        "verdicts": [
            describe_verdict(verdict)
            | {"title": title(verdict), "flags": list(verdict.flags.items()), "pairs": _pairs(verdict, *sides)}
            for verdict in in_order(verdicts)
        ],
        "causes": [
            {"title": case.title, "causes": [cause.text for cause in case.causes], "remarks": list(remarks(case))}
            for case in found.cases
        ],
    }


def _peculiar(run: Run) -> str:
    """What its environment and its commit do not say of a side."""
    assignments = [f"--set {text}" for text in run.request.assignments]
    return ", ".join(["with uncommitted changes", *assignments] if run.source.dirty else assignments)


def _by_case(run: Run) -> dict[tuple[str, str], list[CaseRecord]]:
    found = defaultdict(list)
    for entry in run.cases:
        if entry.status is Status.OK:
            found[entry.suite, entry.name].append(entry)
    return found


def _pairs(verdict: Verdict, *sides: dict[tuple[str, str], list[CaseRecord]]) -> list[bytes]:
    """For each side, its level in every pair: as the verdict took it, without the time lost to other programs."""
    name, entries = verdict.metric or "", [side[verdict.suite, verdict.case] for side in sides]
    entries = [[entry for entry in own if name in entry.metrics and entry.metrics[name].samples] for own in entries]
    pairs = Pairs.of([[Process.of(entry, name, verdict.unit) for entry in own] for own in entries], "lower", 0, 0)
    return list(map(packed, pairs.values if pairs else [[], []]))
