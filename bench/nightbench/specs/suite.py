"""Suites: a workload, and the parameters and matrix that make its cases."""

import dataclasses
import fnmatch
import itertools
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from nightbench.errors import BadInput, suggest
from nightbench.launch import PACKAGE
from nightbench.specs.checkout import Checkout
from nightbench.specs.documents import YAML_SUFFIXES, as_text, find_named, read_toml, validate
from nightbench.specs.matrix import cases_of, takes
from nightbench.workloads import WORKLOADS
from nightbench.workloads.base import Case, Suite, SuiteFile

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
    cases = _select(cases, only) if only else cases
    return _with_fitted_suites(_shard(cases, shard) if shard else cases)


def _shard(cases: list[Case], shard: str) -> list[Case]:
    """Dealt in turn, so that the slow end of a matrix is spread over all shards."""
    found = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", shard)
    if not found or int(found[1]) > int(found[2]):
        raise BadInput(f"--shard takes I/N with I from 1 to N, such as 1/4, not {shard!r}")
    families = list(dict.fromkeys(map(family_of, cases)))
    if not (ours := set(families[int(found[1]) - 1 :: int(found[2])])):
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
        from nightbench.specs.torchao_config import read_torchao_config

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


def _select(cases: list[Case], patterns: Sequence[str]) -> list[Case]:
    def matches(case: Case, pattern: str) -> bool:
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in (case.name, case.title))

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            raise BadInput(f"--only '{pattern}' matches no case. {suggest(pattern, [c.name for c in cases[:50]])}")
    return _with_baselines([case for case in cases if any(matches(case, pattern) for pattern in patterns)], cases)


def family_of(case: Case) -> str:
    """Equal for a baseline and the cases that are measured against it."""
    return json.dumps([case.suite.name, case.workload.baseline_of(case) or case.params], sort_keys=True)


def _with_baselines(chosen: list[Case], cases: list[Case]) -> list[Case]:
    titles = {case.title for case in chosen}
    families = {family_of(case) for case in chosen if case.workload.baseline_of(case)}
    return [c for c in cases if c.title in titles or (not c.workload.baseline_of(c) and family_of(c) in families)]
