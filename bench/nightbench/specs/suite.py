"""Suites: a workload, and the parameters and matrix that make its cases."""

import fnmatch
import itertools
import json
import math
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nightbench.errors import BadInput, suggest
from nightbench.launch import PACKAGE
from nightbench.specs.documents import as_text, find_named, read_toml, validate
from nightbench.workloads import WORKLOADS
from nightbench.workloads.base import Case, Suite

MOST_CASES = 100_000


def load_cases(names: Sequence[str], assignments: Sequence[str], only: Sequence[str], root: Path) -> list[Case]:
    paths = dict.fromkeys(find_named(name, "suite", [root / "suites", PACKAGE / "suites"]) for name in names)
    suites = [_load_suite(path) for path in paths]
    for first, second in itertools.combinations(suites, 2):
        if first.name == second.name:
            raise BadInput(f"two suites are named '{first.name}': {first.path} and {second.path}. Rename one")
    overrides = dict(parse_assignment(text) for text in assignments)
    for key in overrides:
        if not any(_takes(suite, key) for suite in suites):
            known = {name for suite in suites for name in suite.workload.parameter_names() or ()}
            raise BadInput(f"--set: unknown parameter '{key}'. {suggest(key, [*known, 'timeout'])}")
    cases = [case for suite in suites for case in _cases(suite, overrides)]
    return _select(cases, only) if only else cases


def parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise BadInput(f"--set takes KEY=VALUE, not {text!r}")
    try:
        parsed = tomllib.loads(f"value = {value}")
        json.dumps(parsed, allow_nan=False)
    except (ValueError, TypeError, RecursionError):
        # Not TOML, or a date or NaN, which a record cannot hold.
        return key.strip(), value
    return key.strip(), parsed["value"] if len(parsed) == 1 else value


def _load_suite(path: Path) -> Suite:
    content = read_toml(path)
    name = content.get("workload")
    if name is None:
        raise BadInput(f"{path}: 'workload' is missing. Set it to one of: {', '.join(WORKLOADS)}")
    if not isinstance(name, str) or name not in WORKLOADS:
        raise BadInput(f"{path}: unknown workload {name!r}. {suggest(str(name), WORKLOADS)}")
    workload = WORKLOADS[name]
    return Suite(path.stem, path, workload, validate(workload.suite_file, content, str(path)))


def _takes(suite: Suite, key: str) -> bool:
    names = suite.workload.parameter_names()
    return key == "timeout" or names is None or key in names


def _cases(suite: Suite, overrides: Mapping[str, Any]) -> list[Case]:
    params, matrix = dict(suite.file.params), dict(suite.file.matrix)
    overrides = {key: value for key, value in overrides.items() if _takes(suite, key)}
    timeout = suite.file.timeout
    if "timeout" in overrides and "timeout" not in params | matrix:
        timeout = overrides.pop("timeout")
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or timeout <= 0:
            raise BadInput(f"--set: 'timeout' should be a positive number of seconds, not {timeout!r}")
    for key, value in overrides.items():
        # Built-in workloads have no list parameters, so a list can only mean an axis.
        if key in matrix or (isinstance(value, list) and suite.workload.parameter_names() is not None):
            matrix[key] = value if isinstance(value, list) else [value]
        else:
            params[key] = value
    _check_matrix(suite, matrix)
    where = f"the suite {suite.name} with --set" if overrides else str(suite.path)
    cases = []
    for values in itertools.product(*matrix.values()):
        cell = dict(zip(matrix, values, strict=True))
        name = ",".join(f"{key}={as_text(value)}" for key, value in cell.items()) or suite.name
        checked = suite.workload.check_params(params | cell, suite, where)
        cases.append(Case(suite, name, checked, timeout, frozenset(overrides)))
    return cases


def _check_matrix(suite: Suite, matrix: Mapping[str, list[Any]]) -> None:
    for key, values in matrix.items():
        if not values:
            raise BadInput(f"{suite.path}: the matrix axis '{key}' is empty, so there would be no cases")
        if len({as_text(value) for value in values}) < len(values):
            raise BadInput(f"{suite.path}: the matrix axis '{key}' holds a value twice")
    if (count := math.prod(map(len, matrix.values()))) > MOST_CASES:
        raise BadInput(f"{suite.path}: the matrix has {count:,} cases, and the limit is {MOST_CASES:,}")


def _select(cases: list[Case], patterns: Sequence[str]) -> list[Case]:
    def matches(case: Case, pattern: str) -> bool:
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in (case.name, case.title))

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            raise BadInput(f"--only '{pattern}' matches no case. {suggest(pattern, [c.name for c in cases[:50]])}")
    return [case for case in cases if any(matches(case, pattern) for pattern in patterns)]
