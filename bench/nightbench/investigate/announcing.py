"""Who is told what: one message when an incident opens, one when there is news, and one when it is over."""

import dataclasses
from collections.abc import Sequence

from nightbench.base.errors import UploadFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.notes import IncidentNotes
from nightbench.investigate.messages import Messages
from nightbench.judge.night import Night
from nightbench.measure.upload import send_unsent
from nightbench.model.incident import Delivery, Incident, State
from nightbench.notify.message import Message, Target

_MOST_FAILURES = 3  # of one target. One incident's trouble must not block the others, but a target may be down


class Announcer:
    def __init__(self, night: Night, notes: IncidentNotes, runtime: Runtime) -> None:
        self._night, self._notes, self._runtime = night, notes, runtime
        self._culprits = {incident: incident.findings.culprit for incident in night.incidents}  # before today's work
        self.sent: list[dict[str, str]] = []

    def tell(self, targets: Sequence[Target]) -> None:
        """What is not delivered is not noted, so the next triage makes up for it."""
        if problems := dict.fromkeys(problem for target in targets for problem in self._tell(target)):
            raise UploadFailure("\n".join(problems))

    def _tell(self, target: Target) -> list[str]:
        # A feature branch is its author's business, unless it is asked for.
        with_branches, problems = "branch" in self._night.rules.where.globs, []
        steps = [(self._announce, i) for i in self._night.standing if with_branches or not i.standing[0].branch]
        steps += [(self._close, i) for i in self._night.incidents if i.changes and not i.state.is_open]
        for step, incident in steps:
            try:
                step(incident, incident.deliveries.get(target.key), target)
            except UploadFailure as failure:
                problems.append(f"{failure}. The next triage tries again")
                if len(problems) == _MOST_FAILURES:
                    break
        return problems

    def _announce(self, incident: Incident, told: Delivery | None, target: Target) -> None:
        news, series = (incident.state, incident.news), [change.series for change in incident.standing]
        confirmed = {change.series for change in incident.standing if incident.state_of(change) is State.CONFIRMED}
        has_grown = bool(told and told.named and confirmed.difference(told.named))
        if not (told and told.state.is_open):
            send, event = target.open, "opened"
        elif has_grown or (
            incident.state is not State.OPEN and news != (told.state, told.culprit or self._culprits[incident])
        ):
            send, event = target.update, "updated"
        else:
            return
        thread, handle = (told.thread, told.handle) if told else (incident.id, None)
        texts = Messages(incident, self._runtime)
        message = Message(thread, texts.title(), list(texts.opening()))
        handle = send(message, handle)
        self._note(Delivery(incident.id, target.key, thread, handle, message.title, *news, series), target, event)

    def _close(self, incident: Incident, told: Delivery | None, target: Target) -> None:
        if told and told.state.is_open:
            texts = Messages(incident, self._runtime)
            message = Message(told.thread, f"{texts.outcome()}: {told.title}", list(texts.closing()))
            target.close(message, told.handle, incident.state is not State.DISMISSED)
            self._note(dataclasses.replace(told, state=incident.state), target, "closed")

    def _note(self, told: Delivery, target: Target, event: str) -> None:
        self._notes.save_delivery(told)
        self.sent.append({"incident": told.incident, "to": target.name, "event": event})
        self._runtime.console.line(f"Told {target.name}: incident {told.incident} is {event}")
        send_unsent(self._runtime)
