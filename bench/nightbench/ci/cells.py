"""A matrix's cells, which are environment x suite x machine x shard: which there are, and how each has ended."""

import fnmatch
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, Field, JsonValue

from nightbench.base.errors import BadInput, RunFailure, carrying, failing_as, suggest
from nightbench.base.files import slug
from nightbench.base.launch import shipped_envspecs
from nightbench.base.secrets import looks_secret
from nightbench.formats.destination import Destination
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.measure.plan import suites_of
from nightbench.measure.request import DEFAULT_ENV
from nightbench.measure.upload import upload_runs
from nightbench.model.run import Run, RunStatus, Status
from nightbench.report import markdown
from nightbench.specs.documents import Model, is_path, read_text
from nightbench.specs.envspec import read_spec_file
from nightbench.specs.settings import Settings
from nightbench.stores.folder import FolderStore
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
    pairs, paths = list[tuple[str, str]](), dict[str, Path]()
    for env in chosen_envs(envs, root):
        path, spec = read_spec_file(env, root)
        if not paths.setdefault(path.stem, path).samefile(path):  # their cells would have one name
            raise BadInput(f"two env specs are named '{path.stem}': {paths[path.stem]} and {path}. Rename one")
        pairs += [(env, suite) for suite in suites or spec.suites]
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


class CellStatus(StrEnum):
    OK = "ok"
    FAILED = "failed"
    RUNNING = "running"
    INTERRUPTED = "interrupted"
    MISSING = "missing"


@dataclass(frozen=True)
class CellOutcome:
    cell: str
    status: CellStatus
    runs: list[str]
    note: str = ""


def find_runs(folders: Iterable[Path], runtime: Runtime) -> dict[Path, Run]:
    """At any depth, since each artifact unpacks into a folder of its own. Oldest first."""
    runs = {}
    for parent, inner, names in (step for folder in folders for step in os.walk(folder)):
        if store.RECORD in names:
            inner.clear()
            try:
                runs[Path(parent).absolute()] = store.read_run(Path(parent))
            except BadInput as error:
                runtime.console.warn(str(error))
    return dict(sorted(runs.items(), key=lambda pair: pair[1].started))


def copy_runs(runs: dict[Path, Run], runtime: Runtime) -> list[Path]:
    results = runtime.settings.results
    with failing_as(RunFailure, f"store results in {results}"):
        store.make_results_folder(results)
    here = Destination(FolderStore(results.as_uri()))
    copies = []
    for folder, run in runs.items():
        items = here.items(folder)
        copies.append(copy := (results / items[-1].key).parent)
        # The stored copy may have been resumed since.
        if not (copy / store.RECORD).exists() or store.read_run(copy).status is RunStatus.INTERRUPTED:
            here.store.send(items, run.id, runtime.guard)
    return copies


def outcome_of(cell: str, runs: list[Run]) -> CellOutcome:
    """A cell that ran twice counts by its newer attempt."""
    newest = [run for run in runs if run.group == runs[-1].group]
    if not newest:
        return CellOutcome(cell, CellStatus.MISSING, [])
    cases = [case for run in newest for case in run.cases]
    status = CellStatus(next((run.status for run in newest if run.status is not RunStatus.OK), RunStatus.OK))
    if [run.variant for run in newest] == ["base"]:
        return CellOutcome(cell, CellStatus.FAILED, [newest[0].id], "the swapped variant did not run")
    good, failed = sum(case.status is Status.OK for case in cases), sum(case.status.has_failed for case in cases)
    return CellOutcome(cell, status, [run.id for run in newest], f"{good} of {len(cases)} cases ok, {failed} failed")


def cells_in(runs: list[Run]) -> list[Cell]:
    """Without the matrix, only a shard can be missed: its siblings say how many there are."""
    cells = []
    for run in (run for run in runs if not run.is_ingested):
        env, count = run.request.env or run.environment.name, int((run.request.shard or "/0").partition("/")[2])
        for case in run.cases[:1] if count else run.cases:
            for shard in [f"{index}/{count}" for index in range(1, count + 1)] or [""]:
                cells.append(Cell.of(env, case.suite, run.request.machine or "", shard))
    return list({cell.name: cell for cell in cells}.values())


def conclude(
    outcomes: list[CellOutcome], runs: list[Path], to: list[Destination], runtime: Runtime, advice: str = ""
) -> object:
    """Shows the outcomes, uploads the runs, and fails unless all cells are ok. Returns the document."""
    header = ["cell", "status", "", "runs"]
    rows = [[outcome.cell, outcome.status, outcome.note, " ".join(outcome.runs)] for outcome in outcomes]
    runtime.console.line()
    runtime.console.table(header, rows)
    runtime.console.summarise(f"### Cells\n\n{markdown.table(header, rows)}\n")
    missing = [outcome.cell for outcome in outcomes if outcome.status is CellStatus.MISSING]
    with carrying({"cells": list(map(vars, outcomes)), "missing": missing}) as document:
        upload_runs(runs, to, runtime)
        if bad := [f"{outcome.cell} ({outcome.status})" for outcome in outcomes if outcome.status is not CellStatus.OK]:
            raise RunFailure(f"{len(bad)} of {len(outcomes)} cells are not ok: {', '.join(bad)}{advice}")
    return document
