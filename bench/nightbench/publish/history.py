"""`--results s3://...`: the bucket is the history, and a folder in the cache mirrors what is needed of it."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nightbench.errors import BadInput
from nightbench.publish.items import safe_key
from nightbench.results import store
from nightbench.results.accepted import FOLDER as ACCEPTED
from nightbench.specs.settings import Settings


def sync_history(settings: Settings) -> None:
    """Fetches the records that are new here. Logs stay in the bucket until `complete_run` asks for them."""
    if not settings.remote_results:
        return
    from nightbench.publish.stores.s3 import S3Store, pool

    bucket = S3Store(settings.remote_results)
    names = [name for name in bucket.names() if name == safe_key(name) and name]
    keys = [
        f"{name}/{store.RECORD}" for name in names if name != ACCEPTED and _may_have_changed(settings.results / name)
    ]
    if ACCEPTED in names:
        keys += [safe_key(ACCEPTED, name) for name in bucket.names(ACCEPTED, deep=True)]
    with pool() as threads:
        list(threads.map(lambda key: bucket.get(key, settings.results / key), keys))


def _may_have_changed(folder: Path) -> bool:
    """Another machine may have resumed an interrupted run. One with logs here is ours, and the newer."""
    with suppress(BadInput):
        return not (folder / "cases").exists() and store.read_run(folder)["status"] == "interrupted"
    return True


def complete_run(folder: Path, settings: Settings, only: Sequence[str] | None = None) -> None:
    if not settings.remote_results or folder.parent != settings.results:
        return
    from nightbench.publish.stores.s3 import S3Store, pool

    bucket = S3Store(settings.remote_results)
    names = bucket.names(folder.name, deep=True) if only is None else only
    missing = [name for name in names if name and name == safe_key(name) and not (folder / name).exists()]
    with pool() as threads:
        list(threads.map(lambda name: bucket.get(f"{folder.name}/{name}", folder / name), missing))


def stored_run(name: str, settings: Settings) -> Path:
    """`name` is a run's id, its folder, or `latest`."""
    sync_history(settings)
    folder = store.find_run(name, settings.results)
    complete_run(folder, settings)
    return folder
