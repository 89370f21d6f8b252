"""The whole run, logs included. A git branch keeps every byte for ever, so it takes only what is read again."""

from pathlib import Path

from nightbench.base.files import PARTIAL_SUFFIX
from nightbench.formats.writers.base import Job
from nightbench.history.pruning import without_telemetry
from nightbench.history.store import RECORD, read_run
from nightbench.stores.base import Item, json_bytes, safe_key

_SMALL_BYTES, _RECORD_BYTES = 100_000, 1_000_000


def items(job: Job) -> list[Item]:
    """run.json goes last, so that half an upload never looks like a run."""
    paths = (path for path in job.folder.rglob("*") if path.is_file() and not path.is_symlink())
    names = [path.relative_to(job.folder) for path in paths if not path.match(f".*{PARTIAL_SUFFIX}")]
    names.sort(key=lambda name: (name == Path(RECORD), name))
    if job.store.never_forgets:
        names = [name for name in names if _is_read_again(name, job.folder)]
    run = job.run.id.replace("/", "_")
    # In a file's name, a backslash is no separator.
    found = [Item(safe_key(run, str(name).replace("\\", "%5C")), job.folder / name) for name in names]
    if job.store.never_forgets and found[-1].size > _RECORD_BYTES:
        found[-1] = Item(found[-1].key, json_bytes(without_telemetry(read_run(job.folder))))
    return found


def _is_read_again(name: Path, folder: Path) -> bool:
    if str(name) in (RECORD, "lock"):
        return True
    is_wanted = name.name.startswith("evidence") or name.suffix == ".csv"
    is_hidden = any(part.startswith(".") for part in name.parts)
    return is_wanted and not is_hidden and (folder / name).stat().st_size <= _SMALL_BYTES
