"""The files that TorchBench wrote, under its key layout: <name>/<workflow run>/<attempt>/<file>."""

import csv
import fnmatch
import io
from contextlib import suppress
from pathlib import Path

from nightbench.base import files
from nightbench.formats.writers.base import Job
from nightbench.model.run import CaseRecord, Status
from nightbench.stores.base import Item, json_bytes, safe_key

_FLAGS = "nightbench_flags"
_RUNNERS_COLUMNS = {"dev", "name", "batch_size"}
_TIMINGS = ("speedup", "abs_latency")


def items(job: Job) -> list[Item]:
    ci, found = job.ci, []
    for index, case in enumerate(job.run.cases):
        if not case.status.has_run or case.part_of is not None or case.log is None:
            continue
        name = "dynamo" if case.workload == "torchbench-dynamo" else case.params.get("userbenchmark", case.suite)
        folder = (job.options.name or name, ci.workflow_id or 0, ci.run_attempt or 0)
        for path in sorted((job.folder / safe_key(case.log)).with_name("out").glob("*")):
            chosen = fnmatch.fnmatchcase(path.name, job.options.match) and path.is_file() and not path.is_symlink()
            if chosen and (content := _to_publish(path, case)):
                # The layout has no place for a cell or a variant, so whichever comes second adds its id.
                unique = f"{path.stem}-{job.run.id}-{index + 1}{path.suffix}"
                found.append(Item(safe_key(*folder, path.name), content, fallback=safe_key(*folder, unique)))
    return found


def _to_publish(path: Path, case: CaseRecord) -> bytes | Path | None:
    header, *rows = _table(path) or [[]]
    is_runners, flags = _RUNNERS_COLUMNS.issubset(header), ",".join(case.flags)
    if is_runners and "accuracy" in header:
        return path  # pass rates are counted from these rows, so the failures must stay
    if case.status is not Status.OK:
        return None
    if not header:
        return _marked_document(path, flags) if flags else path
    # The runner writes a model that did not run as a row of zeros, which would be charted.
    kept = [row for row in rows if _has_a_timing(header, row)] if is_runners and "speedup" in header else rows
    if len(kept) == len(rows) and not flags:
        return path
    if flags:
        header, kept = [*header, _FLAGS], [[*row, *[""] * (len(header) - len(row)), flags] for row in kept]
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([header, *kept])
    return text.getvalue().encode() if kept else None


def _table(path: Path) -> list[list[str]]:
    if path.suffix == ".csv":
        with suppress(UnicodeDecodeError, csv.Error), path.open(encoding="utf-8-sig", newline="") as file:
            return [row for row in csv.reader(file) if row]
    return []


def _has_a_timing(header: list[str], row: list[str]) -> bool:
    for title, cell in zip(header, row, strict=False):
        with suppress(ValueError):
            if title in _TIMINGS and float(cell.removesuffix("x")) > 0:
                return True
    return False


def _marked_document(path: Path, flags: str) -> bytes | None:
    """A file that has no place for the mark is left out."""
    with suppress(ValueError):
        if document := files.read_json_object(path):
            return json_bytes(document | {_FLAGS: flags})
    return None
