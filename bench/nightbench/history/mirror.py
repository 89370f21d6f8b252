"""The folder in the cache that mirrors a remote history, and the ledger of what in it the remote has too.

Only a file that is in the ledger, unchanged, is ever removed. So a run that was not uploaded yet is never lost.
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
from nightbench.model.run import RunStatus
from nightbench.stores.base import HistoryStore

_OWN = ".mirror"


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

    @contextmanager
    def held(self) -> Iterator[None]:
        with failing_as(UploadFailure, f"mirror {self.remote} in {self.folder}"):
            self.own.mkdir(parents=True, exist_ok=True)
            with files.locked(self.own / "lock", lambda: None):
                stored = files.read_json_object(self.own / "ledger.json")
                self._has_ledger = stored is not None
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

    def drop_all_but(self, present: Mapping[str, object]) -> None:
        """Removes what has been deleted from the remote."""
        for key in self.ledger.keys() - present.keys():
            if not self.is_unsent(key):
                (self.folder / key).unlink(missing_ok=True)
                if is_record(key):
                    files.remove((self.folder / key).parent)
            del self.ledger[key]
        if not self._has_ledger:
            self._set_aside_unlisted(present)

    def _set_aside_unlisted(self, present: Mapping[str, object]) -> None:
        """Earlier releases kept no ledger. A record that names logs and lies alone in its folder was fetched."""
        for folder in store.run_folders(self.folder):
            if record_key(folder.name) not in present and os.listdir(folder) == [store.RECORD]:
                with suppress(BadInput):
                    if any(case.log is not None for case in store.read_run(folder).cases):
                        folder.rename(self.own / f"deleted-{folder.name}")
