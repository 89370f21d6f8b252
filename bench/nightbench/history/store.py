"""Runs on disk: run.json, written atomically, and a side file to which each case is appended."""

import fcntl
import json
import os
import uuid
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nightbench.base import files
from nightbench.base.errors import BadInput, NoRuns, suggest
from nightbench.base.masking import mask_document
from nightbench.history import upgrade
from nightbench.model.dates import moment, newest_run
from nightbench.model.run import RECORD as RECORD
from nightbench.model.run import CaseRecord, Run, RunStatus, Status

SIDE_FILE = "cases.jsonl"


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def new_id(label: str, when: datetime | None = None, unique: str | None = None) -> str:
    return f"{when or datetime.now(UTC):%Y%m%dT%H%M%SZ}-{files.slug(label)}-{(unique or uuid.uuid4().hex)[:10]}"


def make_results_folder(results: Path) -> None:
    results.mkdir(parents=True, exist_ok=True)
    if not any(results.iterdir()):
        (results / ".gitignore").write_text("*\n")


def write_run(record: Run, results: Path) -> None:
    make_results_folder(results)
    (results / record.id).mkdir(exist_ok=True)
    files.write_json(results / record.id / RECORD, mask_document(record.as_json()))


class OpenRun:
    """A run that this process is writing. The lock on its side file tells readers that it is alive."""

    def __init__(self, folder: Path, record: Run) -> None:
        self.folder, self.record = folder, record
        self._side_file = (folder / SIDE_FILE).open("ab", buffering=0)
        if not files.try_lock(self._side_file.fileno()):
            self._side_file.close()
            raise BadInput(f"the run {record.id} is still going on. Wait for it to end")
        self.save()
        self._side_file.truncate(0)

    def save(self) -> None:
        files.write_json(self.folder / RECORD, mask_document(self.record.as_json()))

    def store_case(self, index: int, case: CaseRecord, parts: Sequence[CaseRecord] = ()) -> None:
        """An `index` just past the end adds an entry."""
        update = mask_document({"index": index, "case": case.as_json(), "parts": [part.as_json() for part in parts]})
        _apply(update, self.record)
        line = json.dumps(update, allow_nan=False).encode() + b"\n"
        while line:
            line = line[self._side_file.write(line) :]

    def add_warnings(self, texts: list[str]) -> None:
        self.record.warnings = list(dict.fromkeys([*self.record.warnings, *texts]))

    def finish(self, warnings: list[str]) -> None:
        self.add_warnings(warnings)
        self.record.conclude(timestamp())
        self.save()
        (self.folder / SIDE_FILE).unlink()
        self.release()

    def release(self) -> None:
        self._side_file.close()


def _apply(update: dict[str, Any], record: Run) -> None:
    index = update["index"]
    record.cases[index : index + 1] = [CaseRecord.model_validate(update["case"])]
    if update["parts"] and not any(case.part_of == index for case in record.cases):
        record.cases += map(CaseRecord.model_validate, update["parts"])


def _is_alive(folder: Path) -> bool:
    try:
        with (folder / SIDE_FILE).open("rb") as file:
            return not files.try_lock(file.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def read_run(folder: Path) -> Run:
    """A run that was never closed is put together from its side file."""
    # Asked first: a run that ends between the two reads must not look abandoned.
    alive = _is_alive(folder)
    record = upgrade.read(Run, folder / RECORD)
    if record.status is not RunStatus.RUNNING:
        return record
    with suppress(FileNotFoundError), (folder / SIDE_FILE).open("rb") as side_file:
        for line in side_file:
            # The last line may have been cut short.
            with suppress(ValueError, LookupError, TypeError):
                _apply(json.loads(line), record)
    if not alive:
        record.status = RunStatus.INTERRUPTED
        for case in record.cases:
            if case.status is Status.PENDING and case.started is not None:
                case.status = Status.INTERRUPTED
    return record


def close_abandoned(folder: Path) -> None:
    if not (folder / RECORD).exists() or _is_alive(folder):
        return
    if upgrade.read(Run, folder / RECORD).status is RunStatus.RUNNING:
        files.write_json(folder / RECORD, read_run(folder).as_json() | {"finished": timestamp()})
    for leftover in (folder / SIDE_FILE, *folder.glob(f".{RECORD}.*{files.PARTIAL_SUFFIX}")):
        leftover.unlink(missing_ok=True)


def folder_names(results: Path) -> list[str]:
    """Those that may be runs, found without opening any."""
    try:
        return [name for name in os.listdir(results) if not name.startswith(".")]
    except (FileNotFoundError, NotADirectoryError):
        return []


def started_at(folder: Path) -> str | None:
    with suppress(BadInput):
        return upgrade.read(Run, folder / RECORD).started
    return None


def run_folders(results: Path) -> list[Path]:
    return sorted(record.parent for record in results.glob(f"[!.]*/{RECORD}"))


def readable_runs(results: Path) -> list[Run]:
    runs = []
    for folder in run_folders(results):
        try:
            runs.append(read_run(folder))
        except BadInput as error:
            warnings.warn(str(error), stacklevel=3)
    return sorted(runs, key=lambda run: moment(run.started))


def find_run(name: str, results: Path) -> Path:
    """`name` is a run's id, its folder, or `latest`."""
    for folder in (results / name, Path(name), Path(name).parent if name.endswith(RECORD) else Path(name)):
        if (folder / RECORD).is_file():
            return folder.absolute()
    if name == "latest" and (found := newest_run(folder_names(results), lambda run: started_at(results / run))):
        return results / found
    if folders := run_folders(results):
        raise BadInput(f"there is no run '{name}' in {results}. {suggest(name, [f.name for f in folders[-20:]])}")
    raise NoRuns(f"there are no runs in {results}. Give --results, or the run's folder")
