"""`--skip-finished`: a case is not measured again while its environment and hardware stay the same."""

from typing import Any

from nightbench.errors import RunFailure, failing_as
from nightbench.publish.history import sync_history
from nightbench.results.record import RunRecord, case_key
from nightbench.results.store import OpenRun, readable_runs
from nightbench.runtime import Runtime
from nightbench.steps.resume import PROJECT_COMMIT, circumstances


def skip_finished(runs: list[OpenRun], runtime: Runtime) -> None:
    sync_history(runtime.settings)
    stored = [run for _, run in readable_runs(runtime.settings.results) if run["request"]]
    for run in runs:
        key = _environment_key(run.record)
        finished = {
            (case_key(case), case["workload_version"]): other["id"]
            for other in stored
            if other["id"] != run.record["id"] and _environment_key(other) == key
            for case in other["cases"]
            if case["status"] == "ok"
        }
        cases = run.record["cases"]
        for case in cases:
            if case["status"] == "pending" and (found := finished.get((case_key(case), case["workload_version"]))):
                case.update({"status": "skipped", "error": f"finished in the run {found}", "finished_in": found})
        runtime.console.say(f"{sum('finished_in' in case for case in cases)} of {len(cases)} cases are finished")
        with failing_as(RunFailure, f"store the results in {run.folder}"):
            run.save()


def _environment_key(run: RunRecord) -> dict[str, Any]:
    key = circumstances(run) | {"variant": run["variant"], "clocks": run["machine"]["clock_policy"]}
    installs_a_folder = any("dir_info" in origin for origin in run["environment"]["origins"].values())
    if not installs_a_folder and not any(case["workload"] in ("command", "function") for case in run["cases"]):
        del key[PROJECT_COMMIT]  # none of the project's code is measured
    elif run["source"]["dirty"] or not run["source"]["sha"]:
        key[PROJECT_COMMIT] = run["id"]  # its code is unknown, so it equals no other run
    return key
