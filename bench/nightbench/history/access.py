"""The history that `--results` names. A bucket or a branch is read through its mirror in the cache."""

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from nightbench.base.console import Console
from nightbench.base.errors import BadInput, UploadFailure
from nightbench.base.words import counted, listed
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.index import Index, open_index
from nightbench.history.mirror import Mirror, Sync, record_key
from nightbench.history.notes import NOTE_FOLDERS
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
    if mirror := open_mirror(runtime):
        with mirror.held():
            sync = Sync(mirror)
            index = sync.index(sync.to_download())
    else:
        index = open_index(runtime)
    with closing(index):
        if mirror and mirror.lacking:
            command = shlex.join(["nightbench", "upload", "--lacking", *runtime.settings.results_as_flag])
            runtime.console.warn(
                f"{mirror.remote} lacks {counted(len(mirror.lacking), 'run')} that it had, and what it lacks is not "
                f"judged: {listed(mirror.lacking, 3)}. Send this machine's copies again with `{command}`, "
                f"or delete them from {mirror.folder}"
            )
        yield index


def lacking_runs(runtime: Runtime) -> list[Path]:
    """Those that the remote history has lost. The notes that went with them become unsent again."""
    mirror = open_mirror(runtime)
    assert mirror
    with mirror.held():
        Sync(mirror).to_download()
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
    with mirror.held():
        sync = Sync(mirror)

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
                    failed = {number for number, remark in found.remarks.items() if remark.status != Status.OK}
                    if any(row.measures in wanted for n, row in enumerate(parse_rows(found.rows)) if n not in failed):
                        fetch_records([folder := index.results / other.folder], runtime)
                        with suppress(BadInput):
                            yield store.read_run(folder)


def note_uploads(runs: Sequence[Path], runtime: Runtime) -> None:
    """The history now has these runs. They go into its index, so that no reader needs the right to write."""
    if not (mirror := open_mirror(runtime)):
        return
    with suppress(UploadFailure), mirror.held():
        mirror.note_sent([record_key(run.name) for run in runs if run.parent == mirror.folder])
        sync = Sync(mirror)
        sync.fetch([record_key(run.name) for run in runs])
        if len(missing := sync.to_download()) <= _MOST_AFTER_AN_UPLOAD:
            sync.index(missing).close()
