"""The `upload` task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from nightbench.base.errors import BadInput, UploadFailure
from nightbench.tasks.options import Repeated, Switch, Value
from nightbench.tasks.shared import Results

if TYPE_CHECKING:
    from nightbench.specs.settings import Settings
    from nightbench.tasks.chain import Call


class Upload(Results):
    """Send a stored run to a destination.

    Example: upload --run latest --to /mnt/runs
    """

    run: Value = Value("The run's id, its folder, or `latest` (the default).")
    to: Repeated = Repeated(
        "A folder, s3://BUCKET/PREFIX, git:BRANCH or hf://datasets/OWNER/NAME; #KEY=VALUE gives options."
    )
    lacking: Switch = Switch("Send the history of --results the runs that it has lost, from this machine's mirror.")
    format: Value = Value("native (the default), v3, torchbench-csv, llm-perf or github-action-benchmark.")
    match: Value = Value("torchbench-csv: the glob of the files to send (default: *.csv).")
    name: Value = Value("The benchmark's name at the destination.")
    repo: Value = Value("owner/name (default: the run's).")
    branch: Value = Value("The branch (default: the run's).")
    sha: Value = Value("The commit (default: the run's).")
    workflow_id: Value = Value("The CI run's number (default: $GITHUB_RUN_ID, as the run recorded it).")
    run_attempt: Value = Value("The CI run's attempt (default: $GITHUB_RUN_ATTEMPT, as the run recorded it).")
    job_id: Value = Value("v3: the CI job's number (default: one derived from the run).")

    def check(self, settings: Settings) -> None:
        from nightbench.formats.destination import Destination

        if self.lacking and (self.to or self.run or not settings.remote_results):
            raise BadInput("--lacking takes no --run or --to: give the bucket or the branch as --results")
        if not (urls := self.to or settings.upload) and not self.lacking:
            raise BadInput("upload needs a destination: --to FOLDER, s3://BUCKET/PREFIX, git:BRANCH or hf://...")
        for url in urls:
            Destination.parse(url, self.given())


def upload(options: Upload, call: Call) -> object:
    from nightbench.history.access import lacking_runs
    from nightbench.history.store import read_run
    from nightbench.measure.upload import checked_destinations, describe_uploads, history_destinations, upload_runs
    from nightbench.model.run import RunStatus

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
