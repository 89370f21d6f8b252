"""Runs as the table that ends a benchmark. Variants stand side by side."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from nightbench.console import Console
from nightbench.results.record import FAILED_STATUSES, CaseRecord, RunRecord, title_of
from nightbench.results.summary import figure, spread


def _median(case: CaseRecord, name: str) -> str:
    if not (metric := case["metrics"].get(name)):
        return "-"
    return f"{figure(statistics.median(metric['samples']))} {metric['unit']}".strip()


def _spread(case: CaseRecord, name: str) -> str:
    share = spread(case["metrics"][name]["samples"]) if name in case["metrics"] else None
    return "-" if share is None else f"+-{share:.1%}"


def _status(case: CaseRecord) -> str:
    flags = ", ".join(case.get("flags", {}))
    return f"{case['status']} ({flags})" if flags else case["status"]


def headline(case: CaseRecord) -> str:
    """A workload lists its main metric first."""
    if not case["metrics"]:
        return (case["error"] or "").partition("\n")[0][:300]
    return _median(case, next(iter(case["metrics"])))


def _rows(runs: list[RunRecord]) -> Iterator[list[str]]:
    for sides in zip(*(run["cases"] for run in runs), strict=True):
        name = next((name for case in sides for name in case["metrics"]), "-")
        cells = [cell for case in sides for cell in (_median(case, name), _spread(case, name), _status(case))]
        yield [title_of(sides[0]), name, *cells]


def _notes(run: RunRecord, folder: Path) -> Iterator[str]:
    for case in run["cases"]:
        title = title_of(case) + (f" [{run['variant']}]" if run["variant"] else "")
        if case["error"]:
            log = f"\n  log: {folder / case['log']}" if case["status"] in FAILED_STATUSES else ""
            yield f"{title}: {case['status']}: {headline(case)}{log}"
        for flag, reason in case.get("flags", {}).items():
            yield f"{title}: {flag}: {reason}"


def show_runs(runs: list[RunRecord], folders: list[Path], console: Console) -> None:
    header = ["case", "metric"]
    for run in runs:
        header += [f"median ({run['variant']})" if run["variant"] else "median", "spread", "status"]
    console.line()
    console.table(header, list(_rows(runs)))
    console.line()
    for run, folder in zip(runs, folders, strict=True):
        for note in _notes(run, folder):
            console.line(note)
    for run, folder in zip(runs, folders, strict=True):
        packages = run["environment"]["packages"]
        differing = {name for other in runs for name, _ in other["environment"]["packages"].items() ^ packages.items()}
        shown = ", ".join(
            f"{name} {packages[name]}" for name in ("torch", *sorted(differing - {"torch"})) if name in packages
        )
        label = " ".join(filter(None, (run["environment"]["name"], run["variant"], shown and f"({shown})")))
        console.line(f"Run {label} is stored in {folder}")
        if run["status"] == "interrupted":
            console.line(f"Finish it with `bench --resume {folder}`")
