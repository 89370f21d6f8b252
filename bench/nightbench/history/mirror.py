"""The folder in the cache that mirrors a remote history. No run is ever removed from it, as it may be the last copy.

A ledger says which of its files the remote has had.

A pack is a ZIP file that spares a fresh runner one request for each run. A member has the key of a file in the history.
For a record it holds the run's entry in the index, and for a note the note itself. Its comment is the version of the
file that it was made from. Packs are written once, and may be deleted at any time.
"""

import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nightbench.base import files
from nightbench.base.errors import BadInput, UploadFailure, failing_as
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.index import VERSION, Entry, Index, Source, open_index
from nightbench.history.notes import NOTE_FOLDERS, note_files
from nightbench.model.dates import newest_first
from nightbench.model.run import RunStatus
from nightbench.stores.base import HistoryStore, Item, safe_key

_NEWEST_RESUMED = 20  # so many records are compared with what was sent, in case they were resumed since

_PACKS = ".index"
_PACK_KEY = re.compile(rf"{re.escape(_PACKS)}/pack-{VERSION}-[0-9a-f]{{32}}\.zip")
# A new pack takes in the smaller ones, until the next is this many times its size. So there are never more than a few.
_GROWTH = 3
# A large bucket is listed by folder, which does not show a record that was replaced. The newest are asked about.
_NEWEST_ASKED = 12
_MOST_LOOSE, _MOST_LOOSE_BYTES = 5, 8_000_000


class Copy(NamedTuple):
    version: str  # of the remote file, or empty if we may not ask
    sha256: str  # of the file here


def record_key(name: str) -> str:
    return f"{name}/{store.RECORD}"


def _is_record(key: str) -> bool:
    return key.partition("/")[2] == store.RECORD


class Mirror:
    def __init__(self, remote: HistoryStore, runtime: Runtime) -> None:
        self.remote, self.folder, self.runtime = remote, runtime.settings.results, runtime
        self.own = self.folder / ".mirror"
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
        entry = self.runtime.guard.remove_at_end(path) if self.runtime.guard.journal else None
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
                if _is_record(key) and self._is_ahead(target, path):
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
        records = [key for key in gone if _is_record(key) and self.version_here(key) is not None]
        self.lacking = [key.partition("/")[0] for key in records if not self.is_unsent(key)]
        for key in (key for key in gone if key.partition("/")[0] not in self.lacking):
            if not _is_record(key) and (self.folder / key).exists():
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


class _Pack(NamedTuple):
    key: str
    archive: zipfile.ZipFile  # it stays open for as long as an index may read from it
    versions: dict[str, str]  # by the member's key

    def entry(self, key: str) -> Entry:
        return Entry(*self.archive.read(key).split(b"\n", 3))


def _open_pack(key: str, folder: Path) -> _Pack | None:
    """None if it is missing or damaged."""
    with suppress(zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError):
        if (archive := zipfile.ZipFile(folder / key)).testzip() is None:
            return _Pack(key, archive, {member.filename: member.comment.decode() for member in archive.infolist()})
    return None


