"""Loads suites, crosses their parameters, matrix and `--set` into cases, and picks those of `--only` and `--shard`."""

import dataclasses
import difflib
import fnmatch
import itertools
import json
import math
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, suggest
from nightbench.base.launch import PACKAGE
from nightbench.base.masking import declare_secret, declare_secrets_in
from nightbench.base.secrets import looks_secret
from nightbench.model.run import Run
from nightbench.specs.documents import YAML_SUFFIXES, as_text, find_named, read_toml, validate
from nightbench.specs.envspec import Checkout, SpecFile
from nightbench.workloads import WORKLOADS
from nightbench.workloads.base import Case, Suite, SuiteFile
from nightbench.workloads.harness import ListedCase, is_unlisted
from nightbench.workloads.placeholders import ServerFile, placeholders_in, server_of
from nightbench.workloads.torchao import read_torchao_config

MOST_CASES = 100_000
_GIVEN_TO_CASES = {"params", "matrix", "env", "run", "args", "build", "server"}
_CHECKOUT_KEYS = ("checkout.repo", "checkout.ref")


def load_suite(given: str, root: Path) -> Suite:
    path = find_named(given, "suite", [root / "suites", PACKAGE / "suites"], (*YAML_SUFFIXES, ".toml"))
    if path.suffix.lower() in YAML_SUFFIXES:
        rows = tuple(itertools.islice(read_torchao_config(path), MOST_CASES + 1))
        return Suite(path.stem, path, WORKLOADS["micro"], SuiteFile(workload="micro"), rows)
    content = read_toml(path)
    if (name := content.get("workload")) is None:
        raise BadInput(f"{path}: 'workload' is missing. Set it to one of: {', '.join(WORKLOADS)}")
    if not (workload := WORKLOADS.get(str(name))):
        raise BadInput(f"{path}: unknown workload {name!r}. {suggest(str(name), WORKLOADS)}")
    declare_secrets_among({key: content[key] for key in content.keys() & _GIVEN_TO_CASES})
    file = validate(workload.suite_file, content, str(path))
    for secret in file.secrets:
        declare_secret(file.env.get(secret) or os.environ.get(secret))
    return Suite(path.stem, path, workload, file)


def declare_secrets_among(table: Mapping[str, object]) -> None:
    for name, value in named_values("", table):
        declare_secrets_in({name: value})


