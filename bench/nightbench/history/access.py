"""The history that `--results` names. A bucket or a branch is read through its mirror in the cache."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from nightbench.base.console import Console
from nightbench.base.errors import BadInput, UploadFailure
from nightbench.base.words import counted, listed
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.index import Index
from nightbench.history.mirror import Mirror, record_key
from nightbench.history.notes import NOTE_FOLDERS
from nightbench.history.sync import Sync
from nightbench.model.dates import newest_run
from nightbench.model.digest import describe, parse_rows
from nightbench.model.run import Run, Status
from nightbench.model.series import RunInfo
from nightbench.stores import open_store
from nightbench.stores.base import HistoryStore, safe_key

_MOST_AFTER_AN_UPLOAD = 50  # a job that only measures does not fetch a whole history to index it
_connected: dict[tuple[str, Console], HistoryStore] = {}  # each task has a console of its own


def open_mirror(runtime: Runtime) -> Mirror | None:
    """A task connects once, however many files it asks for."""
    if not (url := runtime.settings.remote_results):
        return None
    if (key := (url, runtime.console)) not in _connected:
        remote = open_store(url)
        assert isinstance(remote, HistoryStore)
        remote.attach(runtime)
        _connected.clear()
        _connected[key] = remote
    return Mirror(_connected[key], runtime)


@contextmanager
def open_history(runtime: Runtime) -> Iterator[Index]:
    """The index of all runs, up to date. Notes are in their folders; a remote run's files wait for `complete_run`."""
    with ExitStack() as opened:
        if mirror := open_mirror(runtime):
            with mirror.held():
                sync = Sync(mirror, opened)
                index = _synced(sync, sync.to_download(), runtime, opened)
            if mirror.lacking:
                runtime.console.warn(_describe_lacking(mirror, runtime))
        else:
            index = opened.enter_context(
                closing(Index(runtime.settings.results, _cache(runtime), runtime.console.warn))
            )
        yield index


def _describe_lacking(mirror: Mirror, runtime: Runtime) -> str:
    command = shlex.join(["nightbench", "upload", "--lacking", *runtime.settings.results_as_flag])
    return (
        f"{mirror.remote} lacks {counted(len(mirror.lacking), 'run')} that it had, and what it lacks is not judged: "
        f"{listed(mirror.lacking, 3)}. Send this machine's copies again with `{command}`, "
        f"or delete them from {mirror.folder}"
    )


def _cache(runtime: Runtime) -> Path | None:
    return runtime.settings.cache_dir if runtime.guard.journal else None  # a plan writes no index


def _synced(sync: Sync, missing: list[str], runtime: Runtime, opened: ExitStack) -> Index:
    index = Index(
        runtime.settings.results, _cache(runtime), runtime.console.warn, sync.complete(missing), sync.mirror.lacking
    )
    opened.callback(index.close)
    if runtime.guard.journal:
        sync.repack(index, runtime.guard)
    return index


def sync_history(runtime: Runtime) -> None:
    """Brings the notes here, for a task that needs no index."""
    if runtime.settings.remote_results:
        with open_history(runtime):
            pass


def lacking_runs(runtime: Runtime) -> list[Path]:
    """Those that the remote history has lost. The notes that went with them become unsent again."""
    mirror = open_mirror(runtime)
    assert mirror
    with mirror.held(), ExitStack() as opened:
        Sync(mirror, opened).to_download()
        if runtime.guard.journal:
            mirror.take_back_lost_notes()
    return [mirror.folder / name for name in mirror.lacking]


