"""The `ingest` task."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, RunFailure, carrying, failing_as
from nightbench.tasks.options import Repeated, Value
from nightbench.tasks.shared import Results

if TYPE_CHECKING:
    from nightbench.model.run import Run
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


_SUFFIXES = (".json", ".jsonl", ".ndjson", ".js", ".csv", ".tsv")


class Ingest(Results):
    """Turn another tool's output into a run.

    Example: ingest --path results.json
    """

    makes_runs = True

    path: Repeated = Repeated("A result file, or a folder of them.")
    suite: Value = Value("The suite's name in the run (default: the file's own, or its format's).")
    better: Repeated = Repeated("higher or lower, for metrics whose direction is not plain; or GLOB=higher.")
    key: Repeated = Repeated("A column of a plain table that names the case, such as a swept size.")

    def check(self, settings: Settings) -> None:
        from nightbench.formats.ingest import set_directions

        if not self.path:
            raise BadInput("ingest needs a file: --path FILE")
        set_directions([], self.better)


def _paths(names: Sequence[str]) -> Iterator[Path]:
    from nightbench.formats.readers.asv import describes_results

    for path in (Path(name).expanduser() for name in names):
        inside = sorted(file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
        inside = [file for file in inside if not describes_results(file)]
        if path.is_dir() and not inside:
            raise BadInput(f"{path} holds no result files ({', '.join(_SUFFIXES)})")
        yield from inside or [path]


def ingest(options: Ingest, call: Call) -> object:
    from nightbench.formats.ingest import run_from_report, set_directions
    from nightbench.formats.readers import check_keys, read_results
    from nightbench.measure.source import describe_source
    from nightbench.measure.upload import history_destinations, upload_runs

    runtime, results = call.runtime, call.runtime.settings.results
    history, project = history_destinations(runtime), describe_source(runtime)
    runs: dict[str, tuple[Run, Path]] = {}
    problems, read = [], []
    for path in _paths(options.path):
        try:
            reports = read_results(path, options.key)
        except BadInput as error:
            problems.append(str(error))
            continue
        read += reports
        for report in reports:
            report.suite = options.suite or report.suite
            run = run_from_report(report, path, project)
            runs[run.id] = (run, path)
    if read:
        check_keys(options.key, read, "--key")
    for warning in (warning for run, _ in runs.values() for warning in run.warnings):
        runtime.console.warn(warning)
    used = set_directions([case for run, _ in runs.values() for case in run.cases], options.better)
    for rule in (rule for rule in options.better if rule not in used):
        runtime.console.warn(f"--better {rule} fits no metric")
    document: object = None
    if options.plan:
        lines = [f"{path}: the run {run.id}, of {len(run.cases)} cases" for run, path in runs.values()]
        document = call.show_plan({f"store in {results}": lines})
    elif runs:
        document = _store([run for run, _ in runs.values()], bool(options.better), call)
    with carrying(document):
        upload_runs([] if options.plan else [results / name for name in runs], history, runtime)
        if problems:
            raise BadInput("\n".join(problems))
    return document


def _store(runs: list[Run], replace: bool, call: Call) -> object:
    from nightbench.history import store
    from nightbench.report.table import show_runs

    console, results = call.runtime.console, call.runtime.settings.results
    new = [run for run in runs if not (results / run.id / store.RECORD).exists()]
    with failing_as(RunFailure, f"store results in {results}"):
        for run in runs if replace else new:
            store.write_run(run, results)
    call.chain.made = [results / run.id for run in runs]
    if len(runs) == 1:
        show_runs(runs, call.chain.made, console)
    console.line(f"Runs stored in {results}: {len(new)} new, {len(runs) - len(new)} already there")
    return runs[0].as_json() if len(runs) == 1 else [run.as_json() for run in runs]
