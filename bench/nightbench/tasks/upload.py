"""The `upload` task."""

from nightbench.base.errors import UploadFailure
from nightbench.history.access import lacking_runs
from nightbench.history.store import read_run
from nightbench.measure.upload import checked_destinations, describe_uploads, history_destinations, upload_runs
from nightbench.model.run import RunStatus
from nightbench.tasks.chain import Call
from nightbench.tasks.flags import Upload


def upload(options: Upload, call: Call) -> object:
    runtime = call.runtime
    runs = lacking_runs(runtime) if options.lacking else call.runs_named(options.run or "latest")
    if running := [run for run in runs if read_run(run).status is RunStatus.RUNNING]:
        raise UploadFailure(f"the run {running[0].name} is still going on. Upload it when it has ended")
    if options.lacking:
        destinations = history_destinations(runtime)
    else:
        destinations = checked_destinations(options.to or runtime.settings.upload, options.given(), runtime)
    if options.plan:
        return call.show_plan({"upload": [line for run in runs for line in describe_uploads(run, destinations)]})
    return {"uploads": upload_runs(runs, destinations, runtime)}
