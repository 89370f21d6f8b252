"""Brings a mirror up to date with few requests, and keeps the remote's packs fit for the next runner.

A pack is a ZIP file that spares a fresh runner one request for each run. A member has the key of a file in the history.
For a record it holds the run's entry in the index, and for a note the note itself. Its comment is the version of the
file that it was made from. Packs are written once, and may be deleted at any time.
"""

import re
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import UploadFailure
from nightbench.guard.client import Guard
from nightbench.history import store
from nightbench.history.index import VERSION, Entry, Index, Source
from nightbench.history.mirror import Mirror, is_record
from nightbench.history.notes import NOTE_FOLDERS
from nightbench.model.dates import newest_first
from nightbench.stores.base import Item, safe_key

_PACKS = ".index"
_NAME = re.compile(rf"{re.escape(_PACKS)}/pack-{VERSION}-[0-9a-f]{{32}}\.zip")
# A new pack takes in the smaller ones, until the next is this many times its size. So there are never more than a few.
_GROWTH = 3
# A large bucket is listed by folder, which does not show a record that was replaced. The newest are asked about.
_NEWEST_ASKED = 12
_MOST_LOOSE, _MOST_LOOSE_BYTES = 5, 8_000_000


def is_pack(key: str) -> bool:
    return bool(_NAME.fullmatch(key))


def new_key() -> str:
    return f"{_PACKS}/pack-{VERSION}-{uuid.uuid4().hex}.zip"


def is_whole(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError):
        return False


class Pack:
    def __init__(self, key: str, path: Path) -> None:
        self.key, self._archive = key, zipfile.ZipFile(path)
        self.versions = {member.filename: member.comment.decode() for member in self._archive.infolist()}

    def read(self, key: str) -> bytes:
        return self._archive.read(key)

    def close(self) -> None:
        self._archive.close()


def write_pack(path: Path, members: Iterable[tuple[str, str, bytes]]) -> None:
    """Each member is a key, a version and the content."""
    with zipfile.ZipFile(path, "w") as archive:
        for key, version, content in members:
            member = zipfile.ZipInfo(key)
            member.comment = version.encode()
            archive.writestr(member, content)


def to_replace(packs: list[Pack], outdated: list[Pack], new_members: int) -> list[Pack]:
    replaced, size = list(outdated), new_members + sum(len(pack.versions) for pack in outdated)
    for pack in sorted(packs, key=lambda pack: len(pack.versions)):
        if pack not in outdated and len(pack.versions) <= _GROWTH * size:
            replaced.append(pack)
            size += len(pack.versions)
    return replaced


class Sync:
    """One look at the remote. The mirror must be held, and `opened` unwinds when the index is done with."""

    def __init__(self, mirror: Mirror, opened: ExitStack) -> None:
        self.mirror, self._remote, self._opened = mirror, mirror.remote, opened
        found = self._remote.survey(store.RECORD, [*NOTE_FOLDERS, _PACKS])
        self._pack_keys = list(filter(is_pack, found))
        # By key, the remote's records and notes. None until we learn the version.
        self.present = {key: version for key, version in found.items() if key == safe_key(key) and key[0] != "."}
        self._packs: list[Pack] = []
        self._damaged: list[str] = []
        self._packed: dict[tuple[str, str | None], Pack] = {}
        mirror.note_lacking(self.present)

    def fetch(self, keys: Sequence[str]) -> None:
        """Makes these the remote's, where they are not known to be."""
        keys = [key for key in keys if key in self.present]
        self._ask([key for key in keys if self.mirror.version_here(key)])
        self._download([key for key in keys if not self._is_here(key)])

    def to_download(self) -> list[str]:
        """Reads the packs, and returns the files that neither they nor the mirror hold."""
        self._open_packs()
        self._ask([f"{name}/{store.RECORD}" for name in self._newest_runs()])
        known: dict[str, set[str | None]] = {key: {self.mirror.version_here(key)} - {None} for key in self.present}
        for key, version in self._packed:
            known.get(key, set()).add(version)
        for key, versions in known.items():
            if self.present[key] is None and len(versions) == 1:
                self.present[key] = versions.pop() or None
        return [key for key in self.present if not self._is_here(key) and not self._is_served_by_a_pack(key)]

    def complete(self, missing: list[str]) -> dict[str, Source]:
        """Returns the runs whose entries come from packs, since their records are not here."""
        self._download(missing)
        absent = {}
        for key, version in self.present.items():
            if version and not self._is_here(key) and self._is_served_by_a_pack(key):
                pack, path = self._packed[key, version], self.mirror.folder / key
                if is_record(key):
                    absent[key.partition("/")[0]] = Source(version, partial(_entry, pack, key))
                else:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    (unfinished := self.mirror.own / "note").write_bytes(pack.read(key))
                    unfinished.replace(path)
                    self.mirror.note(key, version)
        return absent

    def repack(self, index: Index, guard: Guard) -> None:
        """Whoever may write does this. The new pack arrives before the old ones go."""
        outdated = [p for p in self._packs if any(self.present.get(key) != v for key, v in p.versions.items())]
        loose = [key for key, v in self.present.items() if (key, v) not in self._packed and self._content(key, index)]
        size = sum((self.mirror.folder / key).stat().st_size for key in loose)
        if not (outdated or self._damaged or len(loose) > _MOST_LOOSE or size > _MOST_LOOSE_BYTES):
            return
        replaced = to_replace(self._packs, outdated, len(loose))
        with suppress(UploadFailure), self.mirror.incoming() as folder:
            write_pack(path := folder / "pack", self._members(loose, replaced, index))
            self._remote.send([Item(key := new_key(), path)], "an index", guard)
            (self.mirror.folder / _PACKS).mkdir(exist_ok=True)
            path.replace(self.mirror.folder / key)
            self._remote.delete([*self._damaged, *(pack.key for pack in replaced)])

    def _members(self, loose: list[str], replaced: list[Pack], index: Index) -> Iterator[tuple[str, str, bytes]]:
        kept = {key: pack for pack in replaced for key, v in pack.versions.items() if self.present.get(key) == v}
        for key in sorted({*loose, *kept}):
            if content := kept[key].read(key) if key in kept else self._content(key, index):
                yield key, str(self.present[key]), content

    def _content(self, key: str, index: Index) -> bytes | None:
        """Only what the remote has goes into a pack."""
        if not self._is_here(key) or self.mirror.is_unsent(key):
            return None
        if not is_record(key):
            return (self.mirror.folder / key).read_bytes()
        entry = index.entry(key.partition("/")[0])
        return b"\n".join(entry) if entry else None

    def _newest_runs(self) -> list[str]:
        return newest_first(key.partition("/")[0] for key in self.present)[:_NEWEST_ASKED]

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
        # Another runner may have replaced a pack since our look. Its runs then cost a request each.
        self.mirror.fetch([key for key in self._pack_keys if not is_whole(folder / key)], is_tracked=False)
        for key in (key for key in self._pack_keys if (folder / key).exists()):
            if is_whole(folder / key):
                self._packs.append(self._opened.enter_context(closing(Pack(key, folder / key))))
            else:
                self._damaged.append(key)
                files.remove(folder / key)
        self._packed = {(key, version): pack for pack in self._packs for key, version in pack.versions.items()}


def _entry(pack: Pack, key: str) -> Entry:
    return Entry(*pack.read(key).split(b"\n", 3))
