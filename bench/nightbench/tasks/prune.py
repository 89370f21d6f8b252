"""The `prune` task."""

from nightbench.history.pruning import find_bulk, remove_bulk
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Prune


def prune(options: Prune, call: Call) -> object:
    runtime = call.runtime
    bulk, where = find_bulk(options.before, runtime), runtime.settings.remote_results or runtime.settings.results
    what = f"{len(bulk.files)} logs and traces, and the telemetry of {len(bulk.telemetry)} runs"
    if options.plan:
        return call.show_plan({f"prune {where}": [f"remove {what}", *bulk.runs]})
    remove_bulk(bulk, runtime)
    runtime.console.line(f"Removed from {where}: {what}")
    return {"runs": bulk.runs, "files_removed": len(bulk.files)}
