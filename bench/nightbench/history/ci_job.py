"""What GitHub Actions says of the job that nightbench runs in."""

import os
from pathlib import Path
from typing import Any

from nightbench.base.files import read_json_object
from nightbench.model.run import CiRecord


def describe_ci() -> CiRecord:
    variable, sha = os.environ.get, None
    if variable("GITHUB_EVENT_NAME") == "pull_request":
        # GITHUB_SHA is then a merge commit that is on no branch, so a dashboard cannot find it.
        sha = github_event().get("pull_request", {}).get("head", {}).get("sha")
    found = {
        "workflow": variable("GITHUB_WORKFLOW"),
        "repo": variable("GITHUB_REPOSITORY"),
        "sha": sha or variable("GITHUB_SHA"),
        "branch": variable("GITHUB_HEAD_REF") or variable("GITHUB_REF") or variable("GITHUB_REF_NAME"),
        # TorchBench's workflow passes its own names.
        "workflow_id": _number("WORKFLOW_RUN_ID") or _number("GITHUB_RUN_ID"),
        "run_attempt": _number("WORKFLOW_RUN_ATTEMPT") or _number("GITHUB_RUN_ATTEMPT"),
    }
    return CiRecord.model_validate({key: value for key, value in found.items() if value})


def github_event() -> dict[str, Any]:
    """What started the workflow. Empty outside GitHub Actions."""
    return read_json_object(Path(os.environ.get("GITHUB_EVENT_PATH") or os.devnull)) or {}


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() and int(text) < 2**63 else None
