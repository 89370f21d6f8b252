"""What `check` found, as text: the incidents first, then other news. What did not change is only counted."""

import dataclasses
from collections.abc import Iterator, Sequence

from nightbench.base.console import Console
from nightbench.base.masking import mask
from nightbench.base.words import counted, listed
from nightbench.judge.night import Night
from nightbench.model.incident import Change, Incident, Kind
from nightbench.model.verdict import Outcome, Verdict, on_figures, percent
from nightbench.report import markdown
from nightbench.report import verdicts as text

_MOST_ROWS = 10  # of one incident, in the terminal
_MOST_INCIDENTS, _MOST_UNCLEAR, _MOST_BLIND, _MOST_KINDS, _MOST_NOTICES = 30, 5, 10, 3, 3


def environment_of(incident: Incident) -> str:
    worst = incident.shown[0]
    variants = " and ".join(sorted({change.series.setting.variant for change in incident.shown} - {""}))
    return " ".join(filter(None, (worst.series.setting.env, variants, worst.apart and f"({worst.apart})")))


def machine_of(incident: Incident) -> str:
    return incident.shown[0].series.setting.hardware or incident.shown[0].first_bad.hardware


def commits_of(incident: Incident) -> list[str | None] | None:
    """The last good run's and the first bad run's, if they differ."""
    good, bad = incident.earliest.last_good, incident.earliest.first_bad
    return [good.sha, bad.sha] if good and good.sha != bad.sha else None


def best_verdict(incident: Incident, change: Change) -> Verdict:
    """A slowdown that pairs have confirmed is told with their figures, wherever it is told."""
    measured = incident.verdict_of(change)
    if change.kind is not Kind.WORSE or measured is change.verdict:
        return change.verdict
    figures = {name: getattr(measured, name) for name in ("ratio", "interval", "base", "head", "unit", "reason")}
    return dataclasses.replace(change.verdict, **figures)


def worst_first(incident: Incident) -> list[Change]:
    return sorted(incident.shown, key=lambda change: (change.rank[0], -best_verdict(incident, change).severity))


def by_word(incident: Incident) -> dict[str, list[Change]]:
    """What has gone wrong in one way, as `failed` or `slower`, stands together. The worst first."""
    found: dict[str, list[Change]] = {}
    for change in worst_first(incident):
        found.setdefault(change.word, []).append(change)
    return found


def what_happened(incident: Incident) -> str:
    """As in `failed: llama/eager; slower: 6 cases, up to +18.0%`."""

    def describe(word: str, changes: list[Change]) -> str:
        worst, cases = best_verdict(incident, changes[0]), {change.series.for_metric(None) for change in changes}
        said = f"{word}: {text.title(worst) if len(cases) == 1 else counted(len(cases), 'case')}"
        size = text.size_of(worst)
        among_several = "up to " if worst.ratio else "such as "
        return f"{said}, {among_several if len(changes) > 1 else ''}{size}" if size else said

    return listed((describe(*each) for each in by_word(incident).items()), _MOST_KINDS, "; ")


def headline(incident: Incident) -> str:
    """As in `slower: 6 cases, up to +18.0%, since 2026-01-21 in nightly on A100`."""
    first, branch = incident.earliest.first_bad, incident.shown[0].branch
    place = [f"since {first.started[:10] or f'the run {first.id}'}"]
    for form, value in (("in {}", environment_of(incident)), ("on {}", machine_of(incident)), ("({})", branch)):
        if value:
            place.append(form.format(value))
    return f"{what_happened(incident)}, {' '.join(place)}"


