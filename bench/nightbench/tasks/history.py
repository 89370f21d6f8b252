"""The tasks that look after a history: `runs`, `exclude`, `prune`, `upload` and `ingest`."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, NoRuns, RunFailure, UploadFailure, carrying, failing_as
from nightbench.base.words import listed
from nightbench.formats.ingest import Importer, set_directions
from nightbench.formats.readers import read_files
from nightbench.formats.readers.harnesses import describes_asv_results
from nightbench.guard.runtime import Runtime
from nightbench.history import store
from nightbench.history.access import fetch_records, lacking_runs, open_history, stored_run
from nightbench.history.notes import save_exclusion
from nightbench.history.pruning import find_bulk, remove_bulk
from nightbench.history.store import read_run
from nightbench.judge.where import Where
from nightbench.measure.source import describe_source
from nightbench.measure.upload import (
    checked_destinations,
    describe_uploads,
    history_destinations,
    send_unsent,
    upload_runs,
)
from nightbench.model.digest import describe
from nightbench.model.run import Run, RunStatus
from nightbench.model.series import RunInfo
from nightbench.model.work import take_work_from_metrics
from nightbench.report.table import show_runs
from nightbench.report.values import RUN_KEYS, case_keys, fitting_cases, has_run, run_facts, write_values
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Exclude, Ingest, Prune, Runs, Upload

_SUFFIXES = (".json", ".jsonl", ".ndjson", ".js", ".csv", ".tsv")


def runs(options: Runs, call: Call) -> object:
    runtime, where = call.runtime, Where(options.where)
    with open_history(runtime) as index:
        stored, excluded = {index.results / run.folder: run for run in index.runs()}, index.excluded
    if options.run:
        folder = stored_run(str(call.with_latest(options.run)), runtime, only=[])
        if not options.out:
            return _show(read_run(folder), folder, excluded, runtime)
        stored = {folder: describe(read_run(folder))}
    if not stored:
        place = runtime.settings.remote_results or runtime.settings.results
        raise NoRuns(f"there are no runs in {place}. Give --results")
    folders = [folder for folder, run in stored.items() if has_run(where, run)]
    if folders and where.globs.keys() - RUN_KEYS:
        seen = [(case_keys(run), any(fitting_cases(where, run))) for run in _records(folders, runtime)]
        where.require_keys_among(RUN_KEYS.union(*(keys for keys, _ in seen)))
        folders = [folder for folder, (_, fits) in zip(folders, seen, strict=True) if fits]
    if not options.out:
        return _list([stored[folder] for folder in folders], excluded, index.lacking, runtime)
    out = Path(options.out).expanduser().absolute()
    if options.plan:
        return call.show_plan({"runs": [f"write the values of {len(folders)} runs to {out}"]})
    count = _write(folders, where, excluded, out, runtime)
    runtime.console.line(f"{count} rows of {len(folders)} runs are in {out}")
    return {"path": str(out), "runs": [stored[folder].id for folder in folders], "rows": count}


def _records(folders: list[Path], runtime: Runtime) -> Iterator[Run]:
    fetch_records(folders, runtime)
    return (read_run(folder) for folder in folders)


def _show(run: Run, folder: Path, excluded: dict[str, str], runtime: Runtime) -> object:
    show_runs([run], [folder], runtime.console)
    if why := excluded.get(run.id):
        runtime.console.line(f"It is excluded from every baseline: {why}")
    return run.as_json()


def _list(runs: list[RunInfo], excluded: dict[str, str], lacking: Collection[str], runtime: Runtime) -> object:
    def row(run: RunInfo) -> list[str]:
        cases = ", ".join(f"{count} {status}" for status, count in run.cases.items())
        commit = " ".join(filter(None, (run.branch, (run.sha or "")[:10])))
        note = "only on this machine" if run.folder in lacking else run.purpose or ""
        note = f"excluded: {excluded[run.id]}" if run.id in excluded else note
        return [run.id, run.status, run.env, run.hardware, commit, cases, " ".join(note.split())]

    def facts(run: RunInfo) -> dict[str, object]:
        contents = {"group": run.group, "suites": run.suites, "cases": run.cases}
        return {**run_facts(run), **contents, "excluded": excluded.get(run.id)}

    if runs:
        runtime.console.table(["run", "status", "env", "hardware", "commit", "cases", "note"], list(map(row, runs)))
    else:
        runtime.console.line("No run matches --where.")
    return {"runs": list(map(facts, runs))}


def _write(folders: list[Path], where: Where, excluded: dict[str, str], out: Path, runtime: Runtime) -> int:
    """Row by row, as a year's table is larger than memory."""

    def write(path: Path) -> int:
        with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            return write_values(_records(folders, runtime), where, excluded, file)

    with failing_as(BadInput, f"write {out}"):
        if out.exists() and not out.is_file():
            return write(out)
        (target := out.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with runtime.guard.temporary(files.partial_name(target)) as partial:
            count = write(partial)
            partial.replace(target)
    return count


def exclude(options: Exclude, call: Call) -> object:
    runtime, name = call.runtime, str(call.with_latest(options.run))
    with open_history(runtime) as index:
        runs, excluded = {run.folder: run for run in index.runs()}, index.excluded
    folder = stored_run(name, runtime, only=[])
    if folder.parent.resolve() != runtime.settings.results.resolve():
        where = runtime.settings.remote_results or runtime.settings.results
        raise BadInput(f"{folder} is not a run of the history in {where}. Name its history with --results")
    found = runs.get(folder.name)  # a run that cannot be read can be excluded too
    if found and found.purpose:
        if name != "latest" or not (nights := [run for run in runs.values() if not run.purpose]):
            raise BadInput(f"the run {folder.name} is a side of a `{found.purpose}`, so it is in no baseline")
        found = nights[-1]
    run, why = found.id if found else folder.name, None if options.undo else options.why
    if options.plan:
        return call.show_plan({"exclude" if why else "bring back": [run]})
    if excluded.get(run) == why:
        runtime.console.line(f"The run {run} is {'already' if why else 'not'} excluded")
    else:
        save_exclusion(run, why or "", runtime)
        runtime.console.line(f"The run {run} {'is excluded from every baseline' if why else 'counts again'}")
    send_unsent(runtime)
    return {"run": run, "excluded": why}


def prune(options: Prune, call: Call) -> object:
    runtime = call.runtime
    bulk, where = find_bulk(options.before, runtime), runtime.settings.remote_results or runtime.settings.results
    what = f"{len(bulk.files)} logs and traces, and the telemetry of {len(bulk.telemetry)} runs"
    if options.plan:
        return call.show_plan({f"prune {where}": [f"remove {what}", *bulk.runs]})
    remove_bulk(bulk, runtime)
    runtime.console.line(f"Removed from {where}: {what}")
    return {"runs": bulk.runs, "files_removed": len(bulk.files)}


def _runs_to_upload(name: str, call: Call) -> list[Path]:
    runs = call.runs_named(name)
    # Triage leaves comparisons behind, and one of their sides must not be published in the place of the night.
    if name == "latest" and call.chain.made is None and (purpose := read_run(runs[0]).purpose):
        found = f"the newest run, {runs[0].name}, is one side of a `{purpose}`"
        raise BadInput(f"{found}. Name the run to upload with --run; `nightbench runs` lists them")
    return runs


def upload(options: Upload, call: Call) -> object:
    runtime = call.runtime
    runs = lacking_runs(runtime) if options.lacking else _runs_to_upload(options.run or "latest", call)
    if running := [run for run in runs if read_run(run).status is RunStatus.RUNNING]:
        raise UploadFailure(f"the run {running[0].name} is still going on. Upload it when it has ended")
    if options.lacking:
        destinations = history_destinations(runtime)
    else:
        destinations = checked_destinations(options.to or runtime.settings.upload, options.given(), runtime)
    if options.plan:
        return call.show_plan({"upload": [line for run in runs for line in describe_uploads(run, destinations)]})
    return {"uploads": upload_runs(runs, destinations, runtime)}


def _files(given: Sequence[str]) -> Iterator[tuple[Path, Path]]:
    """Yields each file, and its name below the folder that was given."""
    for path in (Path(name).expanduser() for name in given):
        inside = sorted(file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES and file.is_file())
        inside = [file for file in inside if not describes_asv_results(file)]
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
        for case in cases:
            take_work_from_metrics(case)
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
