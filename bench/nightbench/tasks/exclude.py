"""The `exclude` task."""

from nightbench.base.errors import BadInput
from nightbench.history.access import open_history, stored_run
from nightbench.history.notes import save_exclusion
from nightbench.measure.upload import send_unsent
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Exclude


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
