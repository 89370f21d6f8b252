"""Chooses runs and their cases by `--where`, and writes their values as a tidy table."""

import csv
import fnmatch
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from nightbench.base.errors import BadInput, suggest
from nightbench.history.entries import Summary, summary_of
from nightbench.model.run import CaseRecord, Run, Status
from nightbench.specs.documents import as_text

_OF_A_RUN = ("id", "started", "status", "purpose", "repo", "branch", "sha", "env", "variant", "hardware", "gpu")
COLUMNS = (
    *("run", "started", "purpose", "excluded", "repo", "branch", "sha", "env", "variant", "hardware"),
    *("suite", "case", "params", "entry", "status", "flags", "metric", "unit", "better", "sample", "value"),
)


class Where:
    """Rules for different keys must all hold, and of those for one key, any."""

    def __init__(self, rules: Sequence[str]) -> None:
        self._rules: dict[str, list[str]] = {}
        for key, equals, pattern in (rule.partition("=") for rule in rules):
            if not equals:
                raise BadInput(f"--where takes KEY=GLOB, such as env=nightly, not '{key}'")
            self._rules.setdefault(key, []).append(pattern)
        self._of_cases = self._rules.keys() - {*_OF_A_RUN, "metric"}
        self._known = {*_OF_A_RUN, "suite", "case", "metric"}

    @property
    def needs_records(self) -> bool:
        return bool(self._rules.keys() - {*_OF_A_RUN, "suite"})

    def _fits(self, key: str, value: object) -> bool:
        text = "" if value is None else as_text(value)
        return key not in self._rules or any(text == p or fnmatch.fnmatchcase(text, p) for p in self._rules[key])

    def takes(self, run: Summary) -> bool:
        facts: dict[str, Any] = {**run, "gpu": run["hardware"]}
        has_suite = any(self._fits("suite", suite) for suite in run["suites"] or [""])
        return has_suite and all(self._fits(key, facts[key]) for key in _OF_A_RUN)

    def cases(self, run: Run) -> Iterator[tuple[int, CaseRecord, list[str]]]:
        """The entries that fit, each with its position and the metrics that fit."""
        for position, case in enumerate(run.cases):
            self._known.update(case.params)
            facts = case.params | {"suite": case.suite, "case": case.name}
            metrics = [name for name in case.metrics if self._fits("metric", name)]
            if all(self._fits(key, facts.get(key)) for key in self._of_cases) and (
                metrics or "metric" not in self._rules
            ):
                yield position, case, metrics

    def refuse_unknown_keys(self) -> None:
        """Any parameter of a case is a key, so this is asked after the cases have been seen."""
        for key in self._rules.keys() - self._known:
            raise BadInput(f"--where takes KEY=GLOB, and '{key}' is no key. {suggest(key, self._known)}")


def write_values(runs: Iterable[Run], where: Where, excluded: Mapping[str, str], file: TextIO) -> int:
    """One row for each sample, and one with no value for a case that has none. Returns how many."""
    writer, count = csv.writer(file), 0
    writer.writerow(COLUMNS)
    for run in runs:
        about: dict[str, Any] = {**summary_of(run), "run": run.id, "excluded": excluded.get(run.id)}
        of_run = _texts(*(about[column] for column in COLUMNS[: COLUMNS.index("hardware")]))
        for position, case, metrics in where.cases(run):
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
