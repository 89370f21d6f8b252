"""What only a run's own folder holds: samples, GPU telemetry and logs. The page has them for a few runs."""

import base64
import json
import math
import re
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from nightbench.base.errors import BadInput, Failure
from nightbench.base.masking import mask_document
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.access import complete_run, fetch_records
from nightbench.judge.cold_pairs import compile_phases
from nightbench.model import units
from nightbench.model.run import CaseRecord, Metric, Status
from nightbench.model.series import CaseHistory, Point, RunInfo
from nightbench.specs.documents import as_text
from nightbench.stores.base import safe_key

T = TypeVar("T", bound=Hashable)
# In a remote history, each record and each log costs a request.
_MOST_RECORDS, _MOST_EARLIER, _MOST_LOGS = 40, 10, 50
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


def _wanted(points: Mapping[CaseHistory, list[Point]]) -> dict[RunInfo, list[CaseHistory]]:
    """Of each case: its newest run, the default branch's, and the last ones that failed and that were flagged."""
    newest: dict[RunInfo, list[CaseHistory]] = {}
    earlier: dict[RunInfo, list[CaseHistory]] = {}
    for history, own in points.items():
        ran = [p for p in reversed(own) if p.run.built and p.run.folder and p.status and p.status.has_run]
        last = {point.run for point in (*ran[:1], *[p for p in ran if p.run.line is None][:1])}
        for run in last:
            newest.setdefault(run, []).append(history)
        odd = (*[p for p in ran if p.flags][:1], *[p for p in ran if p.status is not Status.OK][:1])
        for run in {point.run for point in odd} - last:
            earlier.setdefault(run, []).append(history)
    found: dict[RunInfo, list[CaseHistory]] = {}
    for by_run, most in ((newest, _MOST_RECORDS), (earlier, _MOST_EARLIER)):
        for run in sorted(by_run, key=lambda run: -run.time)[:most]:
            found.setdefault(run, []).extend(by_run[run])
    return found


def details_of(points: Mapping[CaseHistory, list[Point]], runtime: Runtime) -> dict[CaseHistory, list[object]]:
    wanted, results = _wanted(points), runtime.settings.results
    fetch_records([results / run.folder for run in wanted], runtime)
    share = _SAMPLES_IN_ALL // (sum(len(history.metrics) for own in wanted.values() for history in own) or 1)
    most_samples, logs_left = min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, share)), _MOST_LOGS
    details: dict[CaseHistory, list[object]] = {history: [] for history in points}
    for run, histories in wanted.items():
        entries = _entries(results / run.folder, runtime)
        for history in (history for history in histories if history.measures in entries):
            entry = entries[history.measures]
            details[history].append(detail := {"run": run.id, **_measured(entry, history, most_samples)})
            if entry.status.has_failed and entry.log is not None and logs_left:
                detail["log"] = _end_of_log(results / run.folder, safe_key(entry.log), runtime)
                logs_left -= 1
    return details


def _entries(folder: Path, runtime: Runtime) -> dict[str, CaseRecord]:
    try:
        return {case.key: case for case in reversed(store.read_run(folder).cases)}
    except BadInput as error:
        runtime.console.warn(f"the report lacks the samples and logs of the run {folder.name}: {error}")
        return {}


def _samples(metric: Metric, charted: Metric, most: int) -> list[object]:
    """Their unit, their number and their values. The unit is that of the history's chart, if they convert to it."""
    scale = units.factor(metric.unit, charted.unit)
    values = (sample * (scale or 1) for sample in thinned(metric.samples, most))
    return [charted.unit if scale else metric.unit, len(metric.samples), packed(values)]


def _measured(entry: CaseRecord, history: CaseHistory, most_samples: int) -> dict[str, Any]:
    metrics = entry.metrics if entry.status == "ok" else {}
    return {
        "samples": [
            [name, *_samples(metric, history.metrics.get(name, metric), most_samples)]
            for name, metric in metrics.items()
        ],
        "gpus": [
            {sensor: packed(thinned(gpu.get(sensor, []), _MOST_READINGS)) for sensor in _SENSORS}
            for gpu in entry.telemetry.get("gpus", [])
        ],
        "phases": compile_phases([entry]),
        "baseline": [[key, as_text(value)] for key, value in entry.details.get("baseline", {}).items()],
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