def named_values(name: str, value: object) -> Iterator[tuple[str, str]]:
    """Each value in nested tables and lists with its key, and in a command with its flag."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from named_values(key, inner)
    elif isinstance(value, list):
        for before, word in itertools.pairwise(["", *value]):
            is_value_of_flag = str(before).startswith("--") and "=" not in before and not str(word).startswith("-")
            yield from named_values(before.lstrip("-") if is_value_of_flag else name, word)
    elif isinstance(value, str | int) and not placeholders_in([text := as_text(value)]):
        flag = re.fullmatch(r"-*([\w-]+)=(.+)", text) if name in ("run", "args", "build") else None
        yield (flag[1], flag[2]) if flag else (name, text)


def parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise BadInput(f"--set takes KEY=VALUE, not {text!r}")
    try:
        [parsed] = tomllib.loads(f"value = {value}").values()
        json.dumps(parsed, allow_nan=False)
    except (ValueError, TypeError, RecursionError):  # not one TOML value, or a date or NaN, which a run cannot hold
        parsed = value
    declare_secrets_among({key.strip().removeprefix("server."): parsed})
    return key.strip(), parsed


def load_cases(
    names: Sequence[str], assignments: Sequence[str], only: Sequence[str], root: Path, shard: str | None = None
) -> list[Case]:
    suites = {suite.path: suite for suite in (load_suite(name, root) for name in names)}.values()
    overrides = dict(map(parse_assignment, assignments))
    for first, second in itertools.combinations(suites, 2):
        if first.name == second.name:
            raise BadInput(f"two suites are named '{first.name}': {first.path} and {second.path}. Rename one")
    for key in overrides:
        if not any(_takes(suite, key) for suite in suites):
            known = {name for suite in suites for name in suite.workload.parameter_names() or ()}
            raise BadInput(f"--set: unknown parameter '{key}'. {suggest(key, [*known, 'timeout'])}")
    cases = [case for suite in suites for case in _cases_of(suite, overrides)]
    if any(map(is_unlisted, cases)):  # `choose_listed` does the rest, once the environment is there
        _parse_shard(shard or "1/1")
        cases = _with_baselines([case for case in cases if is_unlisted(case) or _is_picked(case, only or ["*"])], cases)
    else:
        cases = choose_listed(cases, only, shard)
    groups = (list(group) for _, group in itertools.groupby(cases, lambda case: case.suite.name))
    fitted = {group[0].suite.name: group[0].workload.suite_for(group) for group in groups}
    return [dataclasses.replace(case, suite=fitted[case.suite.name]) for case in cases]


def _takes(suite: Suite, key: str) -> bool:
    if key in _CHECKOUT_KEYS:
        return suite.checkout is not None
    if key.startswith("server.") and server_of(suite):
        return True
    names = suite.workload.parameter_names()
    return key == "timeout" or names is None or key in names


def _cases_of(suite: Suite, assignments: Mapping[str, Any]) -> list[Case]:
    workload, params, matrix = suite.workload, dict(suite.file.params), dict(suite.file.matrix)
    overrides = {key: value for key, value in assignments.items() if _takes(suite, key)}
    changes = {key.partition(".")[2]: as_text(overrides.pop(key)) for key in _CHECKOUT_KEYS if key in overrides}
    if changes and suite.checkout:
        checkout = validate(Checkout, suite.checkout.model_dump() | changes, "--set").relative_to(Path.cwd())
        suite = suite.with_keys(checkout=checkout)
    if (server := server_of(suite)) and (keys := [key for key in overrides if key.startswith("server.")]):
        changes = {key.partition(".")[2]: overrides.pop(key) for key in keys}
        suite = suite.with_keys(server=validate(ServerFile, server.model_dump() | changes, "--set server"))
    overrides = {**workload.assignments_from_variables(overrides), **overrides}
    exclusions, timeout = matrix.pop("exclude", []), suite.file.timeout
    if "timeout" in overrides and "timeout" not in params | matrix:
        timeout = overrides.pop("timeout")
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or timeout <= 0:
            raise BadInput(f"--set: 'timeout' should be a positive number of seconds, not {timeout!r}")
    for key, value in overrides.items():
        # No parameter of nightbench's own is a list, so a list can only mean an axis.
        if key in matrix or (isinstance(value, list) and (workload.parameters or key in workload.reserved_parameters)):
            matrix[key] = value if isinstance(value, list) else [value]
        else:
            params[key] = value
    _check_matrix(suite, matrix, exclusions, workload.parameter_names() or [*params, *matrix])
    where = f"the suite {suite.name} with --set" if overrides else str(suite.path)
    cases: dict[str, Case] = {}
    for row, *values in itertools.product(suite.rows, *matrix.values()):
        axes = dict(zip(matrix, values, strict=True))
        checked = workload.check_params({**row, **params, **axes}, suite, where)
        for further in workload.split(checked):
            own = checked | further
            if any(all(as_text(own[key]) == as_text(value) for key, value in rule.items()) for rule in exclusions):
                continue
            name = workload.case_name(axes | further, own) or suite.name
            case = cases.setdefault(name, Case(suite, name, own, timeout, frozenset(overrides), workload.version))
            if not row and case.params != own:  # torchao's YAML may name a case twice, and the first counts
                raise BadInput(f"{where}: two cases would be named '{name}'")
    if not cases:
        raise BadInput(f"{where}: every case is excluded")
    return list(cases.values())


def _check_matrix(suite: Suite, matrix: Mapping[str, list[object]], exclusions: list[object], known: list[str]) -> None:
    for key, values in matrix.items():
        if not values:
            raise BadInput(f"{suite.path}: the matrix axis '{key}' is empty, so there would be no cases")
        if len({as_text(value) for value in values}) < len(values):
            raise BadInput(f"{suite.path}: the matrix axis '{key}' holds a value twice")
        if sum(looks_secret(key, as_text(value)) for value in values) > 1:
            raise BadInput(f"{suite.path}: the matrix axis '{key}' holds secrets, which cannot name cases. Rename it")
    if (count := len(suite.rows) * math.prod(map(len, matrix.values()))) > MOST_CASES:
        raise BadInput(f"{suite.path}: the matrix has {count:,} cases, and the limit is {MOST_CASES:,}")
    for rule in exclusions:
        if not isinstance(rule, dict) or not rule:
            raise BadInput(f"{suite.path}: 'matrix.exclude' takes tables such as {{ compile = true }}, not {rule!r}")
        for key in rule:
            if key not in known:
                raise BadInput(f"{suite.path}: 'matrix.exclude': unknown parameter '{key}'. {suggest(key, known)}")


def choose_listed(cases: list[Case], only: Sequence[str], shard: str | None) -> list[Case]:
    """Applies `--only` and `--shard`, once every suite's cases are known."""
    broken = [case for case in cases if isinstance(case, ListedCase) and "error" in case.entry]
    for pattern in only:
        if not any(_is_picked(case, [pattern]) for case in cases):
            cases = [*cases, _unmatched(pattern, broken, [case.name for case in cases])]
    if only:
        cases = _with_baselines([case for case in cases if _is_picked(case, only)], cases)
    if not shard:
        return cases
    (number, count), families = _parse_shard(shard), list(dict.fromkeys(map(family_of, cases)))
    if not (ours := set(families[number - 1 :: count])):  # dealt in turn, to spread a matrix's slow end
        raise BadInput(f"--shard {shard} is empty: these cases split into at most {len(families)} parts")
    return [case for case in cases if family_of(case) in ours]


