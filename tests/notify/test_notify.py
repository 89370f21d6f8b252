"""Who is told what, on a stand-in that enforces GitHub's rules, and through the real Apprise."""

import json
import os
import shlex
import sys
import time

import pytest

from support.github import BOT

pytestmark = [pytest.mark.in_process, pytest.mark.slow]
HOSTILE = "@octocat #12 GH-3 <!channel> [x](http://e.test) ``` *b*"


@pytest.fixture
def nights(project, monkeypatch):
    """Ingested, so that nothing can be measured again."""
    monkeypatch.setattr("nightbench.notify.github_api._BETWEEN_WRITES_SECONDS", 0)
    monkeypatch.setattr("nightbench.notify.github_api._PAUSES", (0, 0))
    days = iter(range(60))

    def add(*costs):
        for cost in costs:
            path = project.write(
                f"in/{(day := next(days))}.json", json.dumps([{"name": HOSTILE, "unit": "ms", "value": cost}])
            )
            os.utime(path, (time.time() - 86400 * (12 - day),) * 2)
        project.invoke("ingest", "--path", "in", "--suite", "s", "--better", "lower").expect(0)

    add(*[10] * 8)
    return add


def test_an_incident_is_one_issue_and_one_message_at_each_end(project, github, nights):
    secret = f"{github.url.replace('http', 'json')}/hook/s3cr3t-s3cr3t"
    project.env["NIGHTBENCH_NOTIFY"] = f"github {secret}"
    project.invoke("triage").expect(0)
    assert (github.writes, github.hooks) == ([], [])
    nights(15)
    result = project.invoke("triage", "--json", "--budget", "1m").expect(9, "could not confirm it", "another tool's")
    nights(15)
    assert project.invoke("triage", "--json").expect(9).json["notified"] == []
    [issue], [hook] = github.ours(), github.hooks
    assert (
        result.json["incidents"][0]["id"] in issue["body"],
        "+50" in issue["title"],
        "@octocat #12" in issue["body"],
    ) == (True,) * 3
    assert "octocat" in hook["message"]
    assert not [sign for sign in ("<!", "@", "](", "```", "*", "://") if sign in hook["title"] + hook["message"]]
    project.invoke("triage", "--where", "case=other").expect(2)
    nights(10)
    for _ in range(2):
        project.invoke("triage").expect(0)
    assert (issue["state"], issue["state_reason"], len(github.hooks)) == ("closed", "completed", 2)
    assert [write[:2] for write in github.writes[1:]] == [("POST", "issues/1/comments"), ("PATCH", "issues/1")]
    assert "went from 15 ms to 10 ms" in github.comments[0]["body"]
    assert ("s3cr3t" in result.output, project.files_containing("s3cr3t")) == (False, [])


def test_a_failed_delivery_exits_7_spares_the_other_targets_and_is_made_up_for(project, github, nights):
    nights(15)
    project.env["HOOK"] = f"{github.url.replace('http', 'json')}/hook"
    words = ["triage", "--notify", "github", "--notify", "${HOOK}"]
    github.refusals.append(("POST", 410, {}, False))
    project.invoke(*words).expect(7, "issues are turned off")
    assert (github.ours(), len(github.hooks)) == ([], 1)
    project.invoke(*words).expect(9)
    assert (len(github.ours()), len(github.hooks)) == (1, 1)


def test_a_deleted_issue_blocks_nothing_and_is_written_anew_if_its_incident_comes_back(project, github, nights):
    nights(15)
    project.invoke("triage", "--notify", "github").expect(9)
    project.invoke("check", "--accept").expect(0)
    project.invoke("triage", "--notify", "github").expect(0)
    github.issues[0]["state"] = "deleted"
    next(project.results.glob("accepted/*.json")).unlink()
    nights(30)
    told = project.invoke("triage", "--notify", "github", "--json").expect(9).json["notified"]
    assert ([each["event"] for each in told], len(github.issues)) == (["opened", "opened"], 3)
    assert project.invoke("triage", "--notify", "github", "--json").expect(9).json["notified"] == []


def test_a_refused_issue_does_not_hold_up_the_next_incidents(project, github, nights):
    nights(15, 15, 15, 30)
    github.refusals.append(("POST", 422, {}, False))
    project.invoke("triage", "--notify", "github").expect(7)
    assert len(github.ours()) == 1


def test_the_command_to_accept_survives_a_chat_and_accepts_only_its_incident(project, github, nights):
    project.env["NIGHTBENCH_NOTIFY"] = f"{github.url.replace('http', 'json')}/hook"
    nights(15, 15, 15, 30)
    first, second = project.invoke("triage", "--json").expect(9).json["incidents"]
    earlier = min(first, second, key=lambda incident: incident["started"])
    [command] = [line for hook in github.hooks for line in hook["message"].splitlines() if earlier["id"] in line]
    project.invoke(*shlex.split(command)[1:]).expect(0, "Accepted: 1")
    [left] = project.invoke("check", "--json").expect(9).json["incidents"]
    assert left["id"] != earlier["id"]
    project.invoke("check", "--accept", "0123456789ab").expect(2, "no incident 0123456789ab")
    project.invoke("check", "--accept=").expect(2, "needs a value")
    project.invoke("check", "--accept", "report").expect(0, "Accepted: 1", "The report is in")


def test_limits_are_waited_for_and_a_lost_answer_or_note_makes_no_second_issue(project, github, nights):
    nights(15)
    spent = {"x-ratelimit-remaining": 0, "x-ratelimit-reset": int(time.time()) + 1}
    github.refusals += [("GET", 403, spent, False), ("POST", 429, {"retry-after": 1}, False), ("POST", 502, {}, True)]
    project.invoke("triage", "--notify", "github").expect(9)
    [issue] = github.ours()
    for _ in range(120):  # newer, so that ours lies on the second page
        github.add_issue("someone", issue["body"])
    github.add_issue(BOT, issue["body"], pull_request={})
    for note in project.results.glob("notified/*.json"):
        note.unlink()
    project.invoke("triage", "--notify", "github").expect(9)
    assert (github.ours(), github.writes[-1][:2]) == ([issue], ("PATCH", "issues/1"))


def test_compare_keeps_one_comment_on_the_pull_request(project, github):
    suite = project.script_suite("quick", "", matrix={"name": [HOSTILE]})
    words = ["compare", "--base", sys.executable, "--python", sys.executable, *suite, "--notify", "github"]
    project.invoke(*words).expect(2, "has none")
    project.env["GITHUB_EVENT_PATH"] = str(project.write("event.json", '{"pull_request": {"number": 7}}'))
    project.invoke(*words).expect(0)
    github.comments.insert(0, github.comments[0] | {"user": {"login": "someone"}})
    github.comments[1]["id"] = 2
    project.write("suites/quick.py", "raise SystemExit(1)")
    project.invoke(*words).expect(9)
    assert ["failed" in comment["body"] for comment in github.comments] == [False, True]


def test_a_target_that_cannot_work_is_refused_before_any_work(project):
    project.invoke("triage", "--notify", "github").expect(2, "GITHUB_TOKEN")
    assert "s3cr3t" not in project.invoke("triage", "--notify", "nowhere://s3cr3t-s3cr3t").expect(2, "Apprise").output
