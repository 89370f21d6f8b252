"""The `ingest` task."""

from collections.abc import Iterator
from pathlib import Path

from nightbench.cli.lifecycle import Call
from nightbench.errors import BadInput, RunFailure, failing_as
from nightbench.results import store
from nightbench.results.ingest import run_from_report, set_directions
from nightbench.results.readers import read_results
from nightbench.results.record import RunRecord
from nightbench.results.source import describe_source
from nightbench.results.table import show_runs
from nightbench.steps.upload import history_destinations, upload_runs

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".js", ".csv", ".tsv")


def _paths(names: list[str]) -> Iterator[Path]:
    for path in (Path(name).expanduser() for name in names):
        inside = sorted(file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
        if path.is_dir() and not inside:
            raise BadInput(f"{path} holds no result files ({', '.join(_SUFFIXES)})")
        yield from inside or [path]


def ingest(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    if not flags["path"]:
        raise BadInput("ingest needs a file: --path FILE")
    set_directions([], flags["better"])
    history = history_destinations(runtime)
    project = describe_source(runtime)
    runs: dict[str, tuple[RunRecord, Path]] = {}
    problems = []
    for path in _paths(flags["path"]):
        try:
            reports = read_results(path)
        except BadInput as error:
            problems.append(str(error))
            continue
        for report in reports:
            report.suite = flags["suite"] or report.suite
            run = run_from_report(report, path, project)
            runs[run["id"]] = (run, path)
    used = set_directions([case for run, _ in runs.values() for case in run["cases"]], flags["better"])
    for rule in (rule for rule in flags["better"] if rule not in used):
        runtime.console.warn(f"--better {rule} fits no metric")
    if call.only_plans:
        lines = [f"{path}: the run {run['id']}, of {len(run['cases'])} cases" for run, path in runs.values()]
        call.show_plan({f"store in {runtime.settings.results}": lines})
    elif runs:
        _store([run for run, _ in runs.values()], call)
        upload_runs([runtime.settings.results / name for name in runs], history, runtime)
    if problems:
        raise BadInput("\n".join(problems))


def _store(runs: list[RunRecord], call: Call) -> None:
    console, results = call.runtime.console, call.runtime.settings.results
    new = [run for run in runs if not (results / run["id"] / store.RECORD).exists()]
    with failing_as(RunFailure, f"store results in {results}"):
        for run in runs if call.flags["better"] else new:
            store.write_run(run, results)
    if len(runs) == 1:
        show_runs(runs, [results / runs[0]["id"]], console)
    console.line(f"Runs stored in {results}: {len(new)} new, {len(runs) - len(new)} already there")
    console.document(runs[0] if len(runs) == 1 else runs)
