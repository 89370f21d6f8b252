"""An SQLite index of a results folder. The records stay the truth: whoever opens the index makes it catch up."""

import functools
import itertools
import json
import os
import sqlite3
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from nightbench.base import files
from nightbench.base.errors import BadInput, failing_as
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.notes import excluded_runs
from nightbench.history.upgrade import parse_json
from nightbench.model.digest import Digest, Remark, digest, parse_rows
from nightbench.model.run import RunStatus, Status
from nightbench.model.series import Head, RunInfo

FOLDER = ".index"
VERSION = 6  # in the names of index files, so that releases keep apart. Raise it when a digest changes
_FILE = f"runs-{VERSION}.sqlite"
_BATCH = 50  # a kill costs the work on so many runs
# Every task reads all of `runs`, so the large values lie apart.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS runs (name BLOB PRIMARY KEY, stamp TEXT, head BLOB) WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS details (name BLOB PRIMARY KEY, info BLOB, numbers BLOB, rows BLOB);
    CREATE TABLE IF NOT EXISTS memory (name TEXT PRIMARY KEY, value TEXT);
"""
_DAMAGE = (sqlite3.DatabaseError, zlib.error, ValueError, TypeError)

T = TypeVar("T")


class Entry(NamedTuple):
    """What the index holds of one run. All but the rows are JSON."""

    head: bytes
    info: bytes
    numbers: bytes
    rows: bytes


def read_entry(folder: Path) -> Entry:
    with failing_as(BadInput, f"read the run {folder}"):
        found = digest(store.read_run(folder), folder.name)
    run = found.run
    head = Head(run.id, run.time, "" if run.purpose or run.status is RunStatus.RUNNING else run.lane)
    info = {name: value for name, value in vars(run).items() if name != "titles"}
    parts = (head, info, [found.values, list(found.remarks.items())])
    return Entry(*(json.dumps(part, separators=(",", ":")).encode() for part in parts), found.rows)  # type: ignore[call-arg]


def _info(text: bytes) -> RunInfo:
    run = RunInfo(**parse_json(text))
    run.status = RunStatus(run.status)
    return run


def _digest(info: bytes, numbers: bytes, rows: bytes) -> Digest:
    values, remarks = parse_json(numbers)
    parse_rows(rows)  # so that damage is found here, where the index can be made anew
    return Digest(_info(info), rows, values, {row: Remark(Status(status), *rest) for row, (status, *rest) in remarks})


class Source(NamedTuple):
    """Where a run's entry comes from."""

    stamp: str | None  # changes whenever the entry would. None: it is read every time
    read: Callable[[], Entry]


