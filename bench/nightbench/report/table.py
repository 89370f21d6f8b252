"""Runs as the table that ends a benchmark. Variants stand side by side."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from nightbench.base.console import Console
from nightbench.base.words import amount, figure
from nightbench.model.metrics import (
    FAILED_REQUESTS,
    FIRST_TOKEN,
    MEMORY_GROWTH,
    OF_KERNELS,
    OF_SERVERS,
    PEAK_MEMORY,
    PER_TOKEN,
    START_UP,
    THROUGHPUT,
)
from nightbench.model.run import CaseRecord, Run, RunStatus, Status, without_repeats
from nightbench.specs.documents import as_text

_MOST_METRICS = 20
_OF_A_LOAD = [THROUGHPUT, FIRST_TOKEN, PER_TOKEN, FAILED_REQUESTS]
Table = tuple[list[str], list[list[str]]]  # its header and its rows


def _median(case: CaseRecord, name: str) -> str:
    metric = case.metrics.get(name)
    return amount(metric.median, metric.unit) if metric else "-"


def _cells(case: CaseRecord | None, name: str) -> list[str]:
    """The median, the spread and the status."""
    if not case:
        return ["-", "-", "absent"]
    spread = case.metrics[name].spread if name in case.metrics else None
    status = f"{case.status} ({', '.join(case.flags)})" if case.flags else case.status
    return [_median(case, name), "-" if spread is None else f"+-{spread:.1%}", status]


def headline(case: CaseRecord) -> str:
    """A workload lists its main metric first."""
    if case.error or not case.metrics:
        return (case.error or "").partition("\n")[0][:300]
    return _median(case, next(iter(case.metrics)))


def table_of(runs: list[Run], without_suites: Collection[str] = ()) -> Table:
    header, rows = ["case", "metric"], []
    for run in runs:
        header += [f"median ({run.variant})" if run.variant else "median", "spread", "status"]
    sides = [_by_title(run, without_suites) for run in runs]
    for key in dict.fromkeys(key for side in sides for key in side):
        cases = [side.get(key) for side in sides]
        names = list(dict.fromkeys(name for case in cases if case for name in case.metrics)) or ["-"]
        for name in _shown(names, list(filter(None, cases)), len(sides[0]) <= _MOST_METRICS):
            rows.append([key[0], name, *(cell for case in cases for cell in _cells(case, name))])
    return header, rows


def _shown(names: list[str], cases: list[CaseRecord], has_room: bool) -> list[str]:
    """The main metric, memory, and what the user's own code has measured. Only our workloads have a main one."""
    if cases[0].workload in ("command", "ingest"):
        return names[: _MOST_METRICS if has_room else 1]
    wanted = {PEAK_MEMORY, *OF_SERVERS, *(name for case in cases for name in case.details.get("own_metrics", ()))}
    if any(MEMORY_GROWTH in case.metrics and case.metrics[MEMORY_GROWTH].median for case in cases):
        wanted.add(MEMORY_GROWTH)
    return [names[0], *(name for name in names[1:] if name in wanted)][:_MOST_METRICS]


def _by_title(run: Run, without_suites: Collection[str]) -> dict[tuple[str, int], CaseRecord]:
    """A repeated case has a row for each entry. Parts follow the case that reported them."""
    seen: Counter[str] = Counter()
    cases = {}
    for _, case in sorted(enumerate(run.cases), key=lambda pair: pair[1].whole_index(pair[0])):
        if not case.pair and case.suite not in without_suites:
            seen[case.title] += 1
            cases[case.title, seen[case.title]] = case
    return cases


def _notes(run: Run, folder: Path) -> Iterator[str]:
    variant = f" [{run.variant}]" if run.variant else ""
    for case in without_repeats(run.cases):
        title = case.title + variant
        if case.error:
            log = f"\n  log: {folder / case.log}" if case.status.has_failed and case.log is not None else ""
            if log and (of_server := case.details.get("server_log")):
                end = case.error.splitlines()[1:] if "server_failed" in case.details else []
                log = "".join(f"\n  {line}" for line in end) + f"{log}\n  the server's log: {folder / of_server}"
            yield f"{title}: {case.status}: {headline(case)}{log}"
        for flag, reason in case.flags.items():
            yield f"{title}: {flag}: {reason}"
        if case.long_first_call and "first-call" not in case.flags:
            yield f"{title}: the first call took {figure(case.long_first_call)} ms, which its time leaves out"
        if stalls := case.details.get("stalls"):
            yield f"{title}: its time includes {figure(stalls['seconds_per_call'] * 1e3)} ms a call of recurring stalls"
        if why := case.details.get("no_speedup"):
            yield f"{title}: no speedup, and its output is unchecked: {why}"
        if case.status is Status.OK and (unread := case.details.get("unread")):
            yield f"{title}: not numbers: {', '.join(f'{name} ({text[:40]!r})' for name, text in unread.items())}"
    for case in {c.details.get("server_log"): c for c in without_repeats(run.cases) if START_UP in c.metrics}.values():
        if case.workload == "serving":
            said = ", ".join(f"{name} {_median(case, name)}" for name in OF_SERVERS if name in case.metrics)
            yield f"{case.suite}{variant}: {said}"
    for suite, mean in run.speedups.items():
        if mean.cases > 1:
            yield f"{suite}{variant}: the geometric mean of {mean.cases} speedups is {mean.geometric_mean:.3f}x"


