"""The whole run, logs included."""

from pathlib import Path

from nightbench.files import PARTIAL_SUFFIX
from nightbench.publish.formats.base import Job
from nightbench.publish.items import Item, safe_key
from nightbench.results.store import RECORD


def items(job: Job) -> list[Item]:
    """run.json goes last, so that half an upload never looks like a run."""
    paths = (path for path in job.folder.rglob("*") if path.is_file() and not path.is_symlink())
    names = [path.relative_to(job.folder) for path in paths if path.suffix != PARTIAL_SUFFIX]
    names.sort(key=lambda name: (name == Path(RECORD), name))
    return [Item(safe_key(job.run["id"].replace("/", "_"), name), job.folder / name) for name in names]
