"""Who is told what, on a stand-in that enforces GitHub's rules, and through the real Apprise."""

import json
import os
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
    assert (issue["state"], issue["state_reason"], len(github.writes), len(github.hooks)) == (
        "closed",
        "completed",
        2,
        2,
    )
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
