"""Who is told what: one message when an incident opens, one when there is news, and one when it is over."""

import dataclasses
from collections.abc import Sequence

from nightbench.base.errors import UploadFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.notes import IncidentNotes
from nightbench.judge.night import Night
from nightbench.measure.upload import send_unsent
from nightbench.model.incident import Delivery, Incident, State
from nightbench.notify.message import Message, Target
from nightbench.report.triage import closing_lines, incident_lines, incident_title


class Announcer:
    def __init__(self, night: Night, notes: IncidentNotes, runtime: Runtime) -> None:
        self._night, self._notes, self._runtime = night, notes, runtime
        self._culprits = {incident: incident.findings.culprit for incident in night.incidents}  # before today's work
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
        for incident in self._night.standing:
            # A feature branch is its author's business, unless it is asked for.
            if not incident.standing[0].branch or "branch" in self._night.rules.where.globs:
                self._announce(incident, incident.deliveries.get(target.key), target)
        for incident in self._night.incidents:
            told = incident.deliveries.get(target.key)
            if told and told.state.is_open and incident.changes and not incident.state.is_open:
                is_dismissed = incident.state is State.DISMISSED
                title = f"{'Dismissed' if is_dismissed else 'Over'}: {told.title}"
                text = "\n".join(closing_lines(incident, self._night))
                target.close(Message(told.thread, title, text), told.handle, not is_dismissed)
                self._note(dataclasses.replace(told, state=incident.state), target, "closed")

    def _announce(self, incident: Incident, told: Delivery | None, target: Target) -> None:
        bisection, news = incident.findings.bisection, (incident.state, incident.findings.culprit)
        thread, handle = (told.thread, told.handle) if told else (incident.id, None)
        text = "\n".join(incident_lines(incident, self._runtime.settings.results_as_flag))
        links = [bisection.commits.url] if bisection and bisection.commits else []
        message = Message(thread, incident_title(incident), text, links)
        if not (told and told.state.is_open):
            handle, event = target.open(message, handle), "opened"
        elif incident.state is not State.OPEN and news != (told.state, told.culprit or self._culprits[incident]):
            target.update(message, handle)
            event = "updated"
        else:
            return
        delivery = Delivery(incident.id, target.key, thread, handle, message.title, *news)
        self._note(delivery, target, event)

    def _note(self, told: Delivery, target: Target, event: str) -> None:
        self._notes.save_delivery(told)
        self.sent.append({"incident": told.incident, "to": target.name, "event": event})
        self._runtime.console.line(f"Told {target.name}: incident {told.incident} is {event}")
        send_unsent(self._runtime)
