"""The `ingest` task."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from nightbench.base.errors import BadInput, RunFailure, carrying, failing_as
from nightbench.base.words import listed
from nightbench.formats.ingest import Importer, set_directions
from nightbench.formats.readers import read_files
from nightbench.formats.readers.asv import describes_results
from nightbench.history import store
from nightbench.measure.source import describe_source
from nightbench.measure.upload import history_destinations, upload_runs
from nightbench.model.run import Run
from nightbench.report.table import show_runs
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Ingest

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".js", ".csv", ".tsv")


def _files(given: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    """Yields each file, and its name below the folder that was given."""
    for path in (Path(name).expanduser() for name in given):
        inside = sorted(file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
        inside = [file for file in inside if not describes_results(file)]
        if path.is_dir() and not inside:
            raise BadInput(f"{path} holds no result files ({', '.join(_SUFFIXES)})")
        yield from [(file, file.relative_to(path)) for file in inside] or [(path, Path(path.name))]


def ingest(options: Ingest, call: Call) -> object:
    runtime, results = call.runtime, call.runtime.settings.results
    history, names = history_destinations(runtime), dict(_files(options.path))
    reports, problems = read_files(names, options.key, "--key", options.suite)
    importer = Importer(results, describe_source(runtime))
    by_file = importer.runs_of(reports, names)
    _direct_and_warn(by_file, options.better, call)
    runs = list({run.id: run for own in by_file.values() for run in own}.values())
    document: object = None
    if options.plan:
        lines = [f"{path}: the run {run.id}, of {len(run.cases)} cases" for path, own in by_file.items() for run in own]
        document = call.show_plan({f"store in {results}": lines})
    elif runs:
        document = _store(runs, {run.id for run in runs} if options.better else importer.outdated, call)
    with carrying(document):
        upload_runs([] if options.plan else [results / run.id for run in runs], history, runtime)
        if problems:
            raise BadInput("\n".join(problems))
    return document


def _direct_and_warn(by_file: dict[Path, list[Run]], rules: Sequence[str], call: Call) -> None:
    warn, unused = call.runtime.console.warn, set(rules)
    for path, runs in by_file.items():
        cases = [case for run in runs for case in run.cases]
        unused -= set_directions(cases, rules)
        for warning in (warning for run in runs for warning in run.warnings):
            warn(warning)
        names = dict.fromkeys(name for case in cases for name in case.metrics)
        if names and not any(metric.better for case in cases for metric in case.metrics.values()):
            warn(
                f"{path.name}: nothing of this file will be judged, as none of its metrics has a direction "
                f"({listed(names, 5)}). Give --better lower, --better higher or --better GLOB=lower"
            )
    for rule in sorted(unused):
        warn(f"--better {rule} fits no metric")


def _store(runs: list[Run], replaced: set[str], call: Call) -> object:
    console, results = call.runtime.console, call.runtime.settings.results
    new = {run.id for run in runs if not (results / run.id / store.RECORD).exists()}
    with failing_as(RunFailure, f"store results in {results}"):
        for run in runs:
            if run.id in new or run.id in replaced:
                store.write_run(run, results)
    call.chain.made = [results / run.id for run in runs]
    if len(runs) == 1:
        show_runs(runs, call.chain.made, console)
    console.line(f"Runs stored in {results}: {len(new)} new, {len(runs) - len(new)} already there")
    documents = []
    for run in runs:
        documents.append(run.as_json())
        run.cases = []  # a long history does not fit into memory twice
    return documents[0] if len(runs) == 1 else documents
