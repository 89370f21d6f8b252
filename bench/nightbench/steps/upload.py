"""Sends runs to their destinations. One that fails does not stop the others."""

from pathlib import Path

from nightbench.errors import UploadFailure
from nightbench.publish.folder import FolderDestination
from nightbench.runtime import Runtime


def upload_runs(runs: list[Path], destinations: list[FolderDestination], runtime: Runtime) -> list[dict[str, object]]:
    if destinations:
        runtime.console.step("Upload")
    uploads: list[dict[str, object]] = []
    problems = []
    for destination in destinations:
        for run in runs:
            try:
                sent = destination.upload(run, runtime.guard)
            except UploadFailure as failure:
                problems.append(f"{failure}. The run is safe; repeat with `upload --run {run} --to {destination}`")
            else:
                runtime.console.say(
                    f"{run.name} to {destination}: {f'files sent: {sent}' if sent else 'already there'}"
                )
                uploads.append({"run": run.name, "to": str(destination), "files_sent": sent})
    if problems:
        raise UploadFailure("\n".join(problems))
    return uploads
