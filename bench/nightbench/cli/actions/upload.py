"""The `upload` task."""

from nightbench.cli.lifecycle import Call
from nightbench.errors import BadInput, UploadFailure
from nightbench.publish.history import stored_run
from nightbench.results.store import read_run
from nightbench.steps.upload import checked_destinations, describe_uploads, upload_runs


def upload(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    if not (urls := flags["to"] or runtime.settings.upload):
        raise BadInput("upload needs a destination: --to FOLDER, s3://BUCKET/PREFIX or hf://datasets/OWNER/NAME")
    run = stored_run(flags["run"] or "latest", runtime.settings)
    record = read_run(run)
    if record["status"] == "running":
        raise UploadFailure(f"the run {run.name} is still going on. Upload it when it has ended")
    destinations = checked_destinations(urls, flags, runtime)
    if call.only_plans:
        call.show_plan({"upload": describe_uploads(run, destinations)})
        return
    runtime.console.document({"uploads": upload_runs([run], destinations, runtime)})
