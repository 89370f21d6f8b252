"""Explains two runs from the evidence that they stored. Nothing is built or measured here."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from nightbench.base.errors import BadInput, UploadFailure
from nightbench.guard.runtime import Runtime
from nightbench.history import evidence
from nightbench.history.access import complete_run
from nightbench.history.store import RECORD, read_run
from nightbench.judge.causes.cases import (
    Witness,
    as_slowdown,
    explain_case,
    has_causes,
    is_of_speed,
    main_verdict,
    ratio_of,
)
from nightbench.measure.request import Stored
from nightbench.model.bisection import ExplainedCase, Explanation
from nightbench.model.evidence import Evidence, Trail
from nightbench.model.run import CaseRecord, Run, Status
from nightbench.model.verdict import CauseKind, Doubt, Outcome, Verdict

_MOST_PROCESSES = 3


def open_run(folder: Path, runtime: Runtime) -> Stored:
    complete_run(folder, runtime, [])
    record = folder / RECORD
    return _read(folder, record.stat().st_mtime_ns if record.exists() else None)


@functools.lru_cache(maxsize=4)
def _read(folder: Path, written: int | None) -> Stored:
    """A bad night asks for the same two runs once for each of its regressions."""
    return Stored(folder, read_run(folder))


def good_entries(run: Run, of: Verdict | ExplainedCase) -> list[CaseRecord]:
    return [case for case in run.cases if (case.suite, case.name, case.status) == (of.suite, of.case, Status.OK)]


def witness(stored: Stored, of: Verdict | ExplainedCase, runtime: Runtime) -> Witness:
    entries = good_entries(stored.run, of)
    places = list(dict.fromkeys(filter(None, map(evidence.place_of, entries))))[:_MOST_PROCESSES]
    trails = list(filter(None, [evidence.place_of(entry, evidence.TRAIL) for entry in entries if entry.output]))
    trails = trails[:1] if of.verdict is Outcome.CHANGED else []
    complete_run(stored.folder, runtime, [*places, *trails])
    found, trail = [], None
    for place in places:
        with suppress(ValidationError):  # missing or damaged, it is no evidence
            found.append(Evidence.model_validate(evidence.read(stored.folder / place)))
    for place in trails:
        with suppress(ValidationError):
            trail = Trail.model_validate(evidence.read(stored.folder / place))
    return Witness(stored.run, found, entries, trail)


def explain_runs(base: Stored, head: Stored, verdicts: Sequence[Verdict], runtime: Runtime) -> Explanation:
    def explain(verdict: Verdict) -> ExplainedCase:
        return explain_case(verdict, witness(base, verdict, runtime), witness(head, verdict, runtime))

    by_case: dict[tuple[str, str], list[Verdict]] = {}
    for verdict in verdicts:
        by_case.setdefault((verdict.suite, verdict.case), []).append(verdict)
    cases = []
    for main in sorted(map(main_verdict, by_case.values()), key=_worst_first):
        cases.append(case := explain(main))
        for other in (v for v in by_case[main.suite, main.case] if v is not main and v.verdict.is_bad and not v.exact):
            causes = explain(other).causes if has_causes(other) else []
            cause = next((f": {cause.text}" for cause in causes if cause.kind is not CauseKind.PACKAGE), "")
            if not (is_of_speed(main) and is_of_speed(other)):
                case.note = f"{case.note} Its {other.metric or 'case'} has {other.verdict}{cause}.".strip()
    return Explanation(cases=cases, base=base.run.id, head=head.run.id)


def _worst_first(verdict: Verdict) -> tuple[int, float]:
    from_nothing = math.inf if verdict.verdict is Outcome.REGRESSED else 1
    return verdict.verdict.rank, -as_slowdown(ratio, verdict) if (ratio := ratio_of(verdict)) else -from_nothing


def with_cause(verdict: Verdict, base: Path | None, head: Path | None, runtime: Runtime) -> Verdict:
    """A change that fails a task gets its first cause. Any other verdict stays as it is, and costs nothing."""
    fails = verdict.verdict in (Outcome.REGRESSED, Outcome.CHANGED) or verdict.doubt is Doubt.LOOKS_MUCH_WORSE
    if not (base and head and fails and has_causes(verdict)):
        return verdict
    try:
        [found] = explain_runs(open_run(base, runtime), open_run(head, runtime), [verdict], runtime).cases
    except (BadInput, UploadFailure) as failure:
        runtime.console.warn(f"regressions are shown without their causes: {failure}")
        return verdict
    # The packages that differ are shown beside a verdict anyway.
    first = next((cause for cause in found.causes if cause.kind is not CauseKind.PACKAGE), None)
    return dataclasses.replace(verdict, cause=first, same_code=found.same_code if is_of_speed(verdict) else None)
