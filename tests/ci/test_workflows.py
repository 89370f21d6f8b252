"""The shipped workflows, held against GitHub's documented rules."""

import re

import pytest
import yaml

from support.project import REPOSITORY

PATHS = [*REPOSITORY.glob(".github/workflows/*.yml"), *REPOSITORY.glob("examples/**/*.yml")]
WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in PATHS}
JOBS = WORKFLOWS["nightbench"]["jobs"]


def triggers(event):
    return [workflow[True][event] for workflow in WORKFLOWS.values() if event in workflow[True]]  # YAML's `on` is true


def test_no_schedule_is_on_the_hour():
    minutes = [int(entry["cron"].split()[0]) for schedule in triggers("schedule") for entry in schedule]
    assert minutes and all(minute % 15 for minute in minutes)


def test_a_push_names_its_branches_or_tags_since_paths_let_every_tag_through():
    assert {bool(push.keys() & {"branches", "tags"}) for push in triggers("push")} == {True}


def runs(job, context):
    """Whether its `if` holds, in a run that nobody has cancelled."""
    text = job["if"].strip("${} ").replace("cancelled()", "False").replace("&&", "and").replace("||", "or")
    text = re.sub(r"\b(github|inputs|needs)\.[\w.-]+", lambda name: repr(context.get(name[0], "")), text)
    return bool(eval(re.sub("!(?!=)", "not ", text)))


@pytest.mark.parametrize("is_fork", [False, True])
def test_only_a_pull_request_from_another_repository_is_skipped(is_fork):
    night = {"github.repository": "acme/lib", "github.event.repository.fork": is_fork, "github.event_name": "push"}
    assert runs(JOBS["cells"], night)
    for head, is_own in (("acme/lib", True), ("other/lib", False), ("", False)):  # the last has been deleted
        pull = night | {"github.event_name": "pull_request", "github.event.pull_request": True}
        pull["github.event.pull_request.head.repo.full_name"] = head
        pull["github.event.pull_request.head.repo.fork"] = is_fork or not is_own
        assert runs(JOBS["cells"], pull) == runs(WORKFLOWS["benchmarks"]["jobs"]["compare"], pull) == is_own


def test_whatever_skips_a_pull_request_says_that_this_protects_no_runner():
    texts = [text for path in PATHS if "pull_request.head.repo" in (text := path.read_text())]
    assert texts and all("does not protect self-hosted" in text for text in texts)


def test_the_starter_suggests_the_cpu_channel_and_the_other_specs_the_default_cuda():
    def channels(*patterns):
        texts = (path.read_text() for pattern in patterns for path in REPOSITORY.glob(pattern))
        return set(re.findall(r"whl/nightly/(\w+)", "".join(texts)))

    assert channels("examples/starter/envspecs/*") == {"cpu"}
    assert channels("examples/envspecs/*", "envspecs/triton.toml") == {"cu132"}
    assert channels("envspecs/nightly-*") >= {"cu130", "cu132", "cu134"}


@pytest.mark.parametrize(("others", "ended"), [("[]", "skipped"), ("[{}]", "failure"), ("[{}]", "cancelled")])
def test_triage_and_pages_follow_the_other_machines_however_they_end(others, ended):
    context = {"inputs.triage": True, "inputs.pages": True, "needs.cells.result": "success"}
    context |= {"needs.cells.outputs.others": others, "needs.triage-others.result": ended}
    assert runs(JOBS["triage-others"], context) == (ended != "skipped")  # an empty matrix is an error
    assert "triage-others" in JOBS["triage"]["needs"]
    for name in ("triage", "pages"):
        assert "!cancelled()" in JOBS[name]["if"]  # without such a function, GitHub adds success()
        assert runs(JOBS[name], context | {"needs.triage.result": "failure"})
    assert not runs(JOBS["pages"], context | {"needs.triage.result": "cancelled"})


def test_one_triage_runs_at_a_time_with_the_secrets_of_the_benchmark():
    def secrets(job):
        variables = next(step["env"] for step in JOBS[job]["steps"] if "exec nightbench" in step.get("run", ""))
        return {pair for pair in variables.items() if re.search(r"secrets\.|vars\.|github\.token", pair[1])}

    assert secrets("bench") == secrets("triage-others") < secrets("triage")
    assert JOBS["triage-others"]["concurrency"] == JOBS["triage"]["concurrency"]
    assert JOBS["triage-others"]["strategy"].items() >= {("max-parallel", 1), ("fail-fast", False)}


def test_every_job_gives_nightbench_the_role_and_none_asks_for_more_than_its_hour():
    assert WORKFLOWS["nightbench"]["env"]["NIGHTBENCH_AWS_ROLE"] == "${{ inputs.aws-role }}"
    assert not [path for path in PATHS if "role-duration-seconds" in path.read_text()]
