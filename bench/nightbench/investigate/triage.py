"""`triage`: each incident is confirmed, bisected and explained, as far as the time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from nightbench.base.errors import CleanupIncomplete, Failure, GuardianLost, UploadFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.notes import IncidentNotes
from nightbench.investigate.bisection.halving import NothingToFind
from nightbench.investigate.bisection.search import trace_between
from nightbench.investigate.confirming import measure_again, measure_on_culprit, other_suspects, require_own_pool
from nightbench.judge.incidents import join_by_culprit
from nightbench.judge.night import Night
from nightbench.machine.host import cpu_model
from nightbench.measure.upload import history_destinations, send_unsent, upload_runs
from nightbench.model.bisection import Progress
from nightbench.model.incident import Change, Findings, Incident, Kind, State

_UNPROVEN, _KEPT_SHARE = (State.OPEN, State.DISMISSED), 1 / 3
_OUT_OF_TIME = "the budget is spent; the next triage goes on from here"


class Triage:
    def __init__(self, night: Night, notes: IncidentNotes, runtime: Runtime, deadline: float) -> None:
        """The deadline is on the monotonic clock."""
        self._night, self._notes, self._runtime, self._deadline = night, notes, runtime, deadline

    def to_confirm(self) -> list[Incident]:
        return [incident for incident in self._night.shown if incident.state in _UNPROVEN and _unmeasured(incident)]

    def to_bisect(self) -> list[Incident]:
        """Also those whose package is known, and whose search inside it has not ended. They come last."""
        confirmed = [i for i in self._night.shown if i.state is State.CONFIRMED]
        begun = [i for i in self._night.shown if i.state is State.EXPLAINED and i.findings.progress]
        return [i for i in (*confirmed, *begun) if _to_trace(i) and not i.findings.dead_end]

    def seconds_for_watching(self) -> float:
        """An incident that waits keeps a part of the budget."""
        kept = _KEPT_SHARE * self._runtime.settings.budget if self.to_confirm() or self.to_bisect() else 0
        return self._deadline - time.monotonic() - kept

    def run(self) -> None:
        """All are confirmed before any is bisected, so that one long bisection leaves no false alarm standing."""
        waiting = self.to_confirm()
        for position, incident in enumerate(waiting):
            with self._step(incident, "confirm"):
                self._confirm(incident, self._left() / (len(waiting) - position))
        for incident in self.to_bisect():
            with self._step(incident, "bisect"):
                self._bisect(incident)
                if same := join_by_culprit(incident, self._night):
                    self._save(same, incident)
        for incident in self._night.shown:
            if incident.findings.on_culprit is None and (others := other_suspects(incident, self._night)):
                with self._step(incident, "measure the other cases of"):
                    measure_on_culprit(incident, others, self._night, self._runtime.with_settings(budget=self._left()))
                    self._save(incident)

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

    def _save(self, *incidents: Incident) -> None:
        """Their findings, and then their changes where those are other than before."""
        for incident in incidents:
            self._notes.save_findings(incident)
        self._notes.save_changed(incidents)
        send_unsent(self._runtime)

    def _confirm(self, incident: Incident, seconds: float) -> None:
        """Case by case, the worst first, until one is confirmed. Each may take half of the time that is left."""
        deadline, put_off = time.monotonic() + seconds, set[Change]()
        while incident.state in _UNPROVEN and (waiting := [c for c in _unmeasured(incident) if c not in put_off]):
            self._left()
            if (left := deadline - time.monotonic()) <= 0:
                raise Failure(_OUT_OF_TIME)
            good, bad = incident.ends_of(waiting[0])
            require_own_pool(bad, self._night)
            case = waiting[0].series.for_metric(None)
            suspects = [c for c in waiting if c.series.for_metric(None) == case and incident.ends_of(c)[1].id == bad.id]
            began, share = time.monotonic(), left if suspects == waiting else left / 2
            retests = measure_again(good, bad, suspects, self._runtime.with_settings(budget=share))
            for change, retest in zip(suspects, retests, strict=True):
                if retest.state is State.OPEN and time.monotonic() - began > share / 2:
                    incident.not_done.append(f"could not confirm it on {change.verdict.case} in its share of the time")
                    put_off.add(change)
                else:
                    incident.findings.note(retest)
            self._save(incident)

    def _bisect(self, incident: Incident) -> None:
        change = min(_to_trace(incident), key=lambda change: change.rank)
        require_own_pool(change.first_bad, self._night)
        if incident.findings.traced != change.series:
            incident.findings = Findings(incident.findings.retests, change.series)
        findings, runtime, results = incident.findings, self._runtime, self._runtime.settings.results
        good, bad = (results / run.folder for run in incident.ends_of(change))
        is_other_cpu = any(r.cpu not in ("", cpu_model()) for r in findings.retests if r.series == change.series)
        if is_other_cpu and findings.progress:
            findings.progress.target, findings.progress.inside = None, {}  # the ends may differ by less on this model

        def save(progress: Progress) -> None:
            findings.progress = progress
            self._save(incident)

        try:
            found = trace_between(good, bad, change.verdict, runtime, findings.progress, save, self._left())
        except NothingToFind as failure:
            if is_other_cpu:
                why = "this machine has another CPU model than the one that confirmed it"
                raise Failure(f"{why}, and {failure}") from None
            findings.dead_end = f"could not bisect it: {failure}"
        else:
            if not (found.finished or found.culprit.packages):
                raise Failure(_OUT_OF_TIME)
            if explanation := found.explanation:  # so that anyone can run `explain --out` on them
                runs = [results / explanation.base, results / explanation.head]
                upload_runs(runs, history_destinations(runtime), runtime)
            if found.finished or found.culprit.files or not findings.bisection:  # else an earlier triage got as far
                findings.bisection = found
            if not found.finished:
                self._save(incident)
                raise Failure(_OUT_OF_TIME)
        findings.progress = None
        self._save(incident)


def _to_trace(incident: Incident) -> list[Change]:
    """A drift that pairs found has no first bad build: each of its steps was measured, and was small."""
    confirmed = (change for change in incident.open if incident.state_of(change) is State.CONFIRMED)
    return [change for change in confirmed if not (change.paired and change.gradual)]


def _unmeasured(incident: Incident) -> list[Change]:
    """Of the changes that two runs can show. A dismissal that is outdated, or another model's, does not count."""

    def is_due(change: Change) -> bool:
        if not (retest := incident.retest_of(change)):
            return True
        is_own_model_now = retest.cpu not in ("", retest.bad.hardware) and cpu_model() == retest.bad.hardware
        return incident.is_outdated(change) or (is_own_model_now and not change.verdict.blind)

    kinds = (Kind.WORSE, Kind.CHANGED, Kind.FAILED)
    return [change for change in incident.shown if change.last_good and change.kind in kinds and is_due(change)]
