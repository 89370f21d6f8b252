"""The HTML report: one file with its data, its script and Plotly inside."""

import functools
import importlib.util
import json
import math
import statistics
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from nightbench.analysis import shifts
from nightbench.analysis.history import costs_of
from nightbench.analysis.verdict import ORDER
from nightbench.comparison.checking import Checked, Checker
from nightbench.errors import Failure
from nightbench.masking import mask_document
from nightbench.publish.history import complete_run
from nightbench.publish.items import safe_key
from nightbench.report.verdicts import NEWS, describe_packages, tally
from nightbench.results import store
from nightbench.results.record import FAILED_STATUSES, CaseRecord, case_key
from nightbench.results.series import CaseHistory, Point, RunInfo, is_mainline
from nightbench.specs.settings import Settings

_ASSETS = Path(__file__).parent / "assets"
_MOST_SAMPLES, _LOG_BYTES = 300, 8000
_VERSIONS = ("torch", "triton", "pytorch-triton", "torchao", "transformers")


def render_page(checker: Checker, checks: list[Checked], settings: Settings) -> str:
    runs = checker.runs
    numbers = {run: number for number, run in enumerate(runs)}
    by_series: dict[tuple[CaseHistory, str | None], Checked] = {}
    for checked in sorted(checks, key=lambda checked: ORDER.index(checked.verdict.verdict)):
        by_series.setdefault((checked.history, checked.verdict.metric), checked)
    entries = _entry_reader()
    series = []
    for history in checker.histories:
        for position, metric in enumerate(list(history.metrics) or [""]):
            if checker.chooses(history, metric or None):
                whole = by_series.get((history, None)) if position == 0 else None
                described = _described(history, metric, whole or by_series.get((history, metric)))
                described["detail"] = _detail(history, metric, entries, settings)
                rank = ORDER.index(described["verdict"]) if described["verdict"] else len(ORDER)
                # As text at once: its points take a tenth of the memory so.
                series.append((rank, _encoded(mask_document(described) | _plotted(history, metric, numbers, checker))))
    series.sort(key=lambda pair: pair[0])
    about = {"tally": tally([checked.verdict for checked in checks]), "news": NEWS, "runs": list(map(_run, runs))}
    encoded = f'{_encoded(mask_document(about))[:-1]},"series":[{",".join(text for _, text in series)}]}}'
    parts = {"style": _asset("page.css"), "data": encoded, "script": _asset("page.js"), "plotly": _plotly()}
    return _asset("page.html").format_map(parts)


def _encoded(document: object) -> str:
    """Escaped, no text in the data can close its script element."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")


def _plotly() -> str:
    """Read from its package without importing that, which takes a second."""
    spec = importlib.util.find_spec("plotly")
    assert spec and spec.origin
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def _run(run: RunInfo) -> dict[str, Any]:
    versions = [f"{name} {run.packages[name]}" for name in _VERSIONS if name in run.packages]
    commit = " ".join(filter(None, (run.branch, (run.sha or "")[:10], "(dirty)" * run.dirty)))
    return {"id": run.id, "started": run.started, "about": [*versions, *filter(None, [commit])]}


def _described(history: CaseHistory, metric: str, checked: Checked | None) -> dict[str, Any]:
    about = history.metrics.get(metric)
    found: dict[str, Any] = {
        "case": history.title,
        "metric": metric,
        "where": str(history.setting),
        "params": history.params,
    }
    found |= {"unit": about["unit"], "better": about["better"]} if about else {}
    if checked is None:
        return found | {"verdict": None}
    verdict = checked.verdict
    found |= {key: getattr(verdict, key) for key in ("verdict", "reason", "ratio", "interval", "since")}
    return found | {"packages": describe_packages(verdict.packages)}


def _short(value: float) -> float:
    return float(f"{value:.6g}")


def _plotted(history: CaseHistory, metric: str, numbers: dict[RunInfo, int], checker: Checker) -> dict[str, Any]:
    groups: dict[str, list[Point]] = {"main": [], "flagged": [], "other": []}
    for point in (point for point in history.points if metric in point.values):
        groups["other" if not is_mainline(point.run, checker.branch) else "flagged" if point.flags else "main"].append(
            point
        )
    plotted: dict[str, Any] = {
        name: {"runs": [numbers[p.run] for p in points], "values": [_short(p.values[metric]) for p in points]}
        for name, points in groups.items()
    }
    plotted["failed"] = [numbers[point.run] for point in history.points if point.status in FAILED_STATUSES]
    values = plotted["main"]["values"]
    margin = math.log1p(history.metrics[metric].get("min_change", checker.min_change)) if values else 0
    return plotted | {"levels": _levels(values, margin) if len(values) >= shifts.FEWEST_RUNS else []}


def _levels(values: list[float], margin: float) -> list[dict[str, float]]:
    """The stretches between shifts, each with a band of two noises around its median."""
    starts = [0, *(shift.start for shift in shifts.lasting_shifts(costs_of(values, None), margin))]
    levels = []
    for start, end in zip(starts, [*starts[1:], len(values)], strict=True):
        middle, reach = statistics.median(values[start:end]), 2 * shifts.noise(values[start:end])
        levels.append({"first": start, "last": end - 1, "low": _short(middle - reach), "high": _short(middle + reach)})
    return levels


def _entry_reader() -> Callable[[Path], dict[str, CaseRecord]]:
    @functools.lru_cache(maxsize=16)
    def entries(folder: Path) -> dict[str, CaseRecord]:
        return {case_key(case): case for case in reversed(store.read_run(folder)["cases"])}

    return entries


def _detail(
    history: CaseHistory, metric: str, entries: Callable[[Path], dict[str, CaseRecord]], settings: Settings
) -> dict[str, Any] | None:
    """Of the newest run that has a result or a failure."""
    point = next((p for p in reversed(history.points) if metric in p.values or p.status in FAILED_STATUSES), None)
    if point is None or point.run.folder is None:
        return None
    case = entries(point.run.folder)[history.key]
    samples = case["metrics"][metric]["samples"] if metric in case["metrics"] else []
    gpus = case.get("telemetry", {}).get("gpus", [])
    detail: dict[str, Any] = {
        "run": point.run.id,
        "error": case.get("error"),
        "flags": case.get("flags", {}),
        "count": len(samples),
    }
    detail["samples"] = list(map(_short, samples[:: math.ceil(len(samples) / _MOST_SAMPLES) or 1]))
    detail["clocks"] = [{"seconds": gpu["seconds"], "mhz": gpu["sm_mhz"]} for gpu in gpus]
    if case["status"] in FAILED_STATUSES and "log" in case:
        detail["log"] = _end_of_log(point.run.folder, safe_key(case["log"]), settings)
    return detail


def _end_of_log(folder: Path, name: str, settings: Settings) -> str:
    with suppress(OSError, Failure):
        complete_run(folder, settings, [name])
        if (folder / name).resolve().is_relative_to(folder.resolve()):
            with (folder / name).open("rb") as file:
                file.seek(max(0, file.seek(0, 2) - _LOG_BYTES))
                return file.read().decode(errors="replace")
    return ""
