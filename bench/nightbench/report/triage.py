"""What `triage` has found: for the terminal, for its document and for messages."""

import shlex
from collections.abc import Iterator, Sequence

from nightbench.base.console import Console
from nightbench.judge.night import Night
from nightbench.model.incident import Incident, State
from nightbench.model.verdict import Verdict
from nightbench.report.explanations import describe_bisection, describe_culprit
from nightbench.report.incidents import check_document, details, headline, incident_document, show_check
from nightbench.report.verdicts import describe_change, title, wrapped

_MOST_CHANGES = 8


def status_of(incident: Incident) -> str:
    if not incident.standing:
        return State.DISMISSED
    return "unconfirmed" if incident.state is State.OPEN else incident.state


def _not_done(incident: Incident) -> list[str]:
    undecided = (retest.verdict for retest in incident.findings.retests if retest.state is State.OPEN)
    texts = [f"could not confirm it on {verdict.case}: {verdict.reason}" for verdict in undecided]
    return [*texts, *incident.not_done, *filter(None, [incident.findings.dead_end])]


def triage_document(night: Night) -> dict[str, object]:
    def entry(incident: Incident) -> dict[str, object]:
        bisection = incident.findings.bisection
        return incident_document(incident) | {
            "status": status_of(incident),
            "measured": [retest.verdict.as_json() for retest in incident.findings.retests],
            "bisect": bisection and bisection.as_json(),
            "not_done": _not_done(incident),
        }

    dismissed = [entry(incident) for incident in night.shown if not incident.standing]
    return check_document(night) | {"incidents": list(map(entry, night.standing)), "dismissed": dismissed}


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
    yield from (f"Triage {text}" for text in _not_done(incident)[-_MOST_CHANGES:])


def show_triage(night: Night, store_flags: Sequence[str], console: Console) -> None:
    show_check(night, console)
    for incident in night.shown:
        console.line(f"\nIncident {incident.id} is {status_of(incident)}")
        for line in "\n".join(findings(incident, store_flags)).splitlines():
            console.line(wrapped(line, 2))


def incident_title(incident: Incident) -> str:
    if bisection := incident.findings.bisection:
        return f"nightbench: {headline(incident)}, from {describe_culprit(bisection).replace('->', 'to')}"
    return f"nightbench: {headline(incident)}{' (confirmed)' if incident.state is State.CONFIRMED else ''}"


def incident_lines(incident: Incident, store_flags: Sequence[str]) -> Iterator[str]:
    changes, worst = incident.shown, incident.shown[0]
    yield headline(incident)
    yield from details(incident)
    yield ""
    yield from (_change(change.verdict) for change in changes[:_MOST_CHANGES])
    if more := len(changes[_MOST_CHANGES:]):
        yield f"and {more} more series"
        rules, scope = [f"env={worst.series.setting.env}"], "it, and all else that is open in that environment"
    else:
        rules, scope = [f"series={c.verdict.series.removesuffix(f' @ {c.branch}')}" for c in changes], "it"
    if worst.branch and worst.first_bad.branch:
        rules.append(f"branch={worst.first_bad.branch}")
    yield ""
    yield from findings(incident, store_flags)
    yield f"\nThis is the incident {incident.id}. If the change is meant, this accepts {scope}:"
    yield f"  {shlex.join(['nightbench', 'check', '--accept', *store_flags, *(f'--where={rule}' for rule in rules)])}"


def closing_lines(incident: Incident, night: Night) -> Iterator[str]:
    if incident.state is State.DISMISSED:
        yield "Measured again side by side, the two builds do not differ."
        return
    yield "It is accepted or muted." if incident.state is State.ACCEPTED else "It is mended, or its run is excluded."
    names = {change.verdict.series for change in incident.changes}
    for verdict in [verdict for verdict in night.verdicts if verdict.series in names][:3]:
        yield f"{verdict.case}, {verdict.metric}: {verdict.verdict} ({verdict.reason})"
