"""A matrix's cells: environment x suite x machine x shard."""

import dataclasses
import fnmatch
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightbench.base.errors import BadInput, suggest
from nightbench.base.files import slug
from nightbench.base.launch import shipped_envspecs
from nightbench.measure.plan import suites_of
from nightbench.measure.request import DEFAULT_ENV
from nightbench.model.run import Run
from nightbench.specs.documents import is_path, read_text
from nightbench.specs.envspec import read_spec_file
from nightbench.specs.settings import Settings
from nightbench.workloads.base import Case
from nightbench.workloads.suite import family_of, load_cases, parse_assignment

MOST_CELLS = 256  # GitHub's limit for a matrix
_DEFAULT_RUNNER = "ubuntu-latest"


@dataclass(frozen=True)
class Cell:
    name: str
    env: str
    suite: str
    machine: str = ""
    shard: str = ""
    runs_on: Any = _DEFAULT_RUNNER
    set: list[str] = dataclasses.field(default_factory=list)

    def for_actions(self) -> dict[str, Any]:
        return {key.replace("_", "-"): value for key, value in dataclasses.asdict(self).items()}

    def bench_flags(self) -> list[str]:
        given = {"env": self.env, "suite": self.suite, "machine": self.machine, "shard": self.shard}
        return [*(f"--{key}={value}" for key, value in given.items() if value), *(f"--set={text}" for text in self.set)]

    def made(self, run: Run) -> bool:
        request = run.request
        return (
            bool(request)
            and Path(request.env or run.environment.name).stem == Path(self.env).stem
            and any(case.suite == Path(self.suite).stem for case in run.cases)
            and (request.shard or "") == self.shard
            and self.machine in ("", request.machine)
        )


def list_cells(
    envs: Sequence[str],
    suites: Sequence[str],
    given: Sequence[str],
    shards: int,
    labels: Sequence[str],
    settings: Settings,
) -> list[Cell]:
    """`given` are the assignments of --set, and `labels` the machines."""
    machines = _machines(labels, settings)
    pairs = [
        (env, suite)
        for env in chosen_envs(envs, settings.root)
        for suite in suites or read_spec_file(env, settings.root)[1].suites
    ]
    paths = {suite: suites_of([suite], settings.root)[0] for _, suite in pairs}
    # Loaded together, as `bench` would: a --set need only fit one of the suites.
    cases = load_cases(list(paths.values()), given, [], settings.root)
    cells = []
    for (env, suite), (machine, runs_on) in itertools.product(pairs, machines.items()):
        own = [case for case in cases if case.suite.name == Path(suite).stem]
        taken = own[0].overridden | {"timeout", *(("checkout.repo", "checkout.ref") if own[0].suite.checkout else ())}
        assignments = [text for text in given if parse_assignment(text)[0] in taken]
        if all(parse_assignment(text)[0] != "model" for text in given):
            assignments += _todays_models(own)
        count = min(shards, len({family_of(case) for case in own}))
        for index in range(1, count + 1):
            words = (Path(env).stem, Path(suite).stem, machine, f"{index}of{count}" if count > 1 else "")
            shard = f"{index}/{count}" if count > 1 else ""
            cells.append(
                Cell("-".join(map(slug, filter(None, words))), env, suite, machine, shard, runs_on, assignments)
            )
    return list({cell.name: cell for cell in cells}.values())


def _todays_models(cases: list[Case]) -> list[str]:
    """The ranking behind BENCHMARK_TOP_N moves, so shards that each asked for it would skip or double models."""
    first = cases[0]
    if first.suite.file.workload != "llm-perf" or "model" not in first.overridden:
        return []
    return [f"model={json.dumps(list(dict.fromkeys(case.params['model'] for case in cases)))}"]


def chosen_envs(names: Sequence[str], root: Path) -> list[str]:
    own = sorted(path.stem for path in (root / "envspecs").glob("[!.]*.toml"))
    known = own or sorted(path.stem for path in shipped_envspecs().glob("*.toml"))
    chosen = []
    for name in names or own or [DEFAULT_ENV]:
        # As in the sessions, `nightly` stands for every nightly-*.
        matching = [] if is_path(name) else fnmatch.filter(known, name) or fnmatch.filter(known, f"{name}-*")
        chosen += matching or [name]
    for name in chosen:
        read_spec_file(name, root)
    return chosen


def _machines(names: Sequence[str], settings: Settings) -> dict[str, Any]:
    """Each machine's `runs-on`. Where the settings list no machines, a name is a runner's label."""
    known = {machine.name: machine.runs_on or machine.name for machine in settings.machines}
    for name in names:
        if known and name not in known:
            raise BadInput(f"unknown machine '{name}'. {suggest(name, known)}")
    return {name: known.get(name, name) for name in names} or known or {"": _DEFAULT_RUNNER}


def read_cells(source: str) -> list[Cell]:
    """`source` is what `matrix --json` printed, or a file that holds it."""
    text = source if source.lstrip().startswith("{") else read_text(Path(source))
    try:
        return [
            Cell(**{key.replace("-", "_"): value for key, value in cell.items()})
            for cell in json.loads(text)["include"]
        ]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise BadInput(f"--matrix {source[:80]}: this is not the output of `matrix --json` ({error})") from error