def _unmatched(pattern: str, broken: list[ListedCase], names: list[str]) -> ListedCase:
    """A pattern that matches nothing is refused. But if a file does not load, it may be in there: a failed case."""
    if not broken:
        raise BadInput(f"--only '{pattern}' matches no case. {suggest(pattern, names[:50])}")
    likeliest = next((case for case in broken if case.entry["name"] in pattern), broken[0])
    error = f"--only matches no case, and {likeliest.title} is broken: {likeliest.entry['error']}"
    if broken[1:]:
        error += f". So are {len(broken) - 1} more files"
    if near := difflib.get_close_matches(pattern, names, n=1):
        error += f". Did you mean '{near[0]}'?"
    name = pattern.removeprefix(f"{likeliest.suite.name}/")
    entry = {**likeliest.entry, "name": name, "error": error}
    return dataclasses.replace(likeliest, name=name, params=likeliest.params | {"benchmark": name}, entry=entry)


def _parse_shard(shard: str) -> tuple[int, int]:
    found = re.fullmatch(r"([1-9]\d*)/([1-9]\d*)", shard)
    if not found or int(found[1]) > int(found[2]):
        raise BadInput(f"--shard takes I/N with I from 1 to N, such as 1/4, not {shard!r}")
    return int(found[1]), int(found[2])


def _is_picked(case: Case, patterns: Sequence[str]) -> bool:
    names = [case.name, *case.workload.other_names(case)]
    if not {*names, *(f"{case.suite.name}/{name}" for name in names)}.isdisjoint(patterns):
        return True
    return any(fnmatch.fnmatchcase(name, pattern) for name in (case.name, case.title) for pattern in patterns)


def family_of(case: Case) -> str:
    """A key that is equal for a baseline and the cases that are measured against it."""
    return json.dumps([case.suite.name, case.workload.baseline_of(case) or case.params], sort_keys=True)


def _with_baselines(chosen: list[Case], cases: list[Case]) -> list[Case]:
    titles = {case.title for case in chosen}
    families = {family_of(case) for case in chosen if case.workload.baseline_of(case)}
    return [c for c in cases if c.title in titles or (not c.workload.baseline_of(c) and family_of(c) in families)]


def schema_of(kind: str) -> dict[str, object]:
    model = SpecFile if kind == "env" else Run
    schema = _any_suite() if kind == "suite" else model.model_json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": f"nightbench {kind}"}


def _any_suite() -> dict[str, object]:
    definitions, branches = {}, []
    for name, workload in WORKLOADS.items():
        schema = workload.suite_file.model_json_schema()
        definitions.update(schema.pop("$defs", {}))
        if workload.parameters:
            params = workload.parameters.model_json_schema()
            axes = {key: {"type": "array", "items": field} for key, field in params["properties"].items()}
            axes["exclude"] = {"type": "array", "items": params}
            schema["properties"] |= {"params": params, "matrix": params | {"properties": axes}}
        branches.append({"if": {"properties": {"workload": {"const": name}}}, "then": schema})
    top = {"type": "object", "required": ["workload"], "properties": {"workload": {"enum": list(WORKLOADS)}}}
    return {**top, "allOf": branches, "$defs": definitions}
