"""The files that TorchBench wrote, under its key layout: <name>/<workflow run>/<attempt>/<file>."""

import fnmatch
from contextlib import suppress
from pathlib import Path

from nightbench.errors import BadInput
from nightbench.publish.formats.base import Job
from nightbench.publish.items import Item, safe_key
from nightbench.results.ci import identity
from nightbench.results.readers.documents import read_limited
from nightbench.results.readers.report import Malformed
from nightbench.results.readers.tables import parse_table
from nightbench.results.readers.torchbench import read_dynamo
from nightbench.results.record import CaseRecord


def items(job: Job) -> list[Item]:
    ci = identity(job.run, job.options.model_dump())
    found = []
    for index, case in enumerate(job.run["cases"]):
        if case["status"] != "ok" or "part_of" in case or "log" not in case:
            continue
        folder = (job.options.name or _benchmark(case), ci.get("workflow_id", 0), ci.get("run_attempt", 0))
        for path in sorted((job.folder / safe_key(case["log"])).with_name("out").glob("*")):
            chosen = fnmatch.fnmatchcase(path.name, job.options.match) and path.is_file() and not path.is_symlink()
            if chosen and (content := _without_failures(path)):
                # The layout has no place for a cell or a variant, so whichever comes second adds its id.
                unique = f"{path.stem}-{job.run['id']}-{index + 1}{path.suffix}"
                found.append(Item(safe_key(*folder, path.name), content, fallback=safe_key(*folder, unique)))
    return found


def _benchmark(case: CaseRecord) -> str:
    return "dynamo" if case["workload"] == "torchbench-dynamo" else case["params"].get("userbenchmark", case["suite"])


def _without_failures(path: Path) -> bytes | Path | None:
    """The dynamo runner writes a failure as a row of zeros, which would be charted."""
    with suppress(BadInput, Malformed):
        if path.suffix == ".csv" and (reports := read_dynamo(table := parse_table(text := read_limited(path)))):
            rows = zip(table.rows, reports[0].readings, strict=True)
            if failed := {row.line for row, reading in rows if reading.status != "ok"}:
                kept = [line for number, line in enumerate(text.split("\n"), 1) if number not in failed]
                return "\n".join(kept).encode() if len(failed) < len(table.rows) else None
    return path