def details(incident: Incident, with_packages: bool = True) -> Iterator[str]:
    """What changed with it, and what is known of its cause: one sentence each."""
    good, bad = incident.earliest.last_good, incident.earliest.first_bad
    if incident.shown[0].kind is Kind.OVERDUE:
        yield f"Last run: {bad.id}"
    else:
        yield f"First bad run: {bad.id}" + (f"; last good: {good.id}" if good else "")
    worst = worst_first(incident)[0]
    if best_verdict(incident, worst).ratio != worst.verdict.ratio:
        yield f"The figures are from pairs. The stored runs show {percent(worst.verdict.ratio)} for the worst"
    if with_packages and (packages := incident.earliest.verdict.packages):
        yield f"Packages that differ: {text.describe_packages(packages)}"
    if commits := commits_of(incident):
        yield "Commit: {} -> {}".format(*((sha or "unknown")[:10] for sha in commits))
    yield from circumstances(incident)
    yield from text.causes([change.verdict for change in incident.shown])


def circumstances(incident: Incident) -> Iterator[str]:
    """What is known of the machines."""
    good, bad = incident.earliest.last_good, incident.earliest.first_bad
    if models := dict.fromkeys(echo.first_bad.hardware for echo in incident.echoes):
        yield f"Also seen on: {', '.join(models)}"
    if good and good.driver and bad.driver and good.driver != bad.driver:
        yield f"Driver: {good.driver} -> {bad.driver}"
    if incident.likely_machine and good:
        hosts = f" The host was {good.host}, and became {bad.host}." if good.host != bad.host else ""
        why = "nearly all cases moved together, and no package or commit changed"
        yield f"The machine is the likely cause: {why}.{hosts}"
    for name, reason in incident.shown[0].verdict.flags.items():
        yield f"Flagged {name}: {reason}"


def incident_document(incident: Incident) -> dict[str, object]:
    worst, earliest = incident.shown[0], incident.earliest
    return {
        "id": incident.id,
        "state": incident.state,
        "kind": worst.word,
        "series": [change.verdict.series for change in (*incident.shown, *incident.echoes)],
        "since": earliest.first_bad.id,
        "started": earliest.first_bad.started or None,
        "last_good": earliest.last_good and earliest.last_good.id,
        "environment": environment_of(incident),
        "machine": machine_of(incident),
        "branch": worst.branch,
        "packages": earliest.verdict.packages,
        "commits": commits_of(incident),
        "likely_machine": incident.likely_machine,
        "worst": {key: getattr(worst.verdict, key) for key in ("series", "ratio", "base", "head", "unit", "reason")},
    }


def check_document(night: Night) -> dict[str, object]:
    incidents = list(map(incident_document, night.standing))
    blind = [checked.own.series for checked in night.blind]
    return {"verdicts": [verdict.as_json() for verdict in night.verdicts], "incidents": incidents, "blind": blind}


def describe_blind(night: Night) -> list[str]:
    """A sentence, and then one line for each of the blindest series. Empty if the history sees all that matters."""
    if not (checks := night.blind):
        return []
    blind = [checked.own for checked in checks]
    with_place = len({verdict.where for verdict in blind}) > 1
    lines = [f"{text.name_of(v)}{f' ({v.where})' if with_place else ''}: {text.sight(v)}" for v in blind[:_MOST_BLIND]]
    if more := len(blind) - len(lines):
        lines.append(f"and {more:,} more. --json has them all")
    is_repeatable = any(not checked.line.points[-1].run.ingested for checked in checks)
    remedy = " `triage` measures those of `bench` in pairs." if is_repeatable else ""
    return [f"Blind: in {counted(len(blind), 'series')}, the history can miss a change that matters.{remedy}", *lines]


def answer(night: Night, verdicts: Sequence[Verdict], incidents: Sequence[Incident]) -> str:
    if incidents:
        return counted(len(incidents), "incident") + (", and last night was not judged" if night.unreadable else "")
    if night.unreadable:
        return "Last night was not judged"
    return "No incident" if is_any_judged(verdicts) else "Nothing can be judged yet"


def is_any_judged(verdicts: Sequence[Verdict]) -> bool:
    """An output is judged from its second run on, which says nothing yet of the figures."""
    figures = on_figures(verdicts)
    return any(verdict.ratio or verdict.verdict is not Outcome.INCONCLUSIVE for verdict in figures)