def run_label(run: Run, also: Iterable[str] = ()) -> str:
    packages = run.environment.packages
    shown = ", ".join(f"{name} {packages[name]}" for name in dict.fromkeys(("torch", *also)) if name in packages)
    return " ".join(filter(None, (run.environment.name, run.variant, shown and f"({shown})")))


def show_runs(runs: list[Run], folders: list[Path], console: Console) -> None:
    sweeps = dict(_sweep_tables(runs[0])) if len(runs) == 1 else {}
    compiled = {case.suite for run in runs for case in run.cases if case.is_only_compiled}
    served = {case.suite for run in runs for case in run.cases if case.workload == "serving"}
    tables = [table_of(runs, {*sweeps, *compiled, *served}), *itertools.chain(*sweeps.values())]
    tables += [_wide_table(runs, compiled, "kernel", [*OF_KERNELS]), _wide_table(runs, served, "load", _OF_A_LOAD)]
    for header, rows in tables:
        if rows:
            console.line()
            console.table(header, rows)
    console.line()
    for run, folder in zip(runs, folders, strict=True):
        for note in _notes(run, folder):
            console.line(note)
    for run, folder in zip(runs, folders, strict=True):
        packages = run.environment.packages
        differing = {name for other in runs for name, _ in other.environment.packages.items() ^ packages.items()}
        console.line(f"Run {run_label(run, sorted(differing))} is stored in {folder}")
        if run.status is RunStatus.INTERRUPTED and run.purpose is None:
            console.line(f"Finish it with `bench --resume {folder}`")


def _wide_table(runs: list[Run], suites: Collection[str], noun: str, metrics: list[str]) -> Table:
    """A row for each case, and a column for each metric. Where variants differ, a cell has both."""
    sides = [_by_title(run, {case.suite for case in run.cases}.difference(suites)) for run in runs]
    rows = []
    for key in dict.fromkeys(key for side in sides for key in side):
        cases = [side.get(key) for side in sides]
        if any(not case or case.metrics or case.status is not Status.OK for case in cases):
            columns = [[_median(case, name) if case else "-" for case in cases] for name in metrics]
            columns.append([case.status if case else "absent" for case in cases])
            rows.append([key[0], *(" -> ".join(dict.fromkeys(cells)) for cells in columns)])
    return [noun, *metrics, "status"], rows


def _sweep_cell(case: CaseRecord | None) -> str:
    if case is None or case.status is not Status.OK:
        return case.status if case else "-"
    time, speedup = case.metrics["time"], case.metrics.get("speedup")
    notes = [f"{speedup.median:.2f}x"] if speedup else []
    notes += case.flags
    return amount(time.median, time.unit) + (f" ({', '.join(notes)})" if notes else "")


def _sweep_tables(run: Run) -> Iterator[tuple[str, list[Table]]]:
    """For each suite with a `baseline`: a row for each size, and a column for each implementation. Time comes first."""
    cases = without_repeats(run.cases)
    baselines = {case.suite: found for case in cases if (found := case.details.get("baseline"))}
    for suite, baseline in baselines.items():
        own = [case for case in cases if case.suite == suite]
        texts = [{key: as_text(value) for key, value in case.params.items()} for case in own]
        swept = [key for key in texts[0] if key not in baseline and len({text[key] for text in texts}) > 1]
        grid = {
            (tuple(text[key] for key in swept), ",".join(text[key] for key in baseline)): case
            for text, case in zip(texts, own, strict=True)
        }
        first = ",".join(map(as_text, baseline.values()))
        columns = sorted(dict.fromkeys(column for _, column in grid), key=lambda column: column != first)
        header = [*swept, *(f"{name} (baseline)" if name == first else name for name in columns)]
        rows = {row: [grid.get((row, column)) for column in columns] for row, _ in grid}
        tables = [(["suite", *header], [[suite, *row, *map(_sweep_cell, found)] for row, found in rows.items()])]
        names = list(dict.fromkeys(["time", *(name for case in own for name in case.metrics)]))
        for name in _shown(names, own, has_room=True)[1:]:
            cells = [
                ["", *row, *(_median(case, name) if case else "-" for case in found)] for row, found in rows.items()
            ]
            tables.append(([name, *header], cells))
        yield suite, tables
