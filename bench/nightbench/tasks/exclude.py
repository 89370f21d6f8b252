"""The `exclude` task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput
from nightbench.tasks.options import Switch, Value
from nightbench.tasks.shared import Results

if TYPE_CHECKING:
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Exclude(Results):
    """Keep a run out of every baseline.

    Example: exclude --run latest --why "the fan had failed"
    """

    run: Value = Value("The run's id, its folder, or `latest`.")
    why: Value = Value("The reason, which `runs` shows.")
    undo: Switch = Switch("Bring the run back.")

    def check(self, settings: Settings) -> None:
        if not self.run:
            raise BadInput("exclude needs --run: a run's id, its folder, or `latest`")
        if not self.undo and not (self.why or "").strip():
            raise BadInput("exclude needs --why, so that others can tell why the run does not count")


def exclude(options: Exclude, call: Call) -> object:
    from nightbench.history.access import open_history, share, stored_run
    from nightbench.history.excluded import excluded_runs, save_exclusion
    from nightbench.history.store import read_run

    runtime, results = call.runtime, call.runtime.settings.results
    name = str(call.with_latest(options.run))
    with open_history(runtime) as index:
        nights = [summary["id"] for _, summary in index.runs() if not summary["purpose"]]
    folder = stored_run(name, runtime, only=[])
    if purpose := read_run(folder).purpose:
        if name != "latest" or not nights:
            raise BadInput(f"the run {folder.name} is a side of a `{purpose}`, so it is in no baseline")
        folder = stored_run(nights[-1], runtime, only=[])
    if folder.parent.resolve() != results.resolve():
        where = runtime.settings.remote_results or results
        raise BadInput(f"{folder} is not a run of the history in {where}. Name its history with --results")
    run, why = read_run(folder).id, None if options.undo else options.why
    if options.plan:
        return call.show_plan({"exclude" if why else "bring back": [run]})
    if excluded_runs(results).get(run) == why:
        share([], runtime)  # the last try may have failed to send it
        runtime.console.line(f"The run {run} is {'already' if why else 'not'} excluded")
    else:
        share([save_exclusion(run, why, results)], runtime)
        runtime.console.line(f"The run {run} {'is excluded from every baseline' if why else 'counts again'}")
    return {"run": run, "excluded": why}