def notices(night: Night) -> list[str]:
    """What is wrong with the runs themselves. The terminal has it on stderr, which a report's reader never sees."""
    found = filter(None, (night.unreadable_notice, *night.wrong_dates()))
    return [notice[0].upper() + notice[1:] for notice in found][:_MOST_NOTICES]


def _summary(night: Night) -> str:
    return ": ".join(filter(None, (answer(night, night.verdicts, night.standing), text.tally(night.verdicts))))


def _other_news(verdicts: Sequence[Verdict], incidents: Sequence[Incident]) -> list[Verdict]:
    told = {change.verdict.series for incident in incidents for change in (*incident.shown, *incident.echoes)}
    return [v for v in verdicts if v.series not in told and (v.verdict is not Outcome.SAME or v.doubt)]


def _row(verdict: Verdict) -> list[str]:
    if verdict.head is None:
        return [text.name_of(verdict), "", "", "", ""]
    base, head = text.levels(verdict)
    return [text.name_of(verdict), base, "->", head, text.change_of(verdict)]


def _incident_lines(incident: Incident) -> Iterator[str]:
    yield text.wrapped(f"{headline(incident)} [{incident.id}]")
    shown = [best_verdict(incident, change) for change in worst_first(incident)[:_MOST_ROWS]]
    rows = list(map(_row, shown))
    reasons = [verdict.reason for verdict in shown]
    for line, reason, following in zip(text.aligned(rows, 0, indent=2), reasons, [*reasons[1:], None], strict=True):
        yield line
        if reason != following:
            yield text.wrapped(reason, 4)
    if more := len(incident.shown) - len(shown):
        yield f"  and {more:,} more series"
    yield from (text.wrapped(detail, 2) for detail in details(incident))


def show_check(night: Night, console: Console) -> None:
    verdicts, incidents = night.verdicts, night.standing
    blocks = [text.wrapped(_summary(night))]
    blocks += ("\n".join(_incident_lines(incident)) for incident in incidents[:_MOST_INCIDENTS])
    if len(incidents) > _MOST_INCIDENTS:
        blocks.append(f"And {len(incidents) - _MOST_INCIDENTS:,} smaller incidents. --json has them all.")
    if others := _other_news(verdicts, incidents):
        blocks.append(
            "\n".join(text.verdict_lines(others, len({verdict.where for verdict in verdicts}) > 1, _MOST_UNCLEAR))
        )
    if blind := describe_blind(night):
        blocks.append("\n".join([text.wrapped(blind[0]), *(text.wrapped(line, 2) for line in blind[1:])]))
    console.line("\n\n".join(blocks))
    console.summarise(check_markdown(night))


def _escaped(sentence: str) -> str:
    return markdown.escape(markdown.shortened(mask(sentence), 600))


def check_markdown(night: Night) -> str:
    """It fits a comment on GitHub. The incidents may fill half of it, and the table gets the rest."""
    verdicts, incidents = night.verdicts, night.standing
    parts = [f"### nightbench: {_summary(night)}", *map(_escaped, notices(night))]
    for number, incident in enumerate(incidents):
        part = "\n".join(
            [f"**{_escaped(headline(incident))}**\n", *(f"- {_escaped(line)}" for line in details(incident))]
        )
        if number == _MOST_INCIDENTS or markdown.size("\n\n".join([*parts, part])) > markdown.LONGEST / 2:
            parts.append(f"And {len(incidents) - number:,} smaller incidents.")
            break
        parts.append(part)
    if blind := describe_blind(night):
        parts.append("\n".join([f"{blind[0]}\n", *(f"- {_escaped(line)}" for line in blind[1:])]))
    if changed := [verdict for verdict in verdicts if verdict.verdict is not Outcome.SAME]:
        room = markdown.LONGEST - markdown.size("\n\n".join(parts))
        parts.append(text.verdicts_table(changed, len({verdict.where for verdict in verdicts}) > 1, room))
    return "\n\n".join(parts) + "\n"
