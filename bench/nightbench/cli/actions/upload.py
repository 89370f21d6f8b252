"""The `upload` task."""

from nightbench.cli.lifecycle import Call
from nightbench.errors import BadInput, UploadFailure, suggest
from nightbench.files import human_size
from nightbench.publish.folder import FolderDestination, files_of
from nightbench.results.store import find_run, read_run
from nightbench.steps.upload import upload_runs


def upload(call: Call) -> None:
    flags, runtime = call.flags, call.runtime
    if flags["format"] not in (None, "native"):
        raise BadInput(f"unknown format '{flags['format']}'. {suggest(flags['format'], ['native'])}")
    if not (destinations := [FolderDestination(url) for url in flags["to"] or runtime.settings.upload]):
        raise BadInput("upload needs a destination: --to FOLDER")
    run = find_run(flags["run"] or "latest", runtime.settings.results)
    if read_run(run)["status"] == "running":
        raise UploadFailure(f"the run {run.name} is still going on. Upload it when it has ended")
    for destination in destinations:
        destination.check()
    if call.only_plans:
        sizes = {name: human_size((run / name).stat().st_size) for name in files_of(run)}
        call.show_plan(
            {"upload": [f"{to}/{run.name}/{name} ({size})" for to in destinations for name, size in sizes.items()]}
        )
        return
    runtime.console.document({"uploads": upload_runs([run], destinations, runtime)})
