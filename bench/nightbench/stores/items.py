"""An item is one file on its way to a store, under a key that every store takes."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from nightbench.base import files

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
