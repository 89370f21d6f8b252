"""Explains two runs from the evidence that they stored. Nothing is built or measured here."""

import dataclasses
import fnmatch
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, UploadFailure, suggest
from nightbench.guard.runtime import Runtime
from nightbench.history import evidence
from nightbench.history.access import complete_run
from nightbench.history.store import RECORD, read_run
from nightbench.judge.causes.cases import Explanation, Witness, explain_case, is_of_speed, main_verdict
from nightbench.measure.request import Stored
from nightbench.model.run import CaseRecord
from nightbench.model.verdict import Outcome, Verdict

_MOST_PROCESSES = 3


def open_run(folder: Path, runtime: Runtime) -> Stored:
    complete_run(folder, runtime, [])
    record = folder / RECORD
    return _read(folder, record.stat().st_mtime_ns if record.exists() else None)


@functools.lru_cache(maxsize=4)
def _read(folder: Path, written: int | None) -> Stored:
    """A bad night asks for the same two runs once for each of its regressions."""
    return Stored(folder, read_run(folder))


def entries_of(stored: Stored, verdict: Verdict) -> list[CaseRecord]:
    return [
        case for case in stored.run.cases if (case.suite, case.name, case.status) == (verdict.suite, verdict.case, "ok")
    ]


def witness(stored: Stored, verdict: Verdict, runtime: Runtime) -> Witness:
    places = list(dict.fromkeys(filter(None, map(evidence.place_of, entries_of(stored, verdict)))))[:_MOST_PROCESSES]
    complete_run(stored.folder, runtime, places)
    return Witness(stored.run, [found for place in places if (found := evidence.read(stored.folder / place))])


def _explained(verdict: Verdict, base: Stored, head: Stored, runtime: Runtime) -> Explanation:
    return explain_case(verdict, witness(base, verdict, runtime), witness(head, verdict, runtime))


def chosen(verdicts: Sequence[Verdict], globs: Sequence[str]) -> list[Verdict]:
    """Stored runs have all their cases, whatever `--only` says. A part goes by the name of its whole too."""

    def names(verdict: Verdict) -> list[str]:
        whole = verdict.case.partition("/")[0]
        return [
            verdict.suite,
            *(prefix + name for prefix in ("", f"{verdict.suite}/") for name in (verdict.case, whole)),
        ]

    found = [v for v in verdicts if not globs or any(g in names(v) or fnmatch.filter(names(v), g) for g in globs)]
    if verdicts and not found:
        raise BadInput(f"--only '{globs[0]}' matches no case. {suggest(globs[0], [v.case for v in verdicts[:50]])}")
    return found


def explain_runs(base: Stored, head: Stored, verdicts: Sequence[Verdict], runtime: Runtime) -> list[Explanation]:
    """One for each case, the worst first."""
    by_case: dict[tuple[str, str], list[Verdict]] = {}
    for verdict in verdicts:
        by_case.setdefault((verdict.suite, verdict.case), []).append(verdict)
    found = []
    for own in by_case.values():
        explanation = _explained(main := main_verdict(own), base, head, runtime)
        if main.verdict is not Outcome.REGRESSED and (
            others := [str(v.metric) for v in own if v.verdict is Outcome.REGRESSED]
        ):
            note = f"{explanation.note} The evidence says nothing of what did regress: {', '.join(others)}."
            explanation = dataclasses.replace(explanation, note=note.strip())
        found.append(explanation)
    return sorted(found, key=_badness)


def _badness(explanation: Explanation) -> tuple[int, float]:
    ratio = explanation.ratio or 1
    return explanation.verdict.verdict.rank, ratio if explanation.verdict.better == "higher" else 1 / ratio


def document_of(base: Stored, head: Stored, explanations: Sequence[Explanation]) -> dict[str, Any]:
    return {"cases": [found.as_json() for found in explanations], "base": base.run.id, "head": head.run.id}


def with_cause(verdict: Verdict, base: Path | None, head: Path | None, runtime: Runtime) -> Verdict:
    """A regression in speed gets its first cause. Any other verdict stays as it is, and costs nothing."""
    if not (base and head and verdict.verdict is Outcome.REGRESSED and is_of_speed(verdict)):
        return verdict
    try:
        found = _explained(verdict, open_run(base, runtime), open_run(head, runtime), runtime)
    except (BadInput, UploadFailure) as failure:
        runtime.console.warn(f"regressions are shown without their causes: {failure}")
        return verdict
    # The packages that differ are shown beside a verdict anyway.
    first = next((cause for cause in found.causes if cause.kind != "package"), None)
    return dataclasses.replace(verdict, cause=first, same_code=found.same_code)
