"""The `runs` task."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, NoRuns, failing_as
from nightbench.tasks.options import Repeated, Value
from nightbench.tasks.shared import Results

if TYPE_CHECKING:
    from nightbench.guard.runtime import Runtime
    from nightbench.history.entries import Summary
    from nightbench.model.run import Run
    from nightbench.report.values import Where
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call

_FOR_THE_INDEX = ("has_verdicts", "has_telemetry", "likeness")


class Runs(Results):
    """List the stored runs, show one, or write their values as a table.

    Example: runs --where env=nightly --out values.csv
    """

    where: Repeated = Repeated("KEY=GLOB: only these, by env, status, branch, gpu, suite, case, metric and more.")
    run: Value = Value("Show this run: its id, its folder, or `latest`.")
    out: Value = Value("Write every value to this CSV file, one in each row.")

    def check(self, settings: Settings) -> None:
        from nightbench.report.values import Where

        Where(self.where)
        if self.out and Path(self.out).suffix.lower() not in (".csv", ""):
            raise BadInput(f"runs writes a CSV table, so --out takes FILE.csv, not {self.out}")
        if self.run and self.where and not self.out:
            raise BadInput("--run shows a whole run. With it, --where only chooses the values for --out")


def runs(options: Runs, call: Call) -> object:
    from nightbench.history.access import open_history, stored_run
    from nightbench.history.entries import summary_of
    from nightbench.history.store import read_run
    from nightbench.report.values import Where

    runtime, where = call.runtime, Where(options.where)
    with open_history(runtime) as index:
        stored, excluded = index.runs(), index.excluded
    if options.run:
        folder = stored_run(str(call.with_latest(options.run)), runtime, only=[])
        if not options.out:
            return _show(read_run(folder), folder, excluded, runtime)
        stored = [(folder, summary_of(read_run(folder)))]
    if not stored:
        raise NoRuns(
            f"there are no runs in {runtime.settings.remote_results or runtime.settings.results}. Give --results"
        )
    chosen = _chosen(dict(stored), where, runtime)
    if not options.out:
        return _list(list(chosen.values()), excluded, runtime)
    out = Path(options.out).expanduser().absolute()
    if options.plan:
        return call.show_plan({"runs": [f"write the values of {len(chosen)} runs to {out}"]})
    count = _write(list(chosen), where, excluded, out, runtime)
    runtime.console.line(f"{count} rows of {len(chosen)} runs are in {out}")
    return {"path": str(out), "runs": [run["id"] for run in chosen.values()], "rows": count}


def _chosen(stored: dict[Path, Summary], where: Where, runtime: Runtime) -> dict[Path, Summary]:
    folders = [folder for folder, run in stored.items() if where.takes(run)]
    if where.needs_records and folders:
        folders = [f for f, run in zip(folders, _records(folders, runtime), strict=True) if list(where.cases(run))]
        where.refuse_unknown_keys()
    return {folder: stored[folder] for folder in folders}


def _records(folders: list[Path], runtime: Runtime) -> Iterator[Run]:
    from nightbench.history.access import fetch_records
    from nightbench.history.store import read_run

    fetch_records(folders, runtime)
    return (read_run(folder) for folder in folders)


def _show(run: Run, folder: Path, excluded: dict[str, str], runtime: Runtime) -> object:
    from nightbench.report.table import show_runs

    show_runs([run], [folder], runtime.console)
    if why := excluded.get(run.id):
        runtime.console.line(f"It is excluded from every baseline: {why}")
    return run.as_json()


def _list(runs: list[Summary], excluded: dict[str, str], runtime: Runtime) -> object:
    def row(run: Summary) -> list[str]:
        cases = ", ".join(f"{count} {status}" for status, count in run["cases"].items())
        commit = " ".join(filter(None, (run["branch"], (run["sha"] or "")[:10])))
        note = f"excluded: {excluded[run['id']]}" if run["id"] in excluded else run["purpose"] or ""
        return [run["id"], run["status"], run["env"], run["hardware"], commit, cases, " ".join(note.split())]

    if runs:
        runtime.console.table(["run", "status", "env", "hardware", "commit", "cases", "note"], list(map(row, runs)))
    else:
        runtime.console.line("No run matches --where.")
    public = ({key: value for key, value in run.items() if key not in _FOR_THE_INDEX} for run in runs)
    return {"runs": [run | {"excluded": excluded.get(str(run["id"]))} for run in public]}


def _write(folders: list[Path], where: Where, excluded: dict[str, str], out: Path, runtime: Runtime) -> int:
    """Row by row, as a year's table is larger than memory."""
    from nightbench.base import files
    from nightbench.report.values import write_values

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
