"""What `check` found, as text: the incidents first, then other news. What did not change is only counted."""

from collections.abc import Iterator, Sequence

from nightbench.base.console import Console
from nightbench.base.masking import mask
from nightbench.judge.incidents import Incident, kind_of
from nightbench.model.verdict import Doubt, Outcome, Verdict
from nightbench.report import markdown
from nightbench.report import verdicts as text

_MOST_ROWS = 10  # of one incident, in the terminal
_MOST_INCIDENTS, _MOST_UNCLEAR = 30, 5


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def headline(incident: Incident) -> str:
    """As in `slower: 6 cases, by up to +18.0%, since 2026-01-21 in nightly on A100`."""
    kinds = dict.fromkeys(map(kind_of, incident.changes))
    cases = {checked.history for checked in incident.changes}
    which = text.title(incident.worst) if len(cases) == 1 else _count(len(cases), "case")
    size = f", {'up to ' * (len(incident.changes) > 1)}{text.percent(incident.worst.ratio)}" * bool(
        incident.worst.ratio
    )
    place = [
        f"since {incident.first_bad.started[:10] or f'the run {incident.first_bad.id}'}",
        incident.environment and f"in {incident.environment}",
        incident.machine and f"on {incident.machine}",
        incident.branch and f"({incident.branch})",
    ]
    return f"{' and '.join(kinds)}: {which}{size}, {' '.join(filter(None, place))}"


def details(incident: Incident) -> Iterator[str]:
    """What changed with it, and what is known of its cause: one sentence each."""
    good, bad = incident.last_good, incident.first_bad
    if incident.kind == "overdue":
        yield f"Last run: {bad.id}"
    else:
        yield f"First bad run: {bad.id}" + (f"; last good: {good.id}" if good else "")
    if incident.packages:
        yield f"Packages that differ: {text.describe_packages(incident.packages)}"
    if incident.commits:
        yield "Commit: {} -> {}".format(*((sha or "unknown")[:10] for sha in incident.commits))
    if good and good.driver and bad.driver and good.driver != bad.driver:
        yield f"Driver: {good.driver} -> {bad.driver}"
    if incident.likely_machine and good:
        hosts = f" The host was {good.host}, and became {bad.host}." * (good.host != bad.host)
        why = "nearly all cases moved together, and no package or commit changed"
        yield f"The machine is the likely cause: {why}.{hosts}"
    for name, reason in incident.worst.flags.items():
        yield f"Flagged {name}: {reason}"
    yield from text.causes([checked.verdict for checked in incident.changes])


def _summary(verdicts: Sequence[Verdict], incidents: Sequence[Incident]) -> str:
    count = _count(len(incidents), "incident") if incidents else "No incident"
    return f"{count}: {text.tally(verdicts) or 'nothing to judge'}"


def _other_news(verdicts: Sequence[Verdict], incidents: Sequence[Incident]) -> list[Verdict]:
    told = {series for incident in incidents for series in incident.series}
    return [v for v in verdicts if v.series not in told and (v.verdict is not Outcome.SAME or v.doubt is Doubt.CLEARED)]


def _incident_lines(incident: Incident) -> Iterator[str]:
    yield text.wrapped(f"{headline(incident)} [{incident.id}]")
    shown = [checked.verdict for checked in incident.changes[:_MOST_ROWS]]
    rows = [
        [
            text.name_of(v),
            *(
                [text.amount(v.base, v.unit), "->", text.amount(v.head, v.unit), text.percent(v.ratio)]
                if v.head is not None
                else [""] * 4
            ),
        ]
        for v in shown
    ]
    reasons = [verdict.reason for verdict in shown]
    for line, reason, following in zip(text.aligned(rows, 0, indent=2), reasons, [*reasons[1:], None], strict=True):
        yield line
        if reason != following:
            yield text.wrapped(reason, 4)
    if more := len(incident.changes) - len(shown):
        yield f"  and {more:,} more series"
    yield from (text.wrapped(detail, 2) for detail in details(incident))


def show_check(verdicts: Sequence[Verdict], incidents: Sequence[Incident], console: Console) -> None:
    blocks = [text.wrapped(_summary(verdicts, incidents))]
    blocks += ("\n".join(_incident_lines(incident)) for incident in incidents[:_MOST_INCIDENTS])
    if len(incidents) > _MOST_INCIDENTS:
        blocks.append(f"And {len(incidents) - _MOST_INCIDENTS:,} smaller incidents. --json has them all.")
    if others := _other_news(verdicts, incidents):
        blocks.append(
            "\n".join(text.verdict_lines(others, len({verdict.where for verdict in verdicts}) > 1, _MOST_UNCLEAR))
        )
    console.line("\n\n".join(blocks))
    console.summarise(check_markdown(verdicts, incidents))


def _escaped(sentence: str) -> str:
    return markdown.escape(markdown.shortened(mask(sentence), 600))


def check_markdown(verdicts: Sequence[Verdict], incidents: Sequence[Incident]) -> str:
    """It fits a comment on GitHub. The incidents may fill half of it, and the table gets the rest."""
    parts = [f"### nightbench: {_summary(verdicts, incidents)}"]
    for number, incident in enumerate(incidents):
        part = "\n".join(
            [f"**{_escaped(headline(incident))}**\n", *(f"- {_escaped(line)}" for line in details(incident))]
        )
        if number == _MOST_INCIDENTS or markdown.size("\n\n".join([*parts, part])) > markdown.LONGEST / 2:
            parts.append(f"And {len(incidents) - number:,} smaller incidents.")
            break
        parts.append(part)
    if changed := [verdict for verdict in verdicts if verdict.verdict is not Outcome.SAME]:
        room = markdown.LONGEST - markdown.size("\n\n".join(parts))
        parts.append(text.verdicts_table(changed, len({verdict.where for verdict in verdicts}) > 1, room))
    return "\n\n".join(parts) + "\n"
