"""The notes beside the runs. Each is a small file that is written once under a name of its own, so that people and
runners who share a history never overwrite each other.
"""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.base import files, signals
from nightbench.base.errors import BadInput, RunFailure, failing_as
from nightbench.base.masking import mask_document
from nightbench.guard.runtime import Runtime
from nightbench.history import store, upgrade
from nightbench.model.incident import Acceptance, Acceptances, Delivery, Findings, Incident
from nightbench.model.series import Histories
from nightbench.model.watch import Watched, Watchlist

ACCEPTED, EXCLUDED, INCIDENTS, TRIAGE, NOTIFIED = "accepted", "excluded", "incidents", "triage", "notified"
WATCHED = "watched"
NOTE_FOLDERS = (ACCEPTED, EXCLUDED, INCIDENTS, TRIAGE, NOTIFIED, WATCHED)


def note_files(results: Path, folder: str) -> list[Path]:
    return sorted((results / folder).glob("[!.]*.json"))


def _write(folder: str, document: dict[str, Any], runtime: Runtime) -> None:
    path = runtime.settings.results / folder / f"{store.new_id(folder)}.json"
    with signals.deferred(), failing_as(RunFailure, f"write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with runtime.guard.temporary(files.partial_name(path)) as partial:
            files.write_json(partial, mask_document(document))
            partial.replace(path)


@dataclass(frozen=True)
class Exclusion:
    run: str
    why: str  # empty where the run counts again
    replaces: list[str]  # the names of earlier notes, so that no clock decides their order


def _exclusions(results: Path) -> dict[str, Exclusion]:
    notes = {path.name: upgrade.read(Exclusion, path) for path in note_files(results, EXCLUDED)}
    replaced = {name for note in notes.values() for name in note.replaces}
    return {name: note for name, note in notes.items() if note.why and name not in replaced}


def excluded_runs(results: Path) -> dict[str, str]:
    """By the run's id, why."""
    return {note.run: note.why for note in _exclusions(results).values()}


def save_exclusion(run: str, why: str, runtime: Runtime) -> None:
    earlier = [name for name, note in _exclusions(runtime.settings.results).items() if note.run == run]
    _write(EXCLUDED, upgrade.stored(Exclusion(run, why, earlier)), runtime)


def load_acceptances(results: Path, histories: Histories) -> list[Acceptance]:
    notes = (upgrade.read(Acceptances, path, histories) for path in note_files(results, ACCEPTED))
    return [acceptance for note in notes for acceptance in note.accepted]


def save_acceptances(acceptances: Sequence[Acceptance], runtime: Runtime) -> None:
    _write(ACCEPTED, upgrade.stored(Acceptances(list(acceptances))), runtime)


class IncidentNotes:
    """An incident, its findings and each of its deliveries are subjects. Of one subject, the highest number counts."""

    def __init__(self, histories: Histories, runtime: Runtime) -> None:
        self._runtime, self._numbers = runtime, dict[tuple[str, str], int]()
        self.damaged: list[str] = []  # why a note of `triage` cannot be read. No verdict depends on those
        stored = (upgrade.upgrade(Incident, *note, histories) for _, note in self._newest(INCIDENTS))
        incidents = {incident.id: incident for incident in stored}
        self._saved = {name: _gist(incident) for name, incident in incidents.items()}
        try:
            findings = {name: upgrade.upgrade(Findings, *note, histories) for name, note in self._newest(TRIAGE)}
            for _, note in self._newest(NOTIFIED):
                told = upgrade.upgrade(Delivery, *note, histories)
                if told.incident not in incidents:
                    incidents[told.incident] = upgrade.upgrade(Incident, *note, histories)
                incidents[told.incident].deliveries[told.target] = told
            for name, found in findings.items():
                incidents.setdefault(name, Incident(name)).findings = found
        except BadInput as error:
            self.damaged.append(str(error))
        self.incidents = list(incidents.values())

    def _newest(self, folder: str) -> Iterator[tuple[str, tuple[dict[str, Any], str]]]:
        """Each subject, with its content and the name of its file."""
        found = {}
        for path in note_files(self._runtime.settings.results, folder):
            note = files.read_json_object(path, upgrade.parse_json) or {}
            match note:
                case {"subject": str(subject), "number": int(number), "content": dict(content)}:
                    if number >= self._numbers.get((folder, subject), 0):
                        self._numbers[folder, subject] = number
                        found[subject] = (content | {"format": note.get("format")}, str(path))
                case _:
                    raise BadInput(f"{path} is damaged, or from a newer nightbench")
        return iter(found.items())

    def _write(self, folder: str, subject: str, content: dict[str, Any]) -> None:
        self._numbers[folder, subject] = number = self._numbers.get((folder, subject), 0) + 1
        note = {"format": content.pop("format"), "subject": subject, "number": number, "content": content}
        _write(folder, note, self._runtime)

    def save_changed(self, incidents: Sequence[Incident], with_findings: bool = False) -> bool:
        """Says whether there were any. A night that only repeats an incident writes nothing."""
        changed = [incident for incident in incidents if _gist(incident) != self._saved.get(incident.id, [])]
        for incident in changed:
            if with_findings:  # first, so that a kill leaves no change without its measurement
                self.save_findings(incident)
            self._write(INCIDENTS, incident.id, upgrade.stored(incident) | {"state": incident.state})
            self._saved[incident.id] = _gist(incident)
        return bool(changed)

    def save_findings(self, incident: Incident) -> None:
        self._write(TRIAGE, incident.id, upgrade.stored(incident.findings) | {"state": incident.state})

    def save_delivery(self, told: Delivery) -> None:
        self._write(NOTIFIED, f"{told.target} {told.thread}", upgrade.stored(told))

    def watchlist(self) -> dict[str, Watched]:
        """Only `triage` reads it."""
        notes = [upgrade.upgrade(Watchlist, *note) for _, note in self._newest(WATCHED)]
        self._watchlist = upgrade.stored(watchlist := notes[0] if notes else Watchlist({}))
        return watchlist.series

    def save_watchlist(self, series: dict[str, Watched], runs: Container[str]) -> None:
        """Without the series whose last run is no longer among the `runs`."""
        if upgrade.stored(Watchlist(series)) != self._watchlist:
            kept = {name: state for name, state in series.items() if state.last in runs}
            self._write(WATCHED, WATCHED, upgrade.stored(Watchlist(kept)))


def _gist(incident: Incident) -> list[object]:
    return [
        (c.series, c.kind, c.state, c.first_bad.id, c.paired and (c.newest.id, c.verdict.ratio))
        for c in incident.changes
    ]
