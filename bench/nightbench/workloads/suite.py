"""Suites: a workload, and the parameters and matrix that make its cases."""

import dataclasses
import difflib
import fnmatch
import itertools
import json
import math
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, suggest
from nightbench.base.launch import PACKAGE
from nightbench.specs.checkout import Checkout
from nightbench.specs.documents import YAML_SUFFIXES, as_text, find_named, read_toml, validate
from nightbench.workloads import WORKLOADS
from nightbench.workloads.base import Case, Suite, SuiteFile
from nightbench.workloads.harness import ListedCase, is_unlisted

_CHECKOUT_KEYS = ("checkout.repo", "checkout.ref")


def load_cases(
    names: Sequence[str], assignments: Sequence[str], only: Sequence[str], root: Path, shard: str | None = None
) -> list[Case]:
    by_path = {suite.path: suite for suite in (load_suite(name, root) for name in names)}
    overrides = dict(parse_assignment(text) for text in assignments)
    suites = [_with_checkout(suite, overrides) for suite in by_path.values()]
    for first, second in itertools.combinations(suites, 2):
        if first.name == second.name:
            raise BadInput(f"two suites are named '{first.name}': {first.path} and {second.path}. Rename one")
    for key in overrides:
        if not any(suite.checkout if key in _CHECKOUT_KEYS else takes(suite, key) for suite in suites):
            known = {name for suite in suites for name in suite.workload.parameter_names() or ()}
            raise BadInput(f"--set: unknown parameter '{key}'. {suggest(key, [*known, 'timeout'])}")
    overrides = {key: value for key, value in overrides.items() if key not in _CHECKOUT_KEYS}
    cases = [case for suite in suites for case in cases_of(suite, overrides)]
    if any(map(is_unlisted, cases)):  # `choose_listed` does the rest, once the environment is there
        _parse_shard(shard or "1/1")
        chosen = [case for case in cases if is_unlisted(case) or _is_picked(case, only or ["*"])]
        return _with_fitted_suites(_with_baselines(chosen, cases))
    cases = _select(cases, only) if only else cases
    return _with_fitted_suites(_shard(cases, shard) if shard else cases)


def choose_listed(cases: list[Case], only: Sequence[str], shard: str | None) -> list[Case]:
    broken = [case for case in cases if isinstance(case, ListedCase) and "error" in case.entry]
    for pattern in only:
        if broken and not any(_is_picked(case, [pattern]) for case in cases):
            cases = [*cases, _lost(pattern, broken, cases)]
    cases = _select(cases, only) if only else cases
    return _shard(cases, shard) if shard else cases


def _lost(pattern: str, broken: list[ListedCase], cases: list[Case]) -> ListedCase:
    """A pattern that matches nothing may mean a benchmark in a file that does not load, so it is a failed case."""
    likeliest = next((case for case in broken if case.entry["name"] in pattern), broken[0])
    error = f"--only matches no case, and {likeliest.title} is broken: {likeliest.entry['error']}"
    if broken[1:]:
        error += f". So are {len(broken) - 1} more files"
    if near := difflib.get_close_matches(pattern, [case.name for case in cases], n=1):
        error += f". Did you mean '{near[0]}'?"
    name = pattern.removeprefix(f"{likeliest.suite.name}/")
    entry = {**likeliest.entry, "name": name, "error": error}
    return dataclasses.replace(likeliest, name=name, params=likeliest.params | {"benchmark": name}, entry=entry)


def _parse_shard(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", shard)
    if not found or int(found[1]) > int(found[2]):
        raise BadInput(f"--shard takes I/N with I from 1 to N, such as 1/4, not {shard!r}")
    return int(found[1]), int(found[2])


def _shard(cases: list[Case], shard: str) -> list[Case]:
    """Dealt in turn, so that the slow end of a matrix is spread over all shards."""
    (number, count), families = _parse_shard(shard), list(dict.fromkeys(map(family_of, cases)))
    if not (ours := set(families[number - 1 :: count])):
        raise BadInput(f"--shard {shard} is empty: these cases split into at most {len(families)} parts")
    return [case for case in cases if family_of(case) in ours]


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


def load_suite(given: str, root: Path) -> Suite:
    path = find_named(given, "suite", [root / "suites", PACKAGE / "suites"], (*YAML_SUFFIXES, ".toml"))
    if path.suffix.lower() in YAML_SUFFIXES:
        from nightbench.workloads.torchao import read_torchao_config

        return Suite(path.stem, path, WORKLOADS["micro"], SuiteFile(workload="micro"), read_torchao_config(path))
    content = read_toml(path)
    name = content.get("workload")
    if name is None:
        raise BadInput(f"{path}: 'workload' is missing. Set it to one of: {', '.join(WORKLOADS)}")
    if not isinstance(name, str) or name not in WORKLOADS:
        raise BadInput(f"{path}: unknown workload {name!r}. {suggest(str(name), WORKLOADS)}")
    workload = WORKLOADS[name]
    return Suite(path.stem, path, workload, validate(workload.suite_file, content, str(path)))


def _with_checkout(suite: Suite, overrides: Mapping[str, Any]) -> Suite:
    given = {key.partition(".")[2]: as_text(overrides[key]) for key in _CHECKOUT_KEYS if key in overrides}
    if not (given and suite.checkout):
        return suite
    checkout = validate(Checkout, suite.checkout.model_dump() | given, "--set").relative_to(Path.cwd())
    return dataclasses.replace(suite, file=suite.file.model_copy(update={"checkout": checkout}))


def _with_fitted_suites(cases: list[Case]) -> list[Case]:
    fitted = []
    for _, grouped in itertools.groupby(cases, lambda case: case.suite.name):
        group = list(grouped)
        suite = group[0].workload.suite_for(group)
        fitted += [dataclasses.replace(case, suite=suite) for case in group]
    return fitted


def _is_picked(case: Case, patterns: Sequence[str]) -> bool:
    others = case.workload.other_names(case)
    if not {case.name, case.title, *others, *(f"{case.suite.name}/{name}" for name in others)}.isdisjoint(patterns):
        return True
    return any(fnmatch.fnmatchcase(name, pattern) for name in (case.name, case.title) for pattern in patterns)


def _select(cases: list[Case], patterns: Sequence[str]) -> list[Case]:
    for pattern in patterns:
        if not any(_is_picked(case, [pattern]) for case in cases):
            raise BadInput(f"--only '{pattern}' matches no case. {suggest(pattern, [c.name for c in cases[:50]])}")
    return _with_baselines([case for case in cases if _is_picked(case, patterns)], cases)


def family_of(case: Case) -> str:
    """Equal for a baseline and the cases that are measured against it."""
    return json.dumps([case.suite.name, case.workload.baseline_of(case) or case.params], sort_keys=True)


def _with_baselines(chosen: list[Case], cases: list[Case]) -> list[Case]:
    titles = {case.title for case in chosen}
    families = {family_of(case) for case in chosen if case.workload.baseline_of(case)}
    return [c for c in cases if c.title in titles or (not c.workload.baseline_of(c) and family_of(c) in families)]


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
