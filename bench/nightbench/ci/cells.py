"""A matrix's cells: environment x suite x machine x shard."""

import fnmatch
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, Field, JsonValue

from nightbench.base.errors import BadInput, suggest
from nightbench.base.files import slug
from nightbench.base.launch import shipped_envspecs
from nightbench.base.secrets import looks_secret
from nightbench.measure.plan import suites_of
from nightbench.measure.request import DEFAULT_ENV
from nightbench.model.run import Run
from nightbench.specs.documents import Model, is_path, read_text
from nightbench.specs.envspec import read_spec_file
from nightbench.specs.settings import Settings
from nightbench.workloads.suite import family_of, load_cases, named_values, parse_assignment

MOST_CELLS = 256  # GitHub's limit for a matrix
_DEFAULT_RUNNER = "ubuntu-latest"
Machines = Mapping[str, object]  # each one's `runs-on`


class Cell(Model):
    model_config = ConfigDict(populate_by_name=True)

    name: str
    env: str
    suite: str
    machine: str = ""
    shard: str = ""
    runs_on: JsonValue = Field(default=_DEFAULT_RUNNER, alias="runs-on")
    set: list[str] = []

    @classmethod
    def of(cls, env: str, suite: str, machine: str, shard: str) -> Self:
        words = (_stem(env), _stem(suite), machine, shard.replace("/", "of"))
        return cls(name="-".join(map(slug, filter(None, words))), env=env, suite=suite, machine=machine, shard=shard)

    def made(self, run: Run) -> bool:
        return (
            not run.is_ingested
            and _stem(run.request.env or run.environment.name) == _stem(self.env)
            and any(case.suite == _stem(self.suite) for case in run.cases)
            and (run.request.shard or "") == self.shard
            and self.machine in ("", run.request.machine)
        )


def _stem(name_or_path: str) -> str:
    return Path(name_or_path).stem if is_path(name_or_path) else name_or_path


def list_cells(
    envs: Sequence[str], suites: Sequence[str], given: Sequence[str], shards: int, machines: Machines, root: Path
) -> list[Cell]:
    """`given` are the assignments of --set."""
    for key, value in map(parse_assignment, given):
        if any(itertools.starmap(looks_secret, named_values(key, value))):
            raise BadInput(
                f"--set {key} is a secret, and a cell's flags are stored and printed. "
                "Put it in a variable, and list that in the suite's `secrets`"
            )
    pairs = [(env, suite) for env in chosen_envs(envs, root) for suite in suites or read_spec_file(env, root)[1].suites]
    # Loaded together, as `bench` would: a --set need only fit one of the suites.
    cases = load_cases(list({suite: suites_of([suite], root)[0] for _, suite in pairs}.values()), given, [], root)
    cells = []
    for (env, suite), (machine, runs_on) in itertools.product(pairs, machines.items()):
        own = [case for case in cases if case.suite.name == _stem(suite)]
        taken = own[0].overridden | {"timeout", *(("checkout.repo", "checkout.ref") if own[0].suite.checkout else ())}
        assignments = [text for text in given if parse_assignment(text)[0] in taken]
        # The ranking behind BENCHMARK_TOP_N moves, so shards that each asked for it would skip or double models.
        is_ranked = own[0].suite.file.workload == "llm-perf" and "model" in taken
        if is_ranked and all(parse_assignment(text)[0] != "model" for text in given):
            assignments.append(f"model={json.dumps(list(dict.fromkeys(case.params['model'] for case in own)))}")
        count = min(shards, len({family_of(case) for case in own}))
        for index in range(1, count + 1):
            cell = Cell.of(env, suite, machine, f"{index}/{count}" if count > 1 else "")
            cells.append(cell.model_copy(update={"runs_on": runs_on, "set": assignments}))
    return list({cell.name: cell for cell in cells}.values())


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


def chosen_machines(names: Sequence[str], settings: Settings) -> Machines:
    """Where the settings list no machines, a name is a runner's label."""
    known = {machine.name: machine.runs_on or machine.name for machine in settings.machines}
    for name in names:
        if known and name not in known:
            raise BadInput(f"unknown machine '{name}'. {suggest(name, known)}")
    return {name: known.get(name, name) for name in names} or known or {"": _DEFAULT_RUNNER}


def read_cells(source: str) -> list[Cell]:
    """`source` is what `matrix --json` printed, or a file that holds it."""
    text = source if source.lstrip().startswith("{") else read_text(Path(source))
    try:
        return list(map(Cell.model_validate, json.loads(text)["include"]))
    except (ValueError, LookupError, TypeError) as error:
        raise BadInput(f"--matrix {source[:80]}: this is not the output of `matrix --json` ({error})") from error
