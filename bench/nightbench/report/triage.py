"""What `triage` has found, as plain text. `found` is an incident's entry in its document."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nightbench.history.upgrade import upgrade
from nightbench.judge.incidents import Incident
from nightbench.model.verdict import Verdict
from nightbench.report.bisections import bisection_lines
from nightbench.report.incidents import details, headline
from nightbench.report.verdicts import describe_change, describe_packages, title

_MOST_CHANGES = 8


def culprit_of(bisection: Mapping[str, Any]) -> str:
    if packages := bisection["culprit"]["packages"]:
        return describe_packages({name: bisection["packages"][name] for name in packages})
    good, bad = (bisection[end].get("commit") for end in ("last_good", "first_bad"))
    if bad and bad != good and not bisection["packages"]:
        return f"the commit {bad[:10]}" + f" or {len(bisection['untested'])} before it" * bool(bisection["untested"])
    return describe_packages(bisection["packages"]) or "neither a package nor a commit"


def incident_title(incident: Incident, found: Mapping[str, Any]) -> str:
    cause = f", from {culprit_of(found['bisect'])}".replace("->", "to") if found["bisect"] else ""
    return f"nightbench: {headline(incident)}{cause}{' (confirmed)' * (found['status'] == 'confirmed')}"


def _change(verdict: Verdict) -> str:
    return f"{title(verdict)}, {describe_change(verdict) if verdict.head is not None else verdict.reason}"


def findings(found: Mapping[str, Any], store: Sequence[str] = ()) -> Iterator[str]:
    for measured in (upgrade(Verdict, entry, "a note") for entry in found["measured"]):
        yield f"Measured again: {_change(measured)}" + f"; {measured.reason}" * (measured.head is not None)
    if bisection := found["bisect"]:
        if len(found["series"]) > 1:
            yield f"Only {bisection['traced']['case']} was bisected. The other series began to change on the same run."
        yield from bisection_lines(bisection, bisection.get("subject"), store)
    yield from (f"Triage {text}" for text in found["not_done"])


def incident_lines(incident: Incident, found: Mapping[str, Any], store: Sequence[str]) -> Iterator[str]:
    """`store` has the flags with which a command finds the history."""
    yield headline(incident)
    yield from details(incident)
    yield ""
    for change in incident.changes[:_MOST_CHANGES]:
        yield _change(change.verdict)
    if (more := len(incident.changes) - _MOST_CHANGES) > 0:
        yield f"and {more} more series"
    yield ""
    yield from findings(found, store)
    is_few = len(incident.series) <= _MOST_CHANGES
    names = [change.history.series(change.verdict.metric) for change in incident.changes]  # without the branch
    rules = [f"series={name}" for name in names] if is_few else [f"env={incident.changes[0].history.setting.env}"]
    if incident.branch and incident.first_bad.branch:
        rules.append(f"branch={incident.first_bad.branch}")
    flags = [*store, *(f"--where={rule}" for rule in rules)]
    scope = "it" if is_few else "it, and all else that is open in that environment"
    yield f"\nThis is the incident {incident.id}. If the change is meant, this accepts {scope}:"
    yield f"  {shlex.join(['nightbench', 'check', '--accept', *flags])}"
