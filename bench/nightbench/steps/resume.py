"""`--resume`: the cases that did not finish are run into the same record, if nothing else has changed."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from nightbench.errors import BadInput, EnvironmentFailure, GpuFailure
from nightbench.masking import MASK, mask_document
from nightbench.plan import BenchRequest
from nightbench.results.record import UNFINISHED_STATUSES, RunRecord, title_of

PROJECT_COMMIT = "the project's commit"
_CASE_IDENTITY = ("suite", "name", "params", "workload", "workload_version")


def resumed_request(run: RunRecord, given: BenchRequest) -> BenchRequest:
    """The run's own request, except where a flag is given again."""
    if run["status"] == "running":
        raise BadInput(f"the run {run['id']} is still going on. Wait for it to end")
    if "purpose" in run:
        raise BadInput(f"the run {run['id']} is one side of a `{run['purpose']}`. Run that task again")
    stored = {field.name: run["request"][field.name] for field in dataclasses.fields(BenchRequest)}
    if given.env or given.python:
        stored |= {"env": None, "python": None, "date": None}
    request = stored | {name: value for name, value in dataclasses.asdict(given).items() if value}
    if any(MASK in assignment for assignment in request["assignments"]):
        raise BadInput("a --set of that run held a secret, which was not stored. Give its --set flags again")
    return BenchRequest(**request)


def continued(earlier: RunRecord, now: RunRecord) -> RunRecord:
    now = mask_document(now)
    if differences := list(_differences(earlier, now)):
        raise EnvironmentFailure(
            f"cannot resume {earlier['id']}, as the environment differs: {'; '.join(differences[:8])}. "
            "Put that back (`--env <run>/lock` rebuilds the packages), or start a new run"
        )
    cases: list[list[Mapping[str, Any]]] = [
        [c for c in earlier["cases"] if "part_of" not in c and "pair" not in c],
        list(now["cases"]),
    ]
    before, after = ([[case[key] for key in _CASE_IDENTITY] for case in side] for side in cases)
    if before != after:
        changed = next(
            (title_of(c) for c, old in zip(earlier["cases"], before, strict=False) if old not in after), "one was added"
        )
        raise BadInput(f"cannot resume {earlier['id']}, as its cases have changed ({changed}). Start a new run")
    earlier.update({"status": "running", "error": None, "finished": None})
    earlier["resumed"] = [*earlier.get("resumed", []), now["started"]]
    return earlier


def _differences(earlier: RunRecord, now: RunRecord) -> Iterator[str]:
    before, after = circumstances(earlier), circumstances(now)
    for key in sorted(before.keys() | after.keys()):
        if before.get(key) != after.get(key):
            yield f"{key} was {before.get(key) or 'absent'} and is {after.get(key) or 'absent'}"


def circumstances(run: RunRecord) -> dict[str, Any]:
    environment, machine = run["environment"], run["machine"]
    return {
        **environment["packages"],
        **environment["checkpoints"],
        **{checkout["repo"]: checkout["commit"] for checkout in environment["checkouts"]},
        "the environment's name": environment["name"],
        "Python": environment["python"],
        "torch's commit": (environment["torch"] or {}).get("git_version"),
        "the device": (environment["torch"] or {}).get("device"),
        "the image": environment["image_id"],
        "the CPU": machine["cpu"],
        "the GPU": ", ".join(gpu["name"] for gpu in machine["gpus"]),
        "the driver": machine["driver"],
        PROJECT_COMMIT: run["source"]["sha"] and run["source"]["sha"] + " with changes" * run["source"]["dirty"],
    }


def check_clock_policy(run: RunRecord, policy: str) -> None:
    earlier = run["machine"]["clock_policy"]
    if policy != earlier and any(case["status"] not in UNFINISHED_STATUSES for case in run["cases"]):
        raise GpuFailure(f"cannot resume {run['id']}: its clocks were '{earlier}', and are now '{policy}'")
