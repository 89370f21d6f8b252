"""The CI job that made a run, as the upload formats name it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nightbench.base.files import read_json_object
from nightbench.model.run import CiRecord, Run

_TEXTS = {"workflow": "GITHUB_WORKFLOW", "repo": "GITHUB_REPOSITORY", "sha": "GITHUB_SHA"}
# TorchBench's workflow passes its own names.
_NUMBERS = {
    "workflow_id": ("WORKFLOW_RUN_ID", "GITHUB_RUN_ID"),
    "run_attempt": ("WORKFLOW_RUN_ATTEMPT", "GITHUB_RUN_ATTEMPT"),
}


def describe_ci() -> CiRecord:
    found: dict[str, Any] = {key: os.environ.get(name) for key, name in _TEXTS.items()}
    found["sha"] = _head_of_pull_request() or found["sha"]
    found["branch"] = next(
        filter(None, map(os.environ.get, ("GITHUB_HEAD_REF", "GITHUB_REF", "GITHUB_REF_NAME"))), None
    )
    for key, names in _NUMBERS.items():
        values = (os.environ.get(name, "") for name in names)
        found[key] = next((int(value) for value in values if value.isdecimal() and 0 < int(value) < 2**63), None)
    return CiRecord.model_validate({key: value for key, value in found.items() if value})


def github_event() -> dict[str, Any]:
    """What started the workflow. Empty outside GitHub Actions."""
    return read_json_object(Path(os.environ.get("GITHUB_EVENT_PATH") or os.devnull)) or {}


def _head_of_pull_request() -> str | None:
    """GITHUB_SHA is then a merge commit that is on no branch, so a dashboard cannot find it."""
    if os.environ.get("GITHUB_EVENT_NAME") != "pull_request":
        return None
    sha: str | None = github_event().get("pull_request", {}).get("head", {}).get("sha")
    return sha


def identity(run: Run, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the run recorded wins over today's variables, so that a repeated upload has the same keys."""
    layers = (run.source.as_json(), run.ci.as_json() or describe_ci().as_json(), options)
    found = {key: value for layer in layers for key, value in layer.items() if value}
    return found | ({"branch": found["branch"].removeprefix("refs/heads/")} if "branch" in found else {})
