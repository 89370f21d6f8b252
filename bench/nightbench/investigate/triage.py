"""`triage`: each incident is confirmed, bisected and explained, as far as the time goes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from nightbench.base.errors import CleanupIncomplete, Failure, GuardianLost, UploadFailure
from nightbench.guard.runtime import Runtime
from nightbench.history.notes import TRIAGE, Notes
from nightbench.investigate.bisection.search import NothingToFind, bisect_runs
from nightbench.investigate.confirming import CLEARED, CONFIRMED, measure_again
from nightbench.judge.checked import Checked
from nightbench.judge.incidents import Incident
from nightbench.measure.source import git
from nightbench.measure.upload import history_destinations, upload_runs
from nightbench.model.series import RunInfo
from nightbench.model.verdict import Doubt, Outcome

_MOST_CASES = 2
_OUT_OF_TIME = "the budget is spent; the next triage goes on from here"


@dataclass
class Dossier:
    """What is known of one incident."""

    incident: Incident
    until: Mapping[str, RunInfo] = field(default_factory=dict)  # by series: the last run before its next incident
    measured: dict[str, dict[str, Any]] = field(default_factory=dict)  # by series: its verdict after pairs
    heads: dict[str, str] = field(default_factory=dict)  # by series: the bad run that those pairs measured
    traced: str | None = None  # the series that the next three are about
    progress: dict[str, Any] | None = None  # of the bisection
    bisection: dict[str, Any] | None = None  # `bisect`'s document, once it is finished
    dead_end: str | None = None  # why the bisection cannot be finished
    not_done: list[str] = field(default_factory=list)  # today; another day or runner may do it

    def __post_init__(self) -> None:
        """Where the traced series has been mended and others have not, they have another cause."""
        if self.traced not in self.incident.series:
            self.traced = self.progress = self.bisection = self.dead_end = None

    @property
    def suspects(self) -> list[Checked]:
        """The worst change of each of its worst cases, where two runs can show it."""
        worst = {change.history: change for change in reversed(self.incident.changes)}
        chosen = [change for change in self.incident.changes if worst[change.history] is change][:_MOST_CASES]
        return [
            c
            for c in chosen
            if c.before and c.newest.built and c.verdict.verdict in (Outcome.REGRESSED, Outcome.FAILED)
        ]

    @property
    def unmeasured(self) -> list[Checked]:
        return [c for c in self.suspects if c.verdict.series not in self.measured or self._is_outdated(c)]

    def ends(self, change: Checked) -> tuple[RunInfo, RunInfo]:
        """The good and the bad run to measure, or to bisect between once their pairs have confirmed it."""
        assert change.before and change.first
        head = self._latest(change) if self._is_outdated(change) else self._head(change)
        return change.before, head if head and head.time >= change.first.time else self._latest(change)

    def _latest(self, change: Checked) -> RunInfo:
        """A later shift has an incident of its own, and must not confirm this one too."""
        return self.until.get(change.verdict.series, change.newest)

    def _head(self, change: Checked) -> RunInfo | None:
        """None if the run that was measured has left the history. A drift is too small to see where it began."""
        if name := self.heads.get(change.verdict.series):
            return next((point.run for point in change.history.points if point.run.id == name), None)
        return self._latest(change) if change.gradual else change.first

    def _reason(self, change: Checked) -> str:
        return str(self.measured.get(change.verdict.series, {}).get("reason", ""))

    def _is_outdated(self, change: Checked) -> bool:
        """A clearing holds only for the build that it measured: a real slowdown may follow a noisy night."""
        if not self._reason(change).startswith(CLEARED):
            return False
        head, latest = self._head(change), self._latest(change)
        if not head:
            return self.heads.get(change.verdict.series) != latest.id
        differs = latest.dirty or (head.sha, head.packages) != (latest.sha, latest.packages)
        return differs and latest.time > head.time

    def _found(self, change: Checked) -> str:
        reason = "" if self._is_outdated(change) else self._reason(change)
        is_recurring = change.verdict.verdict is Outcome.FAILED and change.first is not change.newest
        return next(
            (
                word
                for word in (CONFIRMED, CLEARED)
                if reason.startswith(word) and not (is_recurring and word == CLEARED)
            ),
            "",
        )

    @property
    def confirmed(self) -> Checked | None:
        return next((change for change in self.incident.changes if self._found(change) == CONFIRMED), None)

    @property
    def status(self) -> str:
        if self.confirmed:
            return "explained" if self.bisection else "confirmed"
        worst_is_measured = self.suspects[:1] == list(self.incident.changes[:1])
        return (
            "dismissed"
            if worst_is_measured and all(self._found(c) == CLEARED for c in self.suspects)
            else "unconfirmed"
        )

    def learnt(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in ("measured", "heads", "traced", "progress", "bisection", "dead_end")}

    def as_json(self) -> dict[str, Any]:
        not_done = [*self.not_done, *filter(None, [self.dead_end])]
        measured = [verdict for series, verdict in self.measured.items() if series in self.incident.series]
        found = {"status": self.status, "measured": measured, "bisect": self.bisection}
        return self.incident.as_json() | found | {"not_done": not_done}


def read_dossiers(incidents: Sequence[Incident], notes: Notes) -> list[Dossier]:
    shifts: dict[str, list[RunInfo]] = {}  # by series: the last run before each of its shifts
    for change in (change for incident in incidents for change in incident.changes):
        if change.before:
            shifts.setdefault(change.verdict.series, []).append(change.before)

    def until(incident: Incident) -> Iterator[tuple[str, RunInfo]]:
        for change in incident.changes:
            series, first = change.verdict.series, change.first or change.newest
            if later := [run for run in shifts.get(series, ()) if run.time >= first.time and run is not change.before]:
                yield series, min(later, key=lambda run: run.time)

    return [Dossier(incident, dict(until(incident)), **notes.newest.get(incident.id, {})) for incident in incidents]


def standing_incidents(dossiers: Sequence[Dossier]) -> list[Incident]:
    return [dossier.incident for dossier in dossiers if dossier.status != "dismissed"]


def without_dismissed(checks: Sequence[Checked], dossiers: Sequence[Dossier]) -> list[Checked]:
    dismissed = {id(change) for one in dossiers if one.status == "dismissed" for change in one.incident.changes}
    reason = f"{CLEARED}: measured again, the worst cases of its incident show no change"
    return [c.decided(c.verdict.held_back(reason, Doubt.CLEARED)) if id(c) in dismissed else c for c in checks]


class Triage:
    def __init__(self, incidents: Sequence[Incident], runtime: Runtime) -> None:
        self._runtime, self._notes = runtime, Notes(TRIAGE, runtime)
        self._deadline = time.monotonic() + runtime.settings.budget
        self.dossiers = read_dossiers(incidents, self._notes)

    def to_confirm(self) -> list[Dossier]:
        return [dossier for dossier in self.dossiers if not dossier.confirmed and dossier.unmeasured]

    def to_bisect(self) -> list[Dossier]:
        return [dossier for dossier in self.dossiers if dossier.status == "confirmed" and not dossier.dead_end]

    def run(self) -> None:
        """All are confirmed before any is bisected, so that one long bisection leaves no false alarm standing."""
        waiting = self.to_confirm()
        for position, dossier in enumerate(waiting):
            with self._step(dossier, "confirm"):
                self._confirm(dossier, self._left() / (len(waiting) - position))
        for dossier in self.to_bisect():
            with self._step(dossier, "bisect"):
                self._bisect(dossier)

    def _left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise Failure(_OUT_OF_TIME)
        return left

    @contextmanager
    def _step(self, dossier: Dossier, doing: str) -> Iterator[None]:
        """One incident's trouble does not keep the others from their turn."""
        self._runtime.console.step(f"Incident {dossier.incident.id}: {doing}")
        try:
            yield
        except (CleanupIncomplete, GuardianLost, UploadFailure):
            raise
        except Failure as failure:
            dossier.not_done.append(f"could not {doing} it: {str(failure).splitlines()[0]}")
        finally:
            self._runtime.guard.end_task()  # frees its environments for the next step

    def _save(self, dossier: Dossier) -> None:
        self._notes.write(dossier.incident.id, dossier.learnt())

    def _confirm(self, dossier: Dossier, seconds: float) -> None:
        """A suspect whose first bad run is cleared comes up once more, if a newer run is of another build."""
        deadline, put_off = time.monotonic() + seconds, set[str]()
        while suspects := [suspect for suspect in dossier.unmeasured if suspect.verdict.series not in put_off]:
            share = min(self._left(), deadline - time.monotonic()) / len(suspects)
            began, suspect = time.monotonic(), suspects[0]
            good, bad = dossier.ends(suspect)
            [verdict] = measure_again(good, bad, [suspect], self._runtime.with_settings(budget=max(0.0, share)))
            if not verdict.reason.startswith((CONFIRMED, CLEARED)):
                why = verdict.reason.removeprefix(f"{suspect.verdict.reason}; ")
                dossier.not_done.append(f"could not confirm it on {verdict.case}: {why}")
                if time.monotonic() - began > share / 2:
                    put_off.add(verdict.series)  # more time may decide it
                    continue
            if bad is not suspect.first:
                verdict = replace(verdict, reason=f"{verdict.reason}; measured on the later run {bad.id}")
            dossier.measured[verdict.series], dossier.heads[verdict.series] = verdict.as_json(), bad.id
            self._save(dossier)
            if dossier.confirmed:
                return

    def _bisect(self, dossier: Dossier) -> None:
        change = dossier.confirmed
        assert change
        good, bad = (run.folder for run in dossier.ends(change))
        assert good and bad
        if dossier.traced != change.verdict.series:
            dossier.traced, dossier.progress = change.verdict.series, None

        def save(progress: dict[str, Any]) -> None:
            dossier.progress = progress
            self._save(dossier)

        try:
            found = bisect_runs(good, bad, change.verdict, self._runtime, dossier.progress, save, self._left())
        except NothingToFind as failure:
            dossier.dead_end = f"could not bisect it: {failure}"
        else:
            if not found["finished"]:
                raise Failure(_OUT_OF_TIME)
            if (commit := found["first_bad"].get("commit")) and commit != found["last_good"].get("commit"):
                found["subject"] = git(self._runtime, "log", "-1", "--format=%s", commit)
            if explanation := found["explanation"]:  # so that anyone can run `explain --out` on them
                runs = [self._runtime.settings.results / explanation[side] for side in ("base", "head")]
                upload_runs(runs, history_destinations(self._runtime), self._runtime)
            dossier.bisection = found
        dossier.progress = None
        self._save(dossier)
