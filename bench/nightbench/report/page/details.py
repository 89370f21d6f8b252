"""What only a run's own folder holds: samples, GPU telemetry and logs. The page has those of each case's newest run."""

import base64
import json
import math
import re
from array import array
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from nightbench.base.errors import BadInput, Failure
from nightbench.base.masking import mask_document
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.access import complete_run, fetch_records
from nightbench.model.run import CaseRecord
from nightbench.model.series import CaseHistory, RunInfo
from nightbench.stores.base import safe_key

T = TypeVar("T", bound=Hashable)
# In a remote history, each record and each log costs a request.
_MOST_RECORDS, _MOST_LOGS = 40, 50
_LOG_BYTES = 8000
_SAMPLES_IN_ALL, _FEWEST_SAMPLES, _MOST_SAMPLES, _MOST_READINGS = 150_000, 20, 300, 60
_SENSORS = ("seconds", "sm_mhz", "temperature_c", "power_w")
_TERMINAL_CODES = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)?|[(-+]?[0-~])")


class Table(Generic[T]):
    """Numbers each distinct item, in the order of its first use."""

    def __init__(self) -> None:
        self._numbers: dict[T, int] = {}

    def number(self, item: T) -> int:
        return self._numbers.setdefault(item, len(self._numbers))

    def items(self) -> list[T]:
        return list(self._numbers)


def packed(values: Iterable[float | None]) -> bytes:
    """As 32-bit floats, which keep seven digits. A missing value is NaN."""
    return array("f", [math.nan if value is None else value for value in values]).tobytes()


def thinned(values: Sequence[T], most: int) -> Sequence[T]:
    return values[:: math.ceil(len(values) / most) or 1]


def encoded(document: object) -> str:
    """With `<` escaped, no text in the data can close its script element."""
    text = json.dumps(
        mask_document(document), separators=(",", ":"), allow_nan=False, default=lambda b: base64.b64encode(b).decode()
    )
    return text.replace("<", "\\u003c")


def plain(text: str) -> str:
    """Without colour codes, and with only the last state of each progress bar."""
    lines = _TERMINAL_CODES.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def newest_details(histories: Sequence[CaseHistory], runtime: Runtime) -> dict[CaseHistory, dict[str, Any]]:
    by_run: dict[RunInfo, list[CaseHistory]] = {}
    for history in histories:
        ran = [p.run for p in history.points if p.run.built and p.status and p.status.has_run]
        if ran:
            by_run.setdefault(next((run for run in reversed(ran) if run.line is None), ran[-1]), []).append(history)
    newest = sorted(by_run, key=lambda run: -run.time)[:_MOST_RECORDS]
    folders = {run: runtime.settings.results / run.folder for run in newest if run.folder}
    fetch_records(folders.values(), runtime)
    share = _SAMPLES_IN_ALL // (sum(len(history.metrics) for history in histories) or 1)
    most_samples, logs_left = min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, share)), _MOST_LOGS
    details = {}
    for run, folder in folders.items():
        entries = _entries(folder, runtime)
        for history in (history for history in by_run[run] if history.measures in entries):
            entry = entries[history.measures]
            details[history] = {"run": run.id, **_measured(entry, most_samples)}
            if entry.status.has_failed and entry.log is not None and logs_left:
                details[history]["log"] = _end_of_log(folder, safe_key(entry.log), runtime)
                logs_left -= 1
    return details


def _entries(folder: Path, runtime: Runtime) -> dict[str, CaseRecord]:
    try:
        return {case.key: case for case in reversed(store.read_run(folder).cases)}
    except BadInput as error:
        runtime.console.warn(f"the report lacks the samples and logs of the run {folder.name}: {error}")
        return {}


def _measured(entry: CaseRecord, most_samples: int) -> dict[str, Any]:
    metrics = entry.metrics if entry.status == "ok" else {}
    return {
        "samples": [
            [name, metric.unit, len(metric.samples), packed(thinned(metric.samples, most_samples))]
            for name, metric in metrics.items()
        ],
        "gpus": [
            {sensor: packed(thinned(gpu.get(sensor, []), _MOST_READINGS)) for sensor in _SENSORS}
            for gpu in entry.telemetry.get("gpus", [])
        ],
    }


def _end_of_log(folder: Path, name: str, runtime: Runtime) -> dict[str, Any] | None:
    """None where the log is gone, as from a git branch, which holds no logs."""
    with suppress(OSError, Failure):
        complete_run(folder, runtime, [name])
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            with (folder / name).open("rb") as file:
                start = file.seek(max(0, file.seek(0, 2) - _LOG_BYTES))
                end = file.read()
            whole_lines = (end.partition(b"\n")[2] or end) if start else end
            return {"name": name, "cut": start > 0, "text": plain(whole_lines.decode(errors="replace"))}
    return None
