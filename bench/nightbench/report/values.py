"""Chooses runs and their cases by `--where`, and writes their values as a tidy table."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import TextIO

from nightbench.judge.where import Where
from nightbench.model.digest import describe
from nightbench.model.run import CaseRecord, Run, Status
from nightbench.model.series import RunInfo

_OF_A_RUN = ("id", "started", "status", "purpose", "repo", "branch", "sha", "env", "variant", "hardware")
RUN_KEYS = {*_OF_A_RUN, "gpu", "suite"}  # the index can answer for these
COLUMNS = (
    *("run", "started", "purpose", "excluded", "repo", "branch", "sha", "env", "variant", "hardware"),
    *("suite", "case", "params", "entry", "status", "flags", "metric", "unit", "better", "sample", "value"),
)


def run_facts(run: RunInfo) -> dict[str, str | None]:
    return {key: getattr(run, key) for key in _OF_A_RUN} | {"repo": run.repo or None, "variant": run.variant or None}


def has_run(where: Where, run: RunInfo) -> bool:
    has_suite = any(where.allows({"suite": suite}) for suite in run.suites or [""])
    return has_suite and where.allows(run_facts(run) | {"gpu": run.hardware})


def case_keys(run: Run) -> set[str]:
    return {"case", "metric", *(key for case in run.cases for key in case.params)}


def fitting_cases(where: Where, run: Run) -> Iterator[tuple[int, CaseRecord, list[str]]]:
    """Each with its position and the metrics that fit."""
    for position, case in enumerate(run.cases):
        facts = {key: case.params.get(key) for key in where.globs.keys() - {*RUN_KEYS, "metric"}}
        metrics = [name for name in case.metrics if where.allows({"metric": name})]
        if where.allows(facts | {"suite": case.suite, "case": case.name}) and (metrics or "metric" not in where.globs):
            yield position, case, metrics


def write_values(runs: Iterable[Run], where: Where, excluded: Mapping[str, str], file: TextIO) -> int:
    """One row for each sample, and one with no value for a case that has none. Returns how many."""
    writer, count = csv.writer(file), 0
    writer.writerow(COLUMNS)
    for run in runs:
        about = {**run_facts(describe(run)), "run": run.id, "excluded": excluded.get(run.id)}
        of_run = _texts(*(about[column] for column in COLUMNS[: COLUMNS.index("hardware")]))
        for position, case, metrics in fitting_cases(where, run):
            params = json.dumps(case.params, ensure_ascii=False, sort_keys=True)
            start = [*of_run, *_texts(run.hardware(case), case.suite, case.name, params), position]
            start += _texts(case.status, ", ".join(case.flags or ()))
            rows = [[*start, *value] for value in _values(case, metrics)] or [[*start, *[""] * 5]]
            writer.writerows(rows)
            count += len(rows)
    return count


def _values(case: CaseRecord, metrics: list[str]) -> Iterator[list[object]]:
    """What a failed case wrote is no measurement."""
    for name in metrics if case.status is Status.OK else ():
        about = _texts(name, (metric := case.metrics[name]).unit, metric.better)
        yield from ([*about, number, sample] for number, sample in enumerate(metric.samples))


def _texts(*texts: str | None) -> list[str]:
    """A spreadsheet would run a cell that looks like a formula. After an apostrophe, it is text."""
    cells = (str(text or "") for text in texts)
    return [
        f"'{cell}" if cell[:1] in ("\t", "\r") or cell.lstrip()[:1] in ("=", "+", "-", "@") else cell for cell in cells
    ]
