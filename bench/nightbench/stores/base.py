"""What a store must do, and the items that it takes."""

import dataclasses
import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import ClassVar, NamedTuple

from nightbench.base import files
from nightbench.guard.client import Guard
from nightbench.guard.runtime import Runtime

# Control characters, and the surrogates that stand for a file name's bytes where they are not UTF-8.
_ODD = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]")
# Disks allow a name 255 bytes, and S3 allows a key 1,024 with its prefix.
_NAME_BYTES, _KEY_BYTES = 255, 800


@dataclass(frozen=True)
class Item:
    key: str
    content: bytes | Path
    gzipped: bool = False
    # Where the key holds something else: replace it, `keep` it, or go to the `fallback` key.
    keep: bool = False
    fallback: str | None = None

    def __post_init__(self) -> None:
        for key in filter(None, (self.key, self.fallback)):
            assert {"", ".", ".."}.isdisjoint(key.split("/")), f"{key} could leave its destination"

    @property
    def size(self) -> int:
        return len(self.content) if isinstance(self.content, bytes) else self.content.stat().st_size

    def read(self) -> bytes:
        return self.content if isinstance(self.content, bytes) else self.content.read_bytes()

    @property
    def sha256(self) -> str:
        content = self.content
        return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else files.sha256_of(content)

    @property
    def git_blob_id(self) -> str:
        return hashlib.sha1(b"blob %d\0%b" % (self.size, self.read()), usedforsecurity=False).hexdigest()


def safe_key(*names: object) -> str:
    """Joins names that came from files or variables, so that every store takes them and none climbs out of it."""
    parts = (part for name in names for part in str(name).replace("\\", "/").split("/") if part)
    return _shortened("/".join(map(_safe_name, parts)), _KEY_BYTES)


def _safe_name(name: str) -> str:
    if name in (".", ".."):
        return "_" * len(name)
    return _shortened(_ODD.sub(lambda odd: f"%{ord(odd[0]) & 0xFF:02X}", name), _NAME_BYTES)


def _shortened(text: str, most: int) -> str:
    """A digest stands for the middle, so that two long names stay apart."""
    if len(raw := text.encode()) <= most:
        return text
    start, end = (part.decode(errors="ignore") for part in (raw[: most - 100], raw[-40:]))
    return "/".join(map(_safe_name, f"{start}~{files.short_digest(text)}~{end}".split("/")))


def json_bytes(document: object) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"


State = Enum("State", ["MISSING", "SAME", "DIFFERENT"])  # of what a store holds under an item's key


class Store(ABC):
    is_bucket: ClassVar[bool] = False
    never_forgets: ClassVar[bool] = False  # what is deleted from it still takes room
    url: str
    prefix: str = ""

    def __str__(self) -> str:
        return self.url

    def attach(self, runtime: Runtime) -> None:
        """Called before the first use. A destination is parsed long before there is a runtime."""
        self._runtime = runtime

    @abstractmethod
    def check(self, root: str, may_write: bool) -> None:
        """Prove that files could go under `root`. Without `may_write`, only by reading."""

    @abstractmethod
    def send(self, items: list[Item], title: str, guard: Guard) -> int:
        """Gives each item to `send_one`, and returns how many were sent. The last item must arrive last."""

    @abstractmethod
    def state(self, item: Item) -> State: ...

    @abstractmethod
    def put(self, item: Item, replace: bool) -> bool:
        """False if it must not `replace`, and the key turns out to be taken."""

    def send_one(self, item: Item) -> bool:
        state, replace = self.state(item), not (item.keep or item.fallback)
        if state is State.SAME:
            return False
        if (replace or state is State.MISSING) and self.put(item, replace):
            return True
        # Asked again, since a write that seemed to fail may have been our own.
        if item.fallback and self.state(item) is not State.SAME:
            return self.send_one(dataclasses.replace(item, key=item.fallback, fallback=None))
        return False


class Fetched(NamedTuple):
    key: str
    version: str
    path: Path


class HistoryStore(Store):
    """A store that `--results` can name. A file's version is a text that changes whenever the file does."""

    @abstractmethod
    def survey(self, folders: Sequence[str]) -> dict[str, str | None]:
        """The versions of each top folder's run.json, and of all files in `folders`.

        None says that the record's folder is there, and that it would cost a request to learn more.
        """

    @abstractmethod
    def versions(self, keys: Sequence[str]) -> dict[str, str]:
        """The versions of the files that exist."""

    @abstractmethod
    def keys(self, folders: Sequence[str]) -> list[str]:
        """The keys of all files in these top folders."""

    @abstractmethod
    def fetch(self, keys: Sequence[str], into: Path) -> Iterator[Fetched]:
        """Downloads those that exist. Move each file away before you ask for the next."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None: ...
