"""What a format makes and a store takes."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from nightbench import files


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

    @property
    def sha256(self) -> str:
        content = self.content
        return hashlib.sha256(content).hexdigest() if isinstance(content, bytes) else files.sha256_of(content)


def safe_key(*names: object) -> str:
    """Joins names that came from files or variables, so that none can climb out of the destination."""
    parts = (part for name in names for part in str(name).replace("\\", "/").split("/") if part)
    return "/".join("_" * len(part) if part in (".", "..") else part.replace("\0", "_") for part in parts)


def json_bytes(document: object) -> bytes:
    return json.dumps(document, indent=1, allow_nan=False).encode() + b"\n"
