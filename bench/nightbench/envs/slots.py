"""The cache of built environments. A slot belongs to one task at a time, and is finished or is rubbish."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.files import slug
from nightbench.envs.installer import download_caches, uv_program
from nightbench.guard.command import Command
from nightbench.guard.runtime import Runtime

_MANIFEST, _FORMAT = "finished.json", 1
_SLOT_PATTERN = "*-" + "[0-9a-f]" * 16 + "-[0-9]*"


@dataclass(frozen=True)
class Slot:
    folder: Path

    def manifest(self) -> dict[str, Any] | None:
        manifest = files.read_json_object(self.folder / _MANIFEST)
        return manifest if manifest and manifest.get("format") == _FORMAT else None

    def finish(self, content: dict[str, Any]) -> None:
        self.write(_MANIFEST, {**content, "format": _FORMAT})

    def write(self, name: str, document: object) -> None:
        """In place, so that a kill leaves no temporary file. The slot is locked, and cut-off JSON reads as missing."""
        (self.folder / name).write_text(json.dumps(document), "utf-8")

    def unfinish(self) -> None:
        (self.folder / _MANIFEST).unlink(missing_ok=True)

    def discard(self) -> None:
        self.unfinish()
        files.remove(self.folder)

    def mark_used(self) -> None:
        os.utime(self.folder / _MANIFEST)

    def last_used(self) -> float:
        with suppress(OSError):
            return (self.folder / _MANIFEST).stat().st_mtime
        return 0.0

    def try_lock(self) -> int | None:
        locks = self.folder.parent / ".locks"
        locks.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(locks / self.folder.name, os.O_RDWR | os.O_CREAT, 0o666)
        if files.try_lock(descriptor):
            return descriptor
        os.close(descriptor)
        return None


def envs_folder(runtime: Runtime) -> Path:
    return runtime.settings.cache_dir / "envs"


def all_slots(runtime: Runtime) -> list[Slot]:
    """Least recently used first."""
    return sorted(map(Slot, envs_folder(runtime).glob(_SLOT_PATTERN)), key=Slot.last_used)


def take_slot(name: str, key: str, runtime: Runtime) -> Slot:
    """Ours until the task ends. A task that runs beside us gets a copy of its own."""
    for copy in itertools.count():
        slot = Slot(envs_folder(runtime) / f"{slug(name)}-{key}-{copy}")
        if (lock := slot.try_lock()) is not None:
            runtime.guard.hold(lock)
            os.close(lock)
            return slot
    raise AssertionError


@contextmanager
def building(slot: Slot) -> Iterator[None]:
    """A slot without a manifest is never used, so a kill leaves only rubbish that the next build prunes."""
    slot.unfinish()
    try:
        yield
    except BaseException:
        with suppress(OSError):
            slot.discard()
        raise


def size_of(folder: Path, unshared_only: bool = False) -> int:
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                total += size_of(Path(entry.path), unshared_only)
            elif (found := entry.stat(follow_symlinks=False)).st_nlink == 1 or not unshared_only:
                total += found.st_size
    return total


def prune(runtime: Runtime) -> None:
    """Delete rubbish, then the least recently used environments, then downloads, until all fit the limit."""
    limit = runtime.settings.cache_limit
    sizes = {slot: _slot_size(slot) for slot in all_slots(runtime)}
    for slot in list(sizes):
        if (slot.manifest() is None or sum(sizes.values()) > limit) and (lock := slot.try_lock()) is not None:
            runtime.console.say(f"pruning {slot.folder.name} ({files.human_size(sizes.pop(slot))})")
            slot.discard()
            os.close(lock)
    caches = download_caches(runtime.settings)
    # Files that uv has linked into an environment are already counted there.
    if sum(sizes.values()) + sum(size_of(folder, unshared_only=True) for folder in caches.values()) > limit:
        files.remove(caches["pip"])
        runtime.guard.run(Command([uv_program(), "cache", "clean", "--cache-dir", str(caches["uv"])]), timeout=120)


def _slot_size(slot: Slot) -> int:
    """A venv does not change once it is finished, so its size is measured once."""
    if not (manifest := slot.manifest()):
        return 0
    others = (path for path in slot.folder.iterdir() if path.name != "venv")
    return int(manifest.get("venv_bytes", 0)) + sum(map(size_of, others))
