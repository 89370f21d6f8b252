"""`triage`: each incident is confirmed, bisected and explained, as far as the time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nightbench.base.errors import CleanupIncomplete, Failure, GuardianLost, UploadFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.notes import IncidentNotes
from nightbench.investigate.bisection.search import NothingToFind, trace_between
from nightbench.investigate.confirming import measure_again
from nightbench.judge.night import Night
from nightbench.measure.upload import history_destinations, send_unsent, upload_runs
from nightbench.model.bisection import Progress
from nightbench.model.incident import Change, Findings, Incident, Kind, State
from nightbench.model.series import RunRef

_OUT_OF_TIME = "the budget is spent; the next triage goes on from here"


class Triage:
    def __init__(self, night: Night, notes: IncidentNotes, runtime: Runtime) -> None:
        self._night, self._notes, self._runtime = night, notes, runtime
        self._deadline = time.monotonic() + runtime.settings.budget

    def to_confirm(self) -> list[Incident]:
        return [incident for incident in self._night.shown if incident.state is State.OPEN and _unmeasured(incident)]

    def to_bisect(self) -> list[Incident]:
        return [i for i in self._night.shown if i.state is State.CONFIRMED and not i.findings.dead_end]

    def run(self) -> None:
        """All are confirmed before any is bisected, so that one long bisection leaves no false alarm standing."""
        waiting = self.to_confirm()
        for position, incident in enumerate(waiting):
            with self._step(incident, "confirm"):
                self._confirm(incident, self._left() / (len(waiting) - position))
        for incident in self.to_bisect():
            with self._step(incident, "bisect"):
                self._bisect(incident)

    def _left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise Failure(_OUT_OF_TIME)
        return left

    @contextmanager
    def _step(self, incident: Incident, doing: str) -> Iterator[None]:
        """One incident's trouble does not keep the others from their turn."""
        self._runtime.console.step(f"Incident {incident.id}: {doing}")
        try:
            yield
        except (CleanupIncomplete, GuardianLost, UploadFailure):
            raise
        except Failure as failure:
            incident.not_done.append(f"could not {doing} it: {str(failure).splitlines()[0]}")
        finally:
            self._runtime.guard.end_task()  # frees its environments for the next step

    def _save(self, incident: Incident) -> None:
        self._notes.save_findings(incident)
        send_unsent(self._runtime)

    def _confirm(self, incident: Incident, seconds: float) -> None:
        """Case by case, the worst first, until one is confirmed. Each may take half of the time that is left."""
        deadline, put_off = time.monotonic() + seconds, set[Change]()
        while incident.state is State.OPEN and (waiting := [c for c in _unmeasured(incident) if c not in put_off]):
            self._left()
            if (left := deadline - time.monotonic()) <= 0:
                raise Failure(_OUT_OF_TIME)
            good, bad = _ends(incident, waiting[0])
            case = waiting[0].series.for_metric(None)
            suspects = [c for c in waiting if c.series.for_metric(None) == case and _ends(incident, c)[1].id == bad.id]
            began, share = time.monotonic(), left if suspects == waiting else left / 2
            retests = measure_again(good, bad, suspects, self._runtime.with_settings(budget=share))
            for change, retest in zip(suspects, retests, strict=True):
                if retest.state is State.OPEN and time.monotonic() - began > share / 2:
                    incident.not_done.append(f"could not confirm it on {change.verdict.case} in its share of the time")
                    put_off.add(change)
                else:
                    others = (other for other in incident.findings.retests if other.series != retest.series)
                    incident.findings.retests = [*others, retest]
            self._save(incident)

    def _bisect(self, incident: Incident) -> None:
        confirmed = (change for change in incident.open if incident.state_of(change) is State.CONFIRMED)
        change = min(confirmed, key=lambda change: change.rank)
        if incident.findings.traced != change.series:
            incident.findings = Findings(incident.findings.retests, change.series)
        findings, runtime, results = incident.findings, self._runtime, self._runtime.settings.results
        good, bad = (results / run.folder for run in _ends(incident, change))

        def save(progress: Progress) -> None:
            findings.progress = progress
            self._save(incident)

        try:
            found = trace_between(good, bad, change.verdict, runtime, findings.progress, save, self._left())
        except NothingToFind as failure:
            findings.dead_end = f"could not bisect it: {failure}"
        else:
            if not found.finished:
                raise Failure(_OUT_OF_TIME)
            if explanation := found.explanation:  # so that anyone can run `explain --out` on them
                runs = [results / explanation.base, results / explanation.head]
                upload_runs(runs, history_destinations(runtime), runtime)
            findings.bisection = found
        findings.progress = None
        self._save(incident)


def _unmeasured(incident: Incident) -> list[Change]:
    """Of the changes that two runs can show. One whose dismissal is outdated comes up again."""
    suspects = (change for change in incident.shown if change.last_good and change.kind in (Kind.WORSE, Kind.FAILED))
    return [change for change in suspects if not incident.retest_of(change) or incident.is_outdated(change)]


def _ends(incident: Incident, change: Change) -> tuple[RunRef, RunRef]:
    """The good and the bad run to measure, or to bisect between. A drift is too small to see where it began."""
    assert change.last_good
    if (retest := incident.retest_of(change)) and not incident.is_outdated(change):
        return change.last_good, retest.bad
    return change.last_good, change.newest if retest or change.gradual else change.first_bad
