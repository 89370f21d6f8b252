"""The night runs itself. `nox -s perf -- rehearsal` adds quiet nights between these."""

import json
import re
import shlex
import sys

import pytest

from nightbench.investigate import triage
from nightbench.model.incident import Retest, State
from support.histories import case, checked, days_ago, store_run, words
from support.project import Project, commit_all
from support.rehearsal import rehearse


def test_inits_workflow_opens_the_right_issues_with_their_causes_and_closes_them(project, index, github):
    stage = rehearse(project, index, github, quiet=0)
    assert "set these variables" not in stage.said.output


@pytest.mark.in_process
@pytest.mark.slow
def test_two_causes_on_one_day_are_found_one_after_the_other(project, github, monkeypatch):
    monkeypatch.setattr("nightbench.notify.github_api._BETWEEN_WRITES_SECONDS", 0)
    run = ["cp", "{name}.json", "{out}"]
    keys = {"results": "*.json", "matrix": {"name": ["a", "b"]}, "metrics": {"wall time": {"better": "none"}}}
    project.write("suites/s.toml", {"workload": "command", "run": run, **keys})

    def commit(**costs):
        for name, cost in costs.items():
            project.write(f"suites/{name}.json", json.dumps({"time_ms": cost}))
        return commit_all(project.root)[:10]

    def night():
        project.bench("--suite", "s").expect(0)
        project.invoke("triage", "--budget", "5m", "--notify", "github").expect(9)
        [issue] = github.ours()
        return issue

    commit(a=10, b=10)
    project.invoke(*["bench", "--python", sys.executable, "--suite", "s"] * 6).expect(0)
    first, second = commit(a=20), commit(b=17)
    assert first in night()["title"]
    commit(a=10)
    issue = night()
    assert (second in issue["title"], len(github.comments)) == (True, 1)
    project.invoke(*shlex.split(re.search(r"nightbench (check --accept.*)", issue["body"])[1])).expect(0, "Accepted: 1")
    newest = [run["id"] for run in project.runs() if "purpose" not in run][-1]
    assert project.invoke("exclude", "--run", "latest", "--why", "a test", "--json").expect(0).json["run"] == newest


class Nights:
    """Made-up runs. Measured again, two of them differ if the later has a commit that is in `slow`."""

    def __init__(self, project):
        self.project, self.runs, self.slow, self.measured, self.bisected = project, [], set(), [], []

    def add(self, *costs, commit="a", branch="main", **keys):
        for cost in costs:
            cases = cost if isinstance(cost, list) else [case("a", cost)]
            source, night = {"sha": commit * 40}, days_ago(1) + len(self.runs) / 100
            self.runs.append(
                store_run(self.project.results, night, cases, branch=branch, torch="2.9", source=source, **keys)
            )
        return self.runs[-1]

    def measure_again(self, good, bad, suspects, runtime):
        self.measured.append((good.id, bad.id))
        differs = bad.sha[0] in self.slow and good.sha[0] not in self.slow
        return [Retest(c.series, State.CONFIRMED if differs else State.DISMISSED, c.verdict, bad) for c in suspects]

    def trace_between(self, good, bad, *rest):
        self.bisected.append((good.name, bad.name))
        raise triage.NothingToFind("made up")

    def told(self, *flags):
        line = ["triage", "--notify=github", "--budget=1h", "--fail-on=none", "--json", *flags]
        return [message["event"] for message in self.project.invoke(*line).expect(0).json["notified"]]


@pytest.fixture
def nights(project, github, monkeypatch):
    nights = Nights(project)
    monkeypatch.setattr("nightbench.notify.github_api._BETWEEN_WRITES_SECONDS", 0)
    monkeypatch.setattr(triage, "measure_again", nights.measure_again)
    monkeypatch.setattr(triage, "trace_between", nights.trace_between)
    return nights


@pytest.mark.in_process
@pytest.mark.parametrize("is_triaged_between", [True, False])
def test_a_dismissed_night_does_not_hide_the_slow_commit_after_it(nights, is_triaged_between):
    good, noisy = nights.add(*[10] * 8), nights.add(13)
    if is_triaged_between:
        assert nights.told() == []
    nights.slow = {"b", "c"}
    slow = nights.add(12.5, commit="b")
    assert nights.told() == ["opened"]
    nights.add(12.5, commit="c")
    assert nights.told() == []
    assert (nights.measured, nights.bisected) == ([(good, noisy), (good, slow)], [(good, slow)])


@pytest.mark.in_process
def test_on_a_machine_that_stays_slower_each_build_is_measured_once_and_a_later_shift_is_told_once(nights):
    good, firsts = nights.add(*[10] * 8), []
    for commit in "ab":
        firsts.append(nights.add(13, commit=commit))
        assert nights.told() == []
        last = nights.add(13, 13, 13, commit=commit)
        assert nights.told() == []
    assert nights.measured == [(good, first) for first in firsts]
    nights.slow = {"c"}
    slow = nights.add(20, commit="c")
    assert (nights.told(), nights.measured[2:]) == (["opened"], [(last, slow)])


