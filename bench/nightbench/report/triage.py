"""What `triage` has found: for the terminal and for its document."""

from collections.abc import Iterator, Mapping, Sequence

from nightbench.base.console import Console
from nightbench.base.words import listed
from nightbench.judge.night import Night
from nightbench.model.incident import Incident, State
from nightbench.model.series import RunRef
from nightbench.model.verdict import Verdict
from nightbench.report.explanations import describe_bisection
from nightbench.report.incidents import check_document, incident_document, show_check
from nightbench.report.verdicts import describe_change, in_order, name_of, title, verdict_lines, wrapped

_MOST_CHANGES = 8
Paired = tuple[RunRef, RunRef, Verdict]  # the base, the head, and the verdict of their pairs


def status_of(incident: Incident) -> str:
    if not incident.standing:
        return State.DISMISSED
    return "unconfirmed" if incident.state is State.OPEN else incident.state


def not_done(incident: Incident) -> list[str]:
    undecided = (retest.verdict for retest in incident.findings.retests if retest.state is State.OPEN)
    texts = [f"could not confirm it on {verdict.case}: {verdict.reason}" for verdict in undecided]
    return [*texts, *incident.not_done, *filter(None, [incident.findings.dead_end])]


def triage_document(night: Night, pairs: Sequence[Paired], not_judged: Mapping[str, str]) -> dict[str, object]:
    def entry(incident: Incident) -> dict[str, object]:
        bisection = incident.findings.bisection
        return incident_document(incident) | {
            "status": status_of(incident),
            "measured": [retest.verdict.as_json() for retest in incident.findings.retests],
            "on_culprit": [verdict.as_json() for verdict in incident.findings.on_culprit or ()],
            "bisect": bisection and bisection.as_json(),
            "not_done": not_done(incident),
        }

    dismissed = [entry(incident) for incident in night.shown if not incident.standing]
    return check_document(night) | {
        "incidents": list(map(entry, night.standing)),
        "dismissed": dismissed,
        "pairs": [{"base": base.id, "head": head.id, "verdict": verdict.as_json()} for base, head, verdict in pairs],
        "not_judged": [{"series": series, "reason": reason} for series, reason in not_judged.items()],
    }


def _change(verdict: Verdict) -> str:
    return f"{title(verdict)}, {describe_change(verdict) if verdict.head is not None else verdict.reason}"


def findings(incident: Incident, store_flags: Sequence[str] = ()) -> Iterator[str]:
    """`store_flags` are those with which a command finds the history."""
    decided = [retest for retest in incident.findings.retests if retest.state is not State.OPEN]
    for retest in sorted(decided, key=lambda retest: retest.state is State.DISMISSED)[:_MOST_CHANGES]:
        verdict = retest.verdict
        reason = "" if verdict.head is None else f"; {verdict.reason}"
        later = "" if retest.bad.id == verdict.since else f"; measured on the later run {retest.bad.id}"
        yield f"Measured again: {_change(verdict)}{reason}{later}"
    if bisection := incident.findings.bisection:
        if bisection.traced and len(incident.shown) > 1:
            yield f"Only {bisection.traced.case} was bisected. The other series began to change on the same run."
        yield from describe_bisection(bisection, store_flags)
    for verdict in in_order(incident.findings.on_culprit or ())[:_MOST_CHANGES]:
        yield f"On the first bad build: {_change(verdict)}"
    yield from (f"Triage {text}" for text in not_done(incident)[-_MOST_CHANGES:])


def show_pairs(night: Night, pairs: Sequence[Paired], not_judged: Mapping[str, str], console: Console) -> None:
    """What became of the blind series."""
    by_sides: dict[tuple[str, str], list[Verdict]] = {}
    for base, head, verdict in pairs:
        by_sides.setdefault((base.id, head.id), []).append(verdict)
    for (old, new), verdicts in by_sides.items():
        console.line("\n".join(["", wrapped(f"In pairs, {new} against {old}:"), *verdict_lines(verdicts)]))
    by_reason: dict[str, list[str]] = {}
    titles = {verdict.series: name_of(verdict) for verdict in night.verdicts}
    for series, reason in not_judged.items():
        by_reason.setdefault(reason, []).append(titles.get(series, series))
    for reason, names in list(by_reason.items())[:_MOST_CHANGES]:
        console.warn(f"not judged tonight, and first in the next triage: {listed(names, 3, '; ')}: {reason}")
    if more := sum(map(len, list(by_reason.values())[_MOST_CHANGES:])):
        console.warn(f"{more} more series are not judged tonight. --json has them all")


def show_triage(night: Night, store_flags: Sequence[str], console: Console) -> None:
    show_check(night, console)
    for incident in night.shown:
        console.line(f"\nIncident {incident.id} is {status_of(incident)}")
        for line in "\n".join(findings(incident, store_flags)).splitlines():
            console.line(wrapped(line, 2))
