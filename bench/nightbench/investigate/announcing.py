"""Who is told what: one message when an incident opens, one when there is news, and one when it is over."""

from collections.abc import Iterator, Sequence
from typing import Any

from nightbench.base import files
from nightbench.base.errors import UploadFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.notes import NOTIFIED, Notes
from nightbench.investigate.endings import Endings
from nightbench.investigate.triage import Dossier
from nightbench.judge.checked import Checked
from nightbench.notify.message import Message, Target
from nightbench.report.triage import culprit_of, incident_lines, incident_title

# What a target was told of one incident: its thread, handle, title, series, what was wrong, and whether it is open.
Told = dict[str, Any]


class Teller:
    def __init__(
        self, dossiers: Sequence[Dossier], checks: Sequence[Checked], endings: Endings, runtime: Runtime
    ) -> None:
        self._dossiers, self._endings, self._runtime = dossiers, endings, runtime
        self._verdicts = {checked.verdict.series: checked.verdict for checked in checks}
        self._notes = Notes(NOTIFIED, runtime)
        self.sent: list[dict[str, str]] = []

    def tell(self, targets: Sequence[Target]) -> None:
        """What is not delivered is not noted, so the next triage makes up for it."""
        problems = []
        for target in targets:
            try:
                self._tell(target)
            except UploadFailure as failure:
                problems.append(f"{failure}. The next triage tries again")
        if problems:
            raise UploadFailure("\n".join(problems))

    def _tell(self, target: Target) -> None:
        known = {told["incident"]: told for told in self._notes.newest.values() if told["target"] == target.key}
        current = {dossier.incident.id for dossier in self._dossiers}
        gone = [told for name, told in known.items() if told["is_open"] and name not in current]
        for dossier in self._dossiers:
            told = known.get(dossier.incident.id) or _continued(dossier, gone)
            if dossier.status != "dismissed":
                self._announce(dossier, told, target)
            elif told and told["is_open"]:
                self._close(told, target, "Dismissed", "Measured again side by side, the two builds do not differ.")
        for told in gone:
            if self._endings.is_over(told["incident"], told.get("wrongs", [])):
                self._close(told, target, "Over", "\n".join(self._ending(told)))

    def _announce(self, dossier: Dossier, told: Told | None, target: Target) -> None:
        incident, document = dossier.incident, dossier.as_json()
        link = (dossier.bisection or {}).get("commits")
        thread, handle = (told["thread"], told["handle"]) if told else (incident.id, None)
        title = incident_title(incident, document)
        text = "\n".join(incident_lines(incident, document, self._runtime.settings.results_as_flag))
        message = Message(thread, title, text, [link["url"]] if link else [])
        news = files.short_digest([dossier.status, dossier.bisection and culprit_of(dossier.bisection)])
        if not (told and told["is_open"]):
            handle, event = target.open(message, handle), "opened"
        elif news != told["news"] and dossier.status != "unconfirmed":
            target.update(message, handle)
            event = "updated"
        elif told["incident"] == incident.id:
            return
        else:
            news, event = told["news"], ""
        wrongs = [list(self._endings.describe(change)) for change in incident.changes]
        content = {"incident": incident.id, "thread": thread, "handle": handle, "title": title, "news": news}
        self._note(content | {"series": incident.series, "wrongs": wrongs, "is_open": True}, target, event)

    def _close(self, told: Told, target: Target, word: str, text: str) -> None:
        target.close(Message(told["thread"], f"{word}: {told['title']}", text), told["handle"], word == "Over")
        self._note(told | {"is_open": False}, target, "closed")

    def _note(self, told: Told, target: Target, event: str) -> None:
        self._notes.write(f"{target.key} {told['thread']}", told | {"target": target.key})
        if event:
            self.sent.append({"incident": told["incident"], "to": target.name, "event": event})
            self._runtime.console.line(f"Told {target.name}: incident {told['incident']} is {event}")

    def _ending(self, told: Told) -> Iterator[str]:
        yield "It is mended, accepted or muted, its cases are retired, or its first bad run is excluded."
        for verdict in [self._verdicts[name] for name in told["series"] if name in self._verdicts][:3]:
            yield f"{verdict.case}, {verdict.metric}: {verdict.verdict} ({verdict.reason})"


def _continued(dossier: Dossier, gone: list[Told]) -> Told | None:
    """More nights can move the start of a change, and so its id. The same series stay the same story."""
    told = next((told for told in gone if not set(told["series"]).isdisjoint(dossier.incident.series)), None)
    if told:
        gone.remove(told)
    return told
