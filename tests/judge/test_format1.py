"""Stores that the releases 12bf035 and 067068e really wrote, with only their paths and host names replaced.

Each has one suite with the cases a to d. A slowdown of a and a failure of d were accepted, and then a commit made b
twice as slow. The later store also has an excluded run, and the notes of two `triage`s: the first explained b and
opened an issue, and the second dismissed a noisy night of c.
"""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from nightbench.investigate import triage
from support.histories import checked

pytestmark = pytest.mark.in_process
STORED = Path(__file__).parents[1] / "format1"


def unpack(project, release):
    """Returns the issues that the release had opened."""
    entries = list(map(json.loads, (STORED / f"store-{release}.jsonl").read_text().splitlines()))
    for entry in (entry for entry in entries if "path" in entry):
        project.write(f"benchmark-results/{entry['path']}", json.dumps(entry["content"]))
    return entries[-1].get("issues", [])


def add_night(project, costs, **changes):
    """A copy of the newest night, a minute later."""
    run = [run for run in project.runs() if "purpose" not in run][-1]
    started = datetime.fromisoformat(run["started"]) + timedelta(minutes=1)
    run["id"] = run["group"] = f"{started:%Y%m%dT%H%M%SZ}-python-new"
    run["started"] = started.isoformat()
    for key, more in changes.items():
        run[key] |= more
    for case in (case for case in run["cases"] if case["params"]["name"] in costs):
        case["metrics"]["time_ms"]["samples"] = [costs[case["params"]["name"]]]
    project.write(f"benchmark-results/{run['id']}/run.json", json.dumps(run))


def verdicts(document):
    judged = (verdict for verdict in document["verdicts"] if verdict["metric"] != "wall time")
    return {verdict["case"].removeprefix("name="): verdict["verdict"] for verdict in judged}


@pytest.mark.parametrize("release", ["12bf035", "067068e"])
def test_its_runs_open_whole_and_its_acceptances_hold(project, release):
    unpack(project, release)
    records = [json.loads(path.read_text()) for path in sorted(project.results.glob("*/run.json"))]
    without_verdicts = [[run | {"verdicts": None} for run in runs] for runs in (records, project.runs())]
    assert without_verdicts[0] == sorted(without_verdicts[1], key=lambda run: run["id"])
    found = verdicts(checked(project, 9))
    assert [found[case] for case in "abd"] == ["same", "regressed", "inconclusive"]

    # Today's record says more, and the project has got a remote and renamed its branch.
    source = {"repo": "acme/lib", "branch": "trunk", "default_branch": "trunk"}
    add_night(project, {"b": 10, "c": 10}, source=source, environment={"torch": {"threads": 2}})
    assert verdicts(checked(project, 0)) == {"a": "same", "b": "same", "c": "same", "d": "inconclusive"}
    shutil.rmtree(project.results / "accepted")
    assert verdicts(checked(project, 9)) == {"a": "regressed", "b": "same", "c": "same", "d": "failed"}


def test_what_triage_had_found_and_told_is_not_repeated_and_its_issue_closes(project, github, monkeypatch):
    monkeypatch.setattr("nightbench.notify.github_api._BETWEEN_WRITES_SECONDS", 0)
    monkeypatch.setattr(triage, "measure_again", lambda *_: pytest.fail("it was measured already"))
    [issue] = github.issues[:] = unpack(project, "067068e")
    project.invoke("runs").expect(0, "excluded: the fan had failed")
    words = ["triage", "--budget=1h", "--notify=github", "--json"]
    for _ in range(2):
        document = project.invoke(*words).expect(9).json
        [explained], [dismissed] = document["incidents"], document["dismissed"]
        assert (explained["id"] in issue["body"], explained["status"], github.writes) == (True, "explained", [])
        assert (explained["bisect"]["first_bad"]["commit"][:10] in issue["title"], dismissed["kind"]) == (
            True,
            "slower",
        )
    add_night(project, {"b": 10, "c": 10})
    assert [sent["event"] for sent in project.invoke(*words).expect(0).json["notified"]] == ["closed"]
    assert (issue["state"], issue["state_reason"], len(github.issues)) == ("closed", "completed", 1)


@pytest.mark.parametrize("ending", ["mended", "accepted"])
def test_an_issue_also_closes_if_the_new_release_never_saw_its_incident_open(project, github, monkeypatch, ending):
    monkeypatch.setattr("nightbench.notify.github_api._BETWEEN_WRITES_SECONDS", 0)
    [issue] = github.issues[:] = unpack(project, "067068e")
    add_night(project, {"b": 10 if ending == "mended" else 20, "c": 10})
    if ending == "accepted":
        project.invoke("check", "--accept").expect(0, "Accepted: 1")
    project.invoke("triage", "--notify=github").expect(0)
    assert (issue["state"], len(github.writes)) == ("closed", 2)
