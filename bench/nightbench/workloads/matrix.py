"""Crosses a suite's parameters, its matrix and `--set` into cases."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from nightbench.base.errors import BadInput, suggest
from nightbench.specs.documents import as_text
from nightbench.workloads.base import Case, Suite

MOST_CASES = 100_000


def takes(suite: Suite, key: str) -> bool:
    names = suite.workload.parameter_names()
    return key == "timeout" or names is None or key in names


def cases_of(suite: Suite, assignments: Mapping[str, Any]) -> list[Case]:
    workload = suite.workload
    overrides = {key: value for key, value in assignments.items() if takes(suite, key)}
    overrides = workload.assignments_from_variables(overrides) | overrides
    params, matrix = dict(suite.file.params), dict(suite.file.matrix)
    exclusions = matrix.pop("exclude", [])
    timeout = suite.file.timeout
    if "timeout" in overrides and "timeout" not in params | matrix:
        timeout = overrides.pop("timeout")
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or timeout <= 0:
            raise BadInput(f"--set: 'timeout' should be a positive number of seconds, not {timeout!r}")
    for key, value in overrides.items():
        # Built-in workloads have no list parameters, so a list can only mean an axis.
        if key in matrix or (isinstance(value, list) and workload.parameter_names() is not None):
            matrix[key] = value if isinstance(value, list) else [value]
        else:
            params[key] = value
    _check_matrix(suite, matrix)
    _check_exclusions(suite, exclusions, workload.parameter_names() or [*params, *matrix])
    where = f"the suite {suite.name} with --set" if overrides else str(suite.path)
    cases: dict[str, Case] = {}
    for axes, checked in _cells(suite, params, matrix, where):
        if not any(all(as_text(checked[key]) == as_text(value) for key, value in rule.items()) for rule in exclusions):
            name = workload.case_name(axes, checked) or suite.name
            case = cases.setdefault(name, Case(suite, name, checked, timeout, frozenset(overrides)))
            if not suite.rows[0] and case.params != checked:
                raise BadInput(f"{where}: two cases would be named '{name}'")
    if not cases:
        raise BadInput(f"{where}: every case is excluded")
    return list(cases.values())


def _cells(
    suite: Suite, params: Mapping[str, Any], matrix: Mapping[str, list[Any]], where: str
) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    for row, *values in itertools.product(suite.rows, *matrix.values()):
        axes = dict(zip(matrix, values, strict=True))
        checked = suite.workload.check_params({**row, **params, **axes}, suite, where)
        for further in suite.workload.split(checked):
            yield axes | further, checked | further


def _check_matrix(suite: Suite, matrix: Mapping[str, list[Any]]) -> None:
    for key, values in matrix.items():
        if not values:
            raise BadInput(f"{suite.path}: the matrix axis '{key}' is empty, so there would be no cases")
        if len({as_text(value) for value in values}) < len(values):
            raise BadInput(f"{suite.path}: the matrix axis '{key}' holds a value twice")
    if (count := len(suite.rows) * math.prod(map(len, matrix.values()))) > MOST_CASES:
        raise BadInput(f"{suite.path}: the matrix has {count:,} cases, and the limit is {MOST_CASES:,}")


def _check_exclusions(suite: Suite, exclusions: list[Any], known: list[str]) -> None:
    for rule in exclusions:
        if not isinstance(rule, dict) or not rule:
            raise BadInput(f"{suite.path}: 'matrix.exclude' takes tables such as {{ compile = true }}, not {rule!r}")
        for key in sorted(rule.keys() - known):
            raise BadInput(f"{suite.path}: 'matrix.exclude' names the unknown parameter '{key}'. {suggest(key, known)}")
