"""Runs and acceptances that the first release stored: a shift in `load` and a failure of `smoke` were accepted."""

import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from support.histories import checked

pytestmark = [pytest.mark.in_process, pytest.mark.slow]
STORED = Path(__file__).parents[1] / "format1/history"


def verdicts(project, code):
    return {v["metric"] or v["case"]: v["verdict"] for v in checked(project, code)["verdicts"]}


def test_its_series_continue_and_its_acceptances_hold(project):
    runs = list(map(json.loads, (STORED / "runs.jsonl").read_text().splitlines()))
    for run in runs:
        project.write(f"benchmark-results/{run['id']}/run.json", json.dumps(run))
    assert verdicts(project, 9) == {"load": "regressed", "save": "same", "smoke": "failed"}
    project.write("benchmark-results/accepted/old.json", (STORED / "accepted.json").read_text())
    assert verdicts(project, 0) == {"load": "same", "save": "same", "smoke": "inconclusive"}

    # Today's record says more, and the project has got a remote and renamed its branch.
    new = runs[-1] | {
        "id": "new",
        "started": (datetime.fromisoformat(runs[-1]["started"]) + timedelta(minutes=1)).isoformat(),
    }
    new["source"] |= {"repo": "acme/lib", "repo_id": "0" * 40, "sha": "1" * 40, "branch": "main"}
    new["environment"] |= {"prefix": "/project/.venv", "torch": {"threads": 2}}
    new["cases"][0]["metrics"]["save"]["samples"] = [26]
    project.write("benchmark-results/new/run.json", json.dumps(new))
    assert verdicts(project, 9) == {"load": "same", "save": "regressed", "smoke": "inconclusive"}
