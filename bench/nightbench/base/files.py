"""File operations that never leave something half-written under a finished name."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

PARTIAL_SUFFIX = ".partial"


def slug(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_=,.-]+", "-", text).strip(".-")[:80]


def unique_id() -> str:
    return os.urandom(6).hex()


def partial_name(path: Path) -> Path:
    """A unique, hidden name beside `path`, to write to before renaming."""
    return path.with_name(f".{path.name[:100]}.{unique_id()}{PARTIAL_SUFFIX}")


def write_atomically(path: Path, text: str) -> None:
    partial = partial_name(path)
    try:
        with partial.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def write_where_named(path: Path, text: str) -> None:
    """Write to a path that the user gave, which may be a link, a pipe or a device such as /dev/stdout."""
    if path.exists() and not path.is_file():
        path.write_text(text, "utf-8")
    else:
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path.resolve(), text)


def write_json(path: Path, document: object) -> None:
    write_atomically(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


def read_json_object(path: Path, parse: Callable[[bytes], Any] = json.loads) -> dict[str, Any] | None:
    """The file's content, or None where it is missing, damaged or not a JSON object."""
    try:
        document = parse(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def remove(path: Path) -> None:
    """Delete a file or tree, read-only folders included. Links are removed, never followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        path.chmod(stat.S_IRWXU)
        for parent, folders, _ in os.walk(path):
            for folder in (Path(parent, name) for name in folders):
                if not folder.is_symlink():
                    folder.chmod(stat.S_IRWXU)
        shutil.rmtree(path)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """A hard link, or a copy where the two are on different disks. A file at `target` is replaced, not written to."""
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def short_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.absolute().parents) if folder.exists())


def free_bytes(path: Path) -> int:
    return shutil.disk_usage(nearest_existing(path)).free


def human_size(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def try_lock(descriptor: int, mode: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lock_if_free(path: Path, permissions: int) -> int | None:
    """The descriptor of the locked file, which is created if need be. None if someone else holds it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, permissions)
    if try_lock(descriptor):
        return descriptor
    os.close(descriptor)
    return None


@contextmanager
def locked(path: Path, on_wait: Callable[[], None]) -> Iterator[None]:
    with path.open("a") as file:
        if not try_lock(file.fileno()):
            on_wait()
            fcntl.flock(file, fcntl.LOCK_EX)
        yield