class Index:
    def __init__(
        self,
        results: Path,
        cache: Path | None,
        warn: Callable[[str], None],
        absent: Mapping[str, Source] | None = None,
        lacking: Collection[str] = (),
    ) -> None:
        """The index lies in `results`; if that is read-only, in `cache`; with no `cache`, or no room, in memory.

        `absent` are the runs of a remote history whose records are not here, and `lacking` those that are only here.
        """
        self.results, self._warn, self._absent = results, warn, absent or {}
        self.lacking, self.unreadable = lacking, dict[str, str]()  # by folder, why
        self._places: list[Path | None] = [None]
        with failing_as(BadInput, f"read the runs in {results}"):
            if cache and (self._absent or store.folder_names(results)):
                self._places[:0] = results / FOLDER, cache / "indexes" / files.short_digest(results.resolve())
        self._open(is_damaged=False)

    def close(self) -> None:
        self._database.close()

    def heads(self) -> list[Head]:
        """Of the runs that are neither running nor of a comparison, oldest first. Some may be excluded."""
        return [head for name, head in self._heads.items() if head.lane and name not in self.lacking]

    def digests(self, ids: Collection[str]) -> Iterator[Digest]:
        """Oldest first."""
        names = [name for name, head in self._heads.items() if head.id in ids]
        return self._details(names, "info, numbers, rows", _digest)

    def runs(self) -> list[RunInfo]:
        """All that can be read, oldest first."""
        return list(self._details(list(self._heads), "info", _info))

    def entry(self, name: str) -> Entry | None:
        query = (
            "SELECT head, info, numbers, rows FROM runs JOIN details USING (name) WHERE name = ? AND stamp IS NOT NULL"
        )
        row = self._healing(lambda: self._database.execute(query, [os.fsencode(name)]).fetchone())
        return Entry(*row) if row else None

    @cached_property
    def excluded(self) -> dict[str, str]:
        return excluded_runs(self.results)

    def remember(self, name: str, value: object) -> None:
        """For what only saves time, since it may be lost."""
        with suppress(sqlite3.Error), self._database:
            self._database.execute("REPLACE INTO memory VALUES (?, ?)", [name, json.dumps(value)])

    def recall(self, name: str) -> Any:
        with suppress(*_DAMAGE):
            for (text,) in self._database.execute("SELECT value FROM memory WHERE name = ?", [name]).fetchall():
                return json.loads(text)
        return None

    def _details(self, names: list[str], columns: str, parse: Callable[..., T]) -> Iterator[T]:
        def read(name: str) -> list[T]:
            rows = self._database.execute(f"SELECT {columns} FROM details WHERE name = ?", [os.fsencode(name)])
            return [parse(*row) for row in rows.fetchall()]

        for name in names:
            yield from self._healing(functools.partial(read, name))

    def _healing(self, read: Callable[[], T]) -> T:
        try:
            return read()
        except _DAMAGE:
            self.close()
            self._open(is_damaged=True)
            return read()

    def _open(self, is_damaged: bool) -> None:
        """An index that is damaged is made anew, and a place that will not hold one is passed over."""
        while True:
            try:
                with _held(place := self._places[0]):
                    self._database = _connect(place, None if is_damaged else self.results / FOLDER / _FILE, is_damaged)
                    try:
                        return self._catch_up()
                    except BaseException:
                        self.close()
                        raise
            except (OSError, *_DAMAGE) as error:
                if not (is_damaged or isinstance(error, OSError)):
                    is_damaged = True
                elif place is None:
                    raise
                else:
                    del self._places[0]

    def _catch_up(self) -> None:
        database = self._database
        database.executescript(_SCHEMA)
        known = {os.fsdecode(name): stamp for name, stamp in database.execute("SELECT name, stamp FROM runs")}
        sources = {**self._absent, **_sources(self.results)}
        stale = (name for name, (stamp, _) in sources.items() if stamp is None or stamp != known.get(name))
        changes = itertools.chain(known.keys() - sources.keys(), stale)
        while batch := {name: self._read(name, sources.get(name)) for name in itertools.islice(changes, _BATCH)}:
            with database:
                for name, entry in batch.items():
                    _store(database, os.fsencode(name), sources[name].stamp if entry else None, entry)
        rows = database.execute("SELECT name, head FROM runs")
        heads = [(os.fsdecode(name), Head(*parse_json(head))) for name, head in rows]
        self._heads = dict(sorted(heads, key=lambda pair: (pair[1].time, pair[1].id)))

    def _read(self, name: str, source: Source | None) -> Entry | None:
        try:
            return source.read() if source else None
        except BadInput as error:
            self._warn(str(error))
            self.unreadable[name] = str(error)
            return None


def open_index(runtime: Runtime, absent: Mapping[str, Source] | None = None, lacking: Collection[str] = ()) -> Index:
    cache = runtime.settings.cache_dir if runtime.guard.journal else None  # a plan writes no index
    return Index(runtime.settings.results, cache, runtime.console.warn, absent, lacking)


def _sources(results: Path) -> dict[str, Source]:
    def source(name: str) -> Source:
        found = os.stat(f"{results}/{name}/{store.RECORD}")
        # While there is a side file, the record alone does not tell what the run holds, or whether it is alive.
        is_open = os.access(f"{results}/{name}/{store.SIDE_FILE}", os.F_OK)
        stamp = None if is_open else f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"
        return Source(stamp, lambda: read_entry(results / name))

    sources = {}
    for name in store.folder_names(results):
        with suppress(OSError):
            sources[name] = source(name)
    return sources


def _store(database: sqlite3.Connection, name: bytes, stamp: str | None, entry: Entry | None) -> None:
    if entry:
        database.execute("REPLACE INTO runs VALUES (?, ?, ?)", [name, stamp, entry.head])
        database.execute("REPLACE INTO details VALUES (?, ?, ?, ?)", [name, *entry[1:]])
    else:
        for table in ("runs", "details"):
            database.execute(f"DELETE FROM {table} WHERE name = ?", [name])


def _held(place: Path | None) -> AbstractContextManager[None]:
    """One process catches up at a time, so none overwrites a run with what it saw earlier."""
    if place is None:
        return nullcontext()
    place.mkdir(parents=True, exist_ok=True)
    if not (place / ".gitignore").exists():
        (place / ".gitignore").write_text("*\n")
    if not all(os.access(path, os.W_OK) for path in (place, place / _FILE) if path.exists()):
        raise PermissionError(place)
    return files.locked(place / "lock", lambda: None)


def _connect(place: Path | None, model: Path | None, anew: bool) -> sqlite3.Connection:
    """A new index starts as a copy of `model`, which we may read but not change."""
    path = place and place / _FILE
    if path and anew:
        for leftover in (path, path.with_name(f"{_FILE}-journal")):
            leftover.unlink(missing_ok=True)
    is_copy = model and model != path and os.path.exists(model) and not (path and path.exists())
    database = sqlite3.connect(path or ":memory:", timeout=60)
    if model and is_copy:
        with (
            suppress(sqlite3.Error),
            closing(sqlite3.connect(f"{model.absolute().as_uri()}?mode=ro", uri=True)) as other,
        ):
            other.backup(database)
    return database
