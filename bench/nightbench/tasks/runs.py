"""The `runs` task."""

from collections.abc import Collection, Iterator
from pathlib import Path

from nightbench.base import files
from nightbench.base.errors import BadInput, NoRuns, failing_as
from nightbench.guard.runtime import Runtime
from nightbench.history.access import fetch_records, open_history, stored_run
from nightbench.history.store import read_run
from nightbench.judge.where import Where
from nightbench.model.digest import describe
from nightbench.model.run import Run
from nightbench.model.series import RunInfo
from nightbench.report.table import show_runs
from nightbench.report.values import RUN_KEYS, case_keys, fitting_cases, has_run, run_facts, write_values
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Runs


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

    if runs:
        runtime.console.table(["run", "status", "env", "hardware", "commit", "cases", "note"], list(map(row, runs)))
    else:
        runtime.console.line("No run matches --where.")
    listed = ({"group": run.group, "suites": run.suites, "cases": run.cases} for run in runs)
    return {
        "runs": [run_facts(r) | more | {"excluded": excluded.get(r.id)} for r, more in zip(runs, listed, strict=True)]
    }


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
