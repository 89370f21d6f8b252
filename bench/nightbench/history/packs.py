"""The index of a remote history: a few ZIP files that spare a fresh runner one request for each run.

A member has the key of a file in the history. For a record it holds the run's entry, and for a note the note itself.
Its comment is the version of the file that it was made from. Packs are written once, and may be deleted at any time.
"""

import re
import uuid
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

from nightbench.history.entries import VERSION

FOLDER = ".index"
_NAME = re.compile(rf"{re.escape(FOLDER)}/pack-{re.escape(VERSION)}-[0-9a-f]{{32}}\.zip")
# A new pack takes in the smaller ones, until the next is this many times its size. So there are never more than a few.
_GROWTH = 3


def is_pack(key: str) -> bool:
    return bool(_NAME.fullmatch(key))


def new_key() -> str:
    return f"{FOLDER}/pack-{VERSION}-{uuid.uuid4().hex}.zip"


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


def write(path: Path, members: Iterable[tuple[str, str, bytes]]) -> None:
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
