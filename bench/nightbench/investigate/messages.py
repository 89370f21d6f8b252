"""What people are told of an incident: one figure, where it came from, its cause, and what to do next."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nightbench.base.errors import Failure
from nightbench.base.words import amount, counted
from nightbench.guard.runtime import Runtime
from nightbench.investigate.commits import Commits
from nightbench.investigate.explaining import open_run
from nightbench.model.incident import Change, End, Incident, Kind, State
from nightbench.model.verdict import CauseKind, Outcome, Verdict, percent
from nightbench.notify.message import Item
from nightbench.report import incidents
from nightbench.report.explanations import describe_culprit, guilty_versions
from nightbench.report.triage import not_done
from nightbench.report.verdicts import describe_packages, interval_of, levels, name_of

_MOST_CHANGES, _MOST_LINES, _LONGEST_LINE = 8, 3, 120
_ENDS = {
    End.EXCLUDED: "its first bad run is excluded from the history",
    End.MUTED: "the setting mute now covers it",
    End.RETIRED: "its series is no longer run, and was retired",
    End.UNJUDGED: "its metric is no longer judged",
}


def _size(verdict: Verdict) -> str:
    """As in `+20.0% (+18.1% to +22.3%), from 10 ms to 12 ms`."""
    if verdict.head is None:
        return verdict.reason
    values, interval = "from {} to {}".format(*levels(verdict)), interval_of(verdict)
    return f"{percent(verdict.ratio)}{interval and f' ({interval})'}, {values}" if verdict.ratio else values


@dataclass(frozen=True)
class Messages:
    incident: Incident
    runtime: Runtime

    @property
    def _commits(self) -> Commits:
        return Commits(self.incident.changes[0].series.setting.repo, self.runtime)

    def title(self) -> str:
        headline = f"nightbench: {incidents.headline(self.incident)}"
        if bisection := self.incident.findings.bisection:
            return f"{headline}, from {describe_culprit(bisection).replace('->', 'to')}"
        return f"{headline} (confirmed)" if self.incident.state is State.CONFIRMED else headline

    def opening(self) -> Iterator[Item]:
        """The commands come early, as a chat shows only the start of a long message."""
        incident, changes = self.incident, incidents.worst_first(self.incident)
        lead = next((change for change in changes if change.series == incident.findings.traced), changes[0])
        yield self._change(lead)
        yield from self._origin(lead)
        yield from self._cause(lead)
        if lead.last_good and (command := self._reproducing(lead)):
            yield Item("Reproduce it", command=command)
        words = ["nightbench", "check", "--accept", incident.id, *self.runtime.settings.results_as_flag]
        yield Item("If it is meant, accept it", command=shlex.join(words))
        others = [change for change in changes if change is not lead]
        yield from map(self._change, others[:_MOST_CHANGES])
        if more := len(others[_MOST_CHANGES:]):
            yield Item("Also", [f"{more} more series"])
        yield from (Item("Note", [text]) for text in incidents.circumstances(incident))
        yield from (Item("Triage", [text]) for text in not_done(incident)[-_MOST_CHANGES:])

    def _change(self, change: Change) -> Item:
        verdict = incidents.best_verdict(self.incident, change)
        is_confirmed = self.incident.state_of(change) is State.CONFIRMED
        words = [name_of(verdict), _size(verdict), "(confirmed side by side)" if is_confirmed else "(unconfirmed)"]
        for there in self.incident.findings.on_culprit or ():
            if (there.title, there.metric) == (verdict.title, verdict.metric):
                is_worse = there.verdict is Outcome.REGRESSED
                words.append("with the same culprit" if is_worse else "but it was not found with that culprit")
        return Item(
            change.word.capitalize(), words if change.kind.is_a_level or change.kind is Kind.FAILED else words[:2]
        )

    def _origin(self, lead: Change) -> Iterator[Item]:
        """The culprit where that is known, and else all that lies between the two runs."""
        found = self.incident.findings.bisection
        if found and not found.is_spread:
            good, bad = found.last_good.commit, found.first_bad.commit
            packages = guilty_versions(found) or found.packages
        else:
            good, bad = (run.sha for run in self.incident.ends_of(lead)) if lead.last_good else (None, None)
            packages = lead.verdict.packages
        if lead.gradual or (found and found.is_spread):
            yield Item("It came in steps", ["no single build accounts for most of it"])
        if good and bad and good != bad:
            yield self._commits_between("Commit", good, bad)
        if packages:
            link = found.commits.url if found and found.commits else ""
            yield Item("Packages", [describe_packages(packages).replace("->", "to")], link)
        if found and found.culprit.packages and (commit := found.culprit.commit):
            yield Item(f"Commit of {found.culprit.packages[0]}", [commit[:10], found.subject or ""])
        yield from (Item("File", [name]) for name in (found.culprit.files[:_MOST_LINES] if found else ()))
        for suspect in found.suspects[:_MOST_LINES] if found else ():
            yield Item("Perhaps", [suspect.commit[:10], suspect.subject])
        for name, value in found.workaround.items() if found else ():
            yield Item("Workaround", [f"{name} = {value!r}"])

    def _commits_between(self, label: str, good: str, bad: str) -> Item:
        if len(between := self._commits.between(good, bad)) == 1:
            return Item(label, [bad[:10], between[0]], self._commits.link("commit", bad))
        words = [f"among the {counted(len(between), 'commit') if between else 'commits'} after", good[:10], "up to"]
        return Item(label, [*words, bad[:10]], self._commits.link("compare", f"{good}...{bad}"))

    def _cause(self, lead: Change) -> Iterator[Item]:
        found = self.incident.findings.bisection
        is_exact = found and not found.is_spread
        explained = found.explanation.cases if found and is_exact and found.explanation else ()
        causes = [cause for case in explained for cause in case.causes if cause.kind is not CauseKind.PACKAGE]
        if cause := next(iter(causes), lead.verdict.cause):
            yield Item("Cause", [cause.text])
        if found and is_exact and (good := found.last_good.commit) and (bad := found.first_bad.commit):
            lines = self._commits.changed_lines(good, bad)
            lines.sort(key=lambda line: not (cause and f"{Path(line.path).name}:" in cause.text))
            for path, number, text in lines[:_MOST_LINES]:
                link = self._commits.link("blob", bad, path)
                yield Item("Changed", [f"{path}:{number}", text[:_LONGEST_LINE]], link and f"{link}#L{number}")

    def _reproducing(self, lead: Change) -> str | None:
        """Both runs are in the history, with their locks and commits."""
        found, settings = self.incident.findings.bisection, self.runtime.settings
        base, head = (run.folder for run in self.incident.ends_of(lead))
        if found and found.explanation and not found.is_spread:
            base, head = found.explanation.base, found.explanation.head
        with suppress(Failure, StopIteration):
            run = open_run(settings.results / head, self.runtime).run
            index = next(i for i, case in enumerate(run.cases) if case.title == lead.series.title)
            if not run.is_ingested:
                whole = run.cases[run.cases[index].whole_index(index)]
                suite = next((name for name in run.request.suites if Path(name).stem == whole.suite), whole.suite)
                only = re.sub(r"[^\w./=,+-]", "?", whole.title)  # a glob, so that no chat finds markup in it
                words = ["--base", base, "--head", head, "--suite", suite, "--only", only, *settings.results_as_flag]
                return shlex.join(["nightbench", "compare", *words])
        return None

    def outcome(self) -> str:
        ends = {change.ending.how for change in self.incident.changes if change.ending}
        return self.incident.state.capitalize() if ends <= {End.MENDED, End.ACCEPTED} else "Closed"

    def closing(self) -> Iterator[Item]:
        if self.incident.state is State.DISMISSED:
            yield Item("Dismissed", ["measured again side by side, the two builds do not differ"])
            return
        items = [item for change in sorted(self.incident.changes, key=lambda c: c.rank) for item in self._end(change)]
        yield from list({repr(item): item for item in items}.values())[: 2 * _MOST_CHANGES]

    def _end(self, change: Change) -> Iterator[Item]:
        name, ending = name_of(change.verdict), change.ending
        if not ending:
            yield Item(change.state.capitalize(), [name])
        elif ending.how is End.ACCEPTED:
            sha = change.newest.sha
            words = [name, "with check --accept", *(["at the commit", sha[:10]] if sha else [])]
            yield Item("Accepted", words, self._commits.link("commit", sha) if sha else "")
        elif ending.how is not End.MENDED or not ending.after:
            yield Item("Closed", [name, f"as {_ENDS[ending.how]}"])
        else:
            before, after, (was, now) = ending.before, ending.after, ending.values
            if before and before.sha and after.sha and before.sha != after.sha:
                yield self._commits_between("Mended by", before.sha, after.sha)
            if ending.packages:
                yield Item("Mended with", [describe_packages(ending.packages).replace("->", "to")])
            if before and before.build == after.build:
                yield Item("Mended", ["by itself, as neither the commit nor a package has changed"])
            values = f"went from {amount(was, ending.unit)} to {amount(now, ending.unit)}"
            yield Item("Now", [name, "is good again" if None in (was, now) else values, "in the run", after.id])
