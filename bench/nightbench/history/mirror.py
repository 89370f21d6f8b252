"""The folder in the cache that mirrors a remote history, and the ledger of what the remote has had of it.

No run is ever removed from it, as it may be the last copy.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from nightbench.base import files
from nightbench.base.errors import BadInput, UploadFailure, failing_as
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.notes import NOTE_FOLDERS, note_files
from nightbench.model.run import RunStatus
from nightbench.stores.base import HistoryStore

_OWN = ".mirror"
_NEWEST_RESUMED = 20  # so many records are compared with what was sent, in case they were resumed since


class Copy(NamedTuple):
    version: str  # of the remote file, or empty if we may not ask
    sha256: str  # of the file here


def record_key(name: str) -> str:
    return f"{name}/{store.RECORD}"


def is_record(key: str) -> bool:
    return key.partition("/")[2] == store.RECORD


class Mirror:
    def __init__(self, remote: HistoryStore, runtime: Runtime) -> None:
        self.remote, self.folder, self._guard = remote, runtime.settings.results, runtime.guard
        self.own = self.folder / _OWN
        self.ledger: dict[str, Copy] = {}
        self.lacking: list[str] = []  # the runs that the remote had, and has no longer
        self.lost_notes = self.own / "lost"

    @contextmanager
    def held(self) -> Iterator[None]:
        with failing_as(UploadFailure, f"mirror {self.remote} in {self.folder}"):
            self.own.mkdir(parents=True, exist_ok=True)
            with files.locked(self.own / "lock", lambda: None):
                stored = files.read_json_object(self.own / "ledger.json")
                self.ledger = {key: Copy(*copy) for key, copy in (stored or {}).items()}
                before = dict(self.ledger)
                try:
                    yield
                finally:
                    if self.ledger != before:
                        files.write_json(self.own / "ledger.json", self.ledger)

    @contextmanager
    def incoming(self) -> Iterator[Path]:
        """A folder for downloads, which the cleanup removes after a kill."""
        path = files.partial_name(self.own / "incoming")
        entry = self._guard.remove_at_end(path) if self._guard.journal else None
        try:
            path.mkdir()
            yield path
        finally:
            files.remove(path)
            if entry:
                entry.finish()

    def version_here(self, key: str) -> str | None:
        return self.ledger[key].version if key in self.ledger and os.path.exists(f"{self.folder}/{key}") else None

    def is_unsent(self, key: str) -> bool:
        """Whether the file here is not, as far as we know, what the remote has."""
        path = self.folder / key
        return path.exists() and (key not in self.ledger or self.ledger[key].sha256 != files.sha256_of(path))

    def note(self, key: str, version: str) -> None:
        self.ledger[key] = Copy(version, files.sha256_of(self.folder / key))

    def note_sent(self, keys: Sequence[str]) -> None:
        """A file that the remote does not show yet stays unsent, or the next look would take it for deleted."""
        versions = dict.fromkeys(keys, "")
        with suppress(UploadFailure):  # a role may write without reading
            versions = self.remote.versions(keys)
        for key, version in versions.items():
            self.note(key, version)

    def fetch(self, keys: Sequence[str], is_tracked: bool = True) -> dict[str, str]:
        """Returns the versions of those that exist. Records and notes are tracked; a run's other files go with it."""
        versions: dict[str, str] = {}
        if not keys:
            return versions
        with self.incoming() as folder:
            for key, version, path in self.remote.fetch(keys, folder):
                versions[key], target = version, self.folder / key
                if is_record(key) and self._is_ahead(target, path):
                    continue
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)
                if is_tracked:
                    self.note(key, version)
        return versions

    @staticmethod
    def _is_ahead(ours: Path, theirs: Path) -> bool:
        """A run that we have resumed since its upload holds more than the remote's copy."""
        with suppress(BadInput):
            run, other = store.read_run(ours.parent), files.read_json_object(theirs) or {}
            return run.status is RunStatus.RUNNING or len(run.resumed) > len(other.get("resumed", []))
        return False

    def note_lacking(self, present: Mapping[str, object]) -> None:
        """What has left the remote no longer counts. Notes that left it together with runs are kept aside."""
        gone = sorted(self.ledger.keys() - present.keys())
        records = [key for key in gone if is_record(key) and self.version_here(key) is not None]
        self.lacking = [key.partition("/")[0] for key in records if not self.is_unsent(key)]
        for key in (key for key in gone if key.partition("/")[0] not in self.lacking):
            if not is_record(key) and (self.folder / key).exists():
                if self.lacking:
                    os.renames(self.folder / key, self.lost_notes / key)
                else:
                    (self.folder / key).unlink()
            del self.ledger[key]

    def unsent_notes(self) -> list[str]:
        keys = (f"{name}/{path.name}" for name in NOTE_FOLDERS for path in note_files(self.folder, name))
        return [key for key in keys if key not in self.ledger]

    def unsent_runs(self) -> list[Path]:
        """Those of the history that have ended. A comparison's runs are sent only when something cites them."""
        folders, found = store.run_folders(self.folder), []
        for folder in folders:
            key = record_key(folder.name)
            if key not in self.ledger or (folder in folders[-_NEWEST_RESUMED:] and self.is_unsent(key)):
                with suppress(BadInput):
                    if not (run := store.read_run(folder)).purpose and run.status is not RunStatus.RUNNING:
                        found.append(folder)
        return found

    def take_back_lost_notes(self) -> None:
        for path in self.lost_notes.glob("*/*.json"):
            os.renames(path, self.folder / path.relative_to(self.lost_notes))