def fetch_named(words: Iterable[str | None], runtime: Runtime) -> None:
    """Fetches the records that these words may name, so that `find_run` finds them."""
    results = runtime.settings.results
    paths = [Path(word) for word in words if word and not word.startswith(("date:", "git:"))]
    names = [path.name for path in paths if path.parent == results or len(path.parts) == 1]
    if not names or not (mirror := open_mirror(runtime)):
        return
    with mirror.held(), ExitStack() as opened:
        sync = Sync(mirror, opened)

        def started(name: str) -> str | None:
            sync.fetch([record_key(name)])
            return store.started_at(results / name)

        # Also for an unknown name, whose error then suggests runs that exist.
        if "latest" in names or not all(list(map(started, names))):
            remote = {key.partition("/")[0] for key in sync.present}.difference(NOTE_FOLDERS)
            newest_run([*remote, *store.folder_names(results)], started)
            sync.fetch(list(map(record_key, names)))


def fetch_records(folders: Iterable[Path], runtime: Runtime) -> None:
    """For many runs at once, what `complete_run(folder, runtime, [])` does for one."""
    names = [f.name for f in folders if f.parent == runtime.settings.results and not (f / store.RECORD).exists()]
    if names and (mirror := open_mirror(runtime)):
        with mirror.held():
            mirror.fetch(list(map(record_key, names)))


def complete_run(folder: Path, runtime: Runtime, only: Sequence[str] | None = None) -> None:
    """Fetches what the folder lacks: the record, and all other files or `only` these."""
    if folder.parent != runtime.settings.results or not (mirror := open_mirror(runtime)):
        return
    fetch_records([folder], runtime)
    keys = mirror.remote.keys([folder.name]) if only is None else [safe_key(folder.name, name) for name in only]
    missing = [key for key in keys if key == safe_key(key) and not (folder.parent / key).exists()]
    with mirror.held():
        mirror.fetch(missing, is_tracked=False)


def stored_run(name: str, runtime: Runtime, only: Sequence[str] | None = None) -> Path:
    """`name` is a run's id, its folder, or `latest`. `only` is as for `complete_run`."""
    fetch_named([name], runtime)
    folder = store.find_run(name, runtime.settings.results)
    complete_run(folder, runtime, only)
    return folder


def fetch_newest(count: int, fits: Callable[[RunInfo], bool], runtime: Runtime) -> None:
    """Of the runs that fit, fetches the newest records for each hardware, clock policy and choice of suites."""
    if not runtime.settings.remote_results:
        return
    kinds: dict[tuple[str, ...], list[Path]] = {}
    with open_history(runtime) as index:
        for run in filter(fits, index.runs()):
            kinds.setdefault((run.hardware, *run.suites), []).append(index.results / run.folder)
    fetch_records((folder for folders in kinds.values() for folder in folders[-count:]), runtime)


def runs_alike(run: Run, wanted: set[str], same_commit: bool, runtime: Runtime) -> Iterator[Run]:
    """Newest first, the other runs with this one's packages and hardware in which one of the `wanted` cases is ok.

    `wanted` holds case keys. Take out those that you have found, and the search ends early.
    """
    own = describe(run)
    with open_history(runtime) as index:
        for other in reversed(index.runs()):
            fits = other.likeness == own.likeness and (other.sha == own.sha or not same_commit)
            if wanted and fits and other.id not in (run.id, *index.excluded):
                for found in index.digests([other.id]):
                    rows, failed = (
                        parse_rows(found.rows),
                        {n for n, r in found.remarks.items() if r.status != Status.OK},
                    )
                    if any(row.measures in wanted for number, row in enumerate(rows) if number not in failed):
                        fetch_records([folder := index.results / other.folder], runtime)
                        with suppress(BadInput):
                            yield store.read_run(folder)


def note_uploads(runs: Sequence[Path], runtime: Runtime) -> None:
    """The history now has these runs. They go into its index, so that no reader needs the right to write."""
    if not (mirror := open_mirror(runtime)):
        return
    with suppress(UploadFailure), ExitStack() as opened, mirror.held():
        mirror.note_sent([record_key(run.name) for run in runs if run.parent == mirror.folder])
        sync = Sync(mirror, opened)
        sync.fetch([record_key(run.name) for run in runs])
        if len(missing := sync.to_download()) <= _MOST_AFTER_AN_UPLOAD:
            _synced(sync, missing, runtime, opened)