@pytest.mark.in_process
def test_a_branchs_incident_outlasts_a_plain_triage_and_ends_by_the_command_in_its_issue(project, github, nights):
    nights.slow = {"b"}
    nights.add(*[10] * 8)
    nights.add(15, commit="b", branch="feat")
    assert (nights.told("--where=branch=feat"), nights.told()) == (["opened"], [])
    nights.add(10)
    assert nights.told() == []
    project.invoke(*shlex.split(re.search(r"nightbench (check --accept.*)", github.ours()[0]["body"])[1])).expect(0)
    assert nights.told() == ["closed"]


@pytest.mark.in_process
def test_neither_a_lacking_run_nor_a_flag_closes_an_incident(project, nights):
    nights.slow = {"b"}
    nights.add(*[10] * 8)
    slow = project.results / nights.add(15, commit="b")
    assert nights.told() == ["opened"]
    assert (nights.told("--last=3"), nights.told("--min-change=60%")) == ([], [])
    slow.rename(project.folder / "unsent")
    assert nights.told() == []
    (project.folder / "unsent").rename(slow)
    nights.add(12, commit="b")  # better, but still reported
    assert (nights.told("--last=5"), nights.told()) == ([], [])


@pytest.mark.in_process
@pytest.mark.parametrize("how", ["mended", "muted", "excluded", "accepted", "replaced", "gone"])
def test_an_incident_of_a_noisy_series_is_closed_on_evidence(project, nights, how):
    nights.slow = {"b"}
    nights.add(10, 10.5, 9.5, 10.2, 9.7, 10.4, 9.6, 10)
    slow = nights.add(20, commit="b")
    assert nights.told() == ["opened"]
    if how == "mended":
        nights.add(10.6)
        assert words(checked(project, 0)) == ["inconclusive"]
    elif how == "muted":
        project.write("pyproject.toml", {"tool": {"nightbench": {"mute": ["s/a"]}}})
    elif how == "excluded":
        project.invoke("exclude", "--run", slow, "--why", "a test").expect(0)
    else:
        if how != "accepted":
            nights.add([case("b", 1) if how == "gone" else case("a", 20, params={"size": 2})])
            assert "closed" not in nights.told()
        project.invoke("check", "--accept").expect(0)
    assert set(nights.told()) == {"closed"}


@pytest.mark.in_process
@pytest.mark.parametrize("is_accepted", [True, False])
def test_a_slowdown_on_top_of_one_that_was_told_is_told_too(project, nights, is_accepted):
    nights.slow = {"b", "c"}
    nights.add(*[10] * 10)
    nights.add(11, commit="b")
    assert nights.told() == ["opened"]
    if is_accepted:
        project.invoke("check", "--accept").expect(0)
    nights.slow = {"c"}
    nights.add(33, commit="c")
    assert nights.told() == (["opened", "closed"] if is_accepted else ["opened"])


@pytest.mark.in_process
def test_a_failure_after_a_night_that_did_not_build_is_told(github, nights):
    nights.slow = {"b"}
    nights.add(*[10] * 10)
    failed = [case("a", 0, status="failed")]
    nights.add(failed, status="failed", error="no wheel", environment={"packages": {}})
    assert nights.told() == ["opened"]
    nights.add(failed, commit="b")
    assert nights.told() == ["opened", "closed"]
    assert [(issue["title"].split(":")[1], issue["state"]) for issue in github.ours()] == [
        (" not built", "closed"),
        (" failed", "open"),
    ]


@pytest.mark.in_process
def test_only_what_was_measured_is_dismissed(project, nights, monkeypatch):
    nights.add(*[[case(name, 10) for name in "abcd"]] * 10)
    nights.add([case(name, 13) for name in "abc"])
    monkeypatch.setattr(triage, "measure_again", lambda *_: pytest.fail("there is no budget"))
    assert len(project.invoke("triage", "--json").expect(9).json["incidents"][0]["series"]) == 4
    monkeypatch.setattr(triage, "measure_again", nights.measure_again)
    document = project.invoke("triage", "--budget=1h", "--json").expect(9).json
    [incident] = document["incidents"]
    assert (incident["kind"], len(incident["series"]), len(incident["measured"])) == ("missing", 1, 3)
    assert words(document) == ["inconclusive"] * 3 + ["missing"]


@pytest.mark.in_process
def test_an_acceptance_that_is_given_while_triage_measures_is_not_lost(project, nights, monkeypatch):
    def accept_meanwhile(*arguments):
        Project.invoke(project, "check", "--accept").expect(0, "Accepted: 1")
        return nights.measure_again(*arguments)

    nights.slow = {"b"}
    nights.add(*[10] * 8)
    nights.add(15, commit="b")
    monkeypatch.setattr(triage, "measure_again", accept_meanwhile)
    assert (nights.told(), nights.told()) == (["opened"], ["closed"])


@pytest.mark.in_process
def test_a_failure_is_closed_by_a_run_that_works(project, nights):
    nights.slow = {"b"}
    nights.add(*[10] * 8)
    broken = project.results / nights.add([case("a", 0, status="failed")], commit="b")
    assert nights.told() == ["opened"]
    broken.rename(project.folder / "unsent")
    assert nights.told() == []
    nights.add(10)
    assert nights.told() == ["closed"]