class Sync:
    """One look at the remote, which brings the mirror up to date with few requests. The mirror must be held."""

    def __init__(self, mirror: Mirror) -> None:
        self.mirror, self._remote = mirror, mirror.remote
        found = self._remote.survey([*NOTE_FOLDERS, _PACKS])
        self._pack_keys = list(filter(_PACK_KEY.fullmatch, found))
        # By key, the remote's records and notes. None until we learn the version.
        self.present = {key: version for key, version in found.items() if key == safe_key(key) and key[0] != "."}
        self._packs: list[_Pack] = []
        self._damaged: list[str] = []
        self._packed: dict[tuple[str, str | None], _Pack] = {}
        mirror.note_lacking(self.present)

    def fetch(self, keys: Sequence[str]) -> None:
        """Makes these the remote's, where they are not known to be."""
        keys = [key for key in keys if key in self.present]
        self._ask([key for key in keys if self.mirror.version_here(key)])
        self._download([key for key in keys if not self._is_here(key)])

    def to_download(self) -> list[str]:
        """Reads the packs, and returns the files that neither they nor the mirror hold."""
        self._open_packs()
        newest = newest_first(key.partition("/")[0] for key in self.present)[:_NEWEST_ASKED]
        self._ask(list(map(record_key, newest)))
        known: dict[str, set[str | None]] = {key: {self.mirror.version_here(key)} - {None} for key in self.present}
        for key, version in self._packed:
            known.get(key, set()).add(version)
        for key, versions in known.items():
            if self.present[key] is None and len(versions) == 1:
                self.present[key] = versions.pop() or None
        return [key for key in self.present if not self._is_here(key) and not self._is_served_by_a_pack(key)]

    def index(self, missing: list[str]) -> Index:
        """Downloads the `missing` files, and takes from the packs the notes and the entries of all other runs."""
        self._download(missing)
        absent = {}
        for key, version in self.present.items():
            if version and not self._is_here(key) and self._is_served_by_a_pack(key):
                pack, path = self._packed[key, version], self.mirror.folder / key
                if _is_record(key):
                    absent[key.partition("/")[0]] = Source(version, partial(pack.entry, key))
                else:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    (unfinished := self.mirror.own / "note").write_bytes(pack.archive.read(key))
                    unfinished.replace(path)
                    self.mirror.note(key, version)
        index = open_index(self.mirror.runtime, absent, self.mirror.lacking)
        if self.mirror.runtime.guard.journal:
            self._repack(index)
        return index

    def _repack(self, index: Index) -> None:
        """Whoever may write does this. The new pack arrives before the old ones go."""
        replaced = [p for p in self._packs if any(self.present.get(key) != v for key, v in p.versions.items())]
        loose = [key for key, v in self.present.items() if (key, v) not in self._packed and self._content(key, index)]
        size = sum((self.mirror.folder / key).stat().st_size for key in loose)
        if not (replaced or self._damaged or len(loose) > _MOST_LOOSE or size > _MOST_LOOSE_BYTES):
            return
        for pack in sorted(self._packs, key=lambda pack: len(pack.versions)):
            members = len(loose) + sum(len(other.versions) for other in replaced)
            if pack not in replaced and len(pack.versions) <= _GROWTH * members:
                replaced.append(pack)
        key = f"{_PACKS}/pack-{VERSION}-{uuid.uuid4().hex}.zip"
        with suppress(UploadFailure), self.mirror.incoming() as folder:
            self._write_pack(path := folder / "pack", loose, replaced, index)
            self._remote.send([Item(key, path)], "an index", self.mirror.runtime.guard)
            (self.mirror.folder / _PACKS).mkdir(exist_ok=True)
            path.replace(self.mirror.folder / key)
            self._remote.delete([*self._damaged, *(pack.key for pack in replaced)])

    def _write_pack(self, path: Path, loose: list[str], replaced: list[_Pack], index: Index) -> None:
        kept = {key: pack for pack in replaced for key, v in pack.versions.items() if self.present.get(key) == v}
        with zipfile.ZipFile(path, "w") as archive:
            for key in sorted({*loose, *kept}):
                if content := kept[key].archive.read(key) if key in kept else self._content(key, index):
                    member = zipfile.ZipInfo(key)
                    member.comment = str(self.present[key]).encode()
                    archive.writestr(member, content)

    def _content(self, key: str, index: Index) -> bytes | None:
        """Only what the remote has goes into a pack."""
        if not self._is_here(key) or self.mirror.is_unsent(key):
            return None
        if not _is_record(key):
            return (self.mirror.folder / key).read_bytes()
        entry = index.entry(key.partition("/")[0])
        return b"\n".join(entry) if entry else None

    def _is_here(self, key: str) -> bool:
        return bool(version := self.present.get(key)) and self.mirror.version_here(key) == version

    def _is_served_by_a_pack(self, key: str) -> bool:
        return (key, self.present[key]) in self._packed and not (self.mirror.folder / key).exists()

    def _ask(self, keys: list[str]) -> None:
        if unsure := [key for key in keys if self.present.get(key, "") is None]:
            self._learn(unsure, self._remote.versions(unsure))

    def _download(self, keys: list[str]) -> None:
        keys = [key for key in keys if key in self.present]
        self._learn(keys, self.mirror.fetch(keys))

    def _learn(self, asked: list[str], versions: dict[str, str]) -> None:
        self.present.update(versions)
        if gone := set(asked) - versions.keys():
            self.present = {key: version for key, version in self.present.items() if key not in gone}
            self.mirror.note_lacking(self.present)

    def _open_packs(self) -> None:
        folder = self.mirror.folder
        for path in set(folder.glob(f"{_PACKS}/pack-*.zip")) - {folder / key for key in self._pack_keys}:
            path.unlink()
        packs = {key: _open_pack(key, folder) for key in self._pack_keys}
        # Another runner may have replaced a pack since our look. Its runs then cost a request each.
        for key in self.mirror.fetch([key for key in packs if not packs[key]], is_tracked=False):
            packs[key] = _open_pack(key, folder)
            if not packs[key]:
                self._damaged.append(key)
                files.remove(folder / key)
        self._packs = list(filter(None, packs.values()))
        self._packed = {(key, version): pack for pack in self._packs for key, version in pack.versions.items()}
