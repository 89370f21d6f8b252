"""Nights on a pool of runners. Each case reports its committed cost times the night's load, and real pairs judge it."""

import re
import shlex
import tomllib

import pytest

from support.project import commit_all

pytestmark = [pytest.mark.in_process, pytest.mark.slow]
REPORT = """awk -v slow="$LOAD" '{print "{\\"time_ms\\": " $1 * slow "}"}' "$1.cost" > "$2/out.json\""""
LOADS = [1, 2.6, 1.3, 3.1, 1.1, 1.9, 1, 2.2, 1.5, 2.9, 1.2]


class Pool:
    def __init__(self, project, monkeypatch):
        self.project, self._monkeypatch, self.count, self.cpus, self.loads = project, monkeypatch, 0, "ABC", LOADS

    def cases(self, **costs):
        keys = {"results": "*.json", "matrix": {"name": list(costs)}, "metrics": {"wall time": {"better": "none"}}}
        self.project.write(
            "suites/s.toml", {"workload": "command", "run": ["sh", "report.sh", "{name}", "{out}"], **keys}
        )
        self.project.write("suites/report.sh", REPORT)
        return self.commit(**costs)

    def commit(self, **costs):
        for name, cost in costs.items():
            self.project.write(f"suites/{name}.cost", f"{cost}\n")
        return commit_all(self.project.root)

    def on(self, cpu):
        for module in ("machine.host", "investigate.sides", "investigate.confirming", "investigate.triage"):
            self._monkeypatch.setattr(f"nightbench.{module}.cpu_model", lambda: f"CPU {cpu}")

    def bench(self, *flags):
        self.project.env["LOAD"] = str(self.loads[self.count % len(self.loads)])
        self.on(self.cpus[self.count % len(self.cpus)])
        self.project.bench("--suite=s", *flags).expect(0)
        self.count += 1

    def triage(self, *flags, budget="10m"):
        self.on(self.cpus[self.count % len(self.cpus)])  # not the model that ran the benchmark
        line = ["triage", "--notify=github", f"--budget={budget}", "--fail-on=none", "--json", *flags]
        self.last = self.project.invoke(*line).expect(0).json
        return [message["event"] for message in self.last["notified"]]

    def night(self, **costs):
        if costs:
            self.sha = self.commit(**costs)
        self.bench()
        return self.triage()


@pytest.fixture
def pool(project, github, monkeypatch, few_pairs):
    import nightbench.investigate.triage  # noqa: F401

    monkeypatch.setattr("nightbench.notify.github_api._BETWEEN_WRITES_SECONDS", 0)
    return Pool(project, monkeypatch)


def test_a_slow_commit_is_one_issue_from_the_second_night_and_its_mend_closes_it(project, github, pool):
    pool.cases(a=10, b=10, c=10)
    assert (pool.night(), pool.last["pairs"]) == ([], [])
    pool.commit()
    slow = pool.commit(a=11, b=15)
    assert pool.night(c=10) == ["opened"]
    [issue] = github.ours()
    assert f"the commit {slow[:10]}" in issue["title"]
    assert f"https://github.com/acme/models/commit/{slow}" in issue["body"]
    assert re.findall(r"\+\d+\.\d%(?= \()", issue["body"]) == ["+50.0%", "+10.0%"]
    assert "with the same culprit" in issue["body"]
    again = project.invoke(
        *shlex.split(re.search(r"nightbench (compare .*)", issue["body"])[1]), "--json", "--budget=1m"
    )
    assert [round(verdict["ratio"], 2) for verdict in again.expect(9).json["verdicts"]] == [1.5]
    assert len(project.invoke("check", "--json").expect(9).json["incidents"]) == 1
    assert (pool.night(), pool.last["pairs"]) == ([], [])  # a quiet night mends nothing, and costs nothing
    assert (pool.night(b=10), issue["state"]) == ([], "open")
    assert (pool.night(a=10), issue["state"]) == (["closed"], "closed")
    assert f"/commit/{pool.sha}" in github.comments[-1]["body"]
    project.invoke("check").expect(0)


def test_small_steps_add_up_to_one_incident(github, pool):
    pool.cases(a=200)
    told = [pool.night(a=cost) for cost in (200, 203, 206, 209, 212, 215)]
    assert told == [[], [], ["opened"], [], ["updated"], []]
    [issue] = github.ours()
    assert ("+6.0%" in issue["title"], "/compare/" in issue["body"], "the commit" in issue["title"]) == (
        True,
        True,
        False,
    )
    assert pool.night(a=200) == ["closed"]


def test_a_step_at_the_margin_is_not_blamed_for_the_drift_before_it(github, pool):
    pool.cases(a=200)
    assert [pool.night(a=cost) for cost in (200, 203, 208)] == [[], [], ["opened"]]
    assert ("+4.0%" in github.ours()[0]["title"], "the commit" in github.ours()[0]["title"]) == (True, False)


def test_small_steps_of_one_night_are_not_blamed_on_one_commit(github, pool):
    pool.cases(a=200)
    pool.night()
    for cost in (203, 206, 209, 212):
        pool.commit(a=cost)
    assert pool.night(a=215) == ["opened"]
    assert ("several small steps" in github.ours()[0]["title"], "/compare/" in github.ours()[0]["body"]) == (True, True)


def test_what_the_budget_did_not_reach_is_reported_and_comes_first(pool):
    pool.cases(a=10, b=10)
    pool.night()
    pool.commit(b=12)
    pool.bench()
    assert (pool.triage(budget="0"), len(pool.last["not_judged"])) == ([], 2)
    pool.triage("--where=case=name=a")
    pool.commit(a=10)
    pool.bench()
    assert pool.triage() == ["opened"]
    assert [each["verdict"]["case"] for each in pool.last["pairs"]][:2] == ["name=b", "name=a"]
    assert pool.last["not_judged"] == []


def test_a_quiet_machine_pays_nothing_once_its_history_sees(project, pool):
    pool.cpus, pool.loads = "A", [1, 1.001, 0.999]
    pool.cases(a=10)
    for _ in range(5):
        pool.bench()
    assert pool.triage() == []
    assert (pool.night(a=10), pool.last["pairs"], pool.last["blind"]) == ([], [], [])
    assert not any(run.get("purpose") for run in project.runs())


@pytest.mark.parametrize("cpus", ["A", "AB"])
def test_a_runner_that_is_merely_slower_is_no_incident(pool, cpus):
    pool.cpus, pool.loads = cpus, [1, 1.5, 1.02, 1.01, 1, 1.02, 1, 1.01, 1, 1.02, 1, 1.01, 1.6]
    pool.cases(a=10)
    for _ in range(12):
        pool.bench()
    assert (pool.night(), len(pool.last["dismissed"])) == ([], 1)


def test_another_model_does_not_dismiss_what_a_quiet_machine_saw(pool):
    pool.cpus, pool.loads = "A", [1] * 8 + [1.5]
    pool.cases(a=10)
    for _ in range(9):
        pool.bench()
    pool.cpus = "B"
    assert pool.triage() == ["opened"]
    assert "another CPU model" in pool.last["incidents"][0]["not_done"][0]
    pool.cpus, pool.project.env["LOAD"] = "A", "1"
    assert pool.triage() == ["closed"]


def test_a_regression_that_each_model_of_a_quiet_pool_sees_is_one_incident(project, github, pool):
    pool.loads = [1, 1.3, 2]  # each model has a speed of its own
    pool.cases(a=10)
    for _ in range(18):
        pool.bench()
    assert [pool.night(a=12), pool.night(), pool.night(), pool.night()] == [["opened"], [], [], []]
    assert len(pool.last["incidents"][0]["series"]) == 3
    assert pool.night(a=10) == ["closed"]  # on another model than the one that saw it first
    project.invoke("check").expect(0)
    assert [pool.night(), pool.night(), len(github.ours())] == [[], [], 1]


def test_a_case_that_the_history_cannot_see_is_measured_on_the_guilty_build(pool):
    pool.cpus = "A"
    pool.cases(a=10, b=10)
    for number in range(16):
        if number == 9:
            pool.commit(a=900, b=14)
        pool.bench()
    assert pool.triage() == ["opened"]
    [incident] = pool.last["incidents"]
    assert ([round(verdict["ratio"], 2) for verdict in incident["on_culprit"]], len(incident["series"])) == ([1.4], 2)
    assert pool.night(a=900) == []


def test_a_count_that_rises_from_zero_is_found_and_mended(project, pool):
    pool.loads = [1]
    pool.cases(a=0)
    metrics = {"wall time": {"better": "none"}, "breaks": {"better": "lower"}}
    suite = tomllib.loads((project.root / "suites/s.toml").read_text())
    project.write("suites/s.toml", suite | {"metrics": metrics})
    project.write("suites/report.sh", REPORT.replace("time_ms", "breaks"))
    assert [pool.night(a=count) for count in (0, 2, 0)] == [[], ["opened"], ["closed"]]


def test_an_accepted_slowdown_is_the_new_level(project, github, pool):
    pool.cases(a=10)
    pool.night()
    assert pool.night(a=12) == ["opened"]
    project.invoke("check", "--accept", pool.last["incidents"][0]["id"]).expect(0)
    assert [pool.night(a=12), pool.night(a=14)] == [["closed"], ["opened"]]
    assert ("Accepted" in github.comments[0]["body"], "+16.7%" in github.ours()[1]["title"]) == (True, True)


def test_another_machine_of_the_matrix_is_not_judged_here(pool):
    pool.cpus = "AB"
    pool.cases(a=10)
    for costs in ({}, {"a": 12}):
        pool.commit(**costs)
        pool.bench("--machine=x86")
        pool.bench("--machine=arm")
    pool.triage()
    [left] = pool.last["not_judged"]
    assert ("the machine arm" in left["reason"], len(pool.last["incidents"])) == (True, 1)


def lose_commit(project, sha):
    """As a rebase does."""
    for record in project.results.glob("*/run.json"):
        record.write_text(record.read_text().replace(sha, sha[::-1]))


def test_an_older_build_stands_in_for_one_that_is_gone(project, pool):
    pool.cases(a=10)
    for _ in range(2):
        pool.night(a=10)
    lose_commit(project, pool.sha)
    assert (pool.night(a=15), pool.last["not_judged"]) == (["opened"], [])


def test_a_base_that_is_gone_is_reported_and_given_up_and_a_mend_still_closes(project, pool):
    first = pool.cases(a=10)
    assert [pool.night(), pool.night(a=13)] == [[], ["opened"]]
    for sha in (first, pool.sha):
        lose_commit(project, sha)
    for note in project.results.glob("incidents/*.json"):
        note.write_text(note.read_text().replace(first, first[::-1]))
    assert (pool.night(a=13), "no such commit" in pool.last["not_judged"][0]["reason"]) == ([], True)
    assert (pool.night(a=10), pool.night(), pool.last["not_judged"]) == (["closed"], [], [])


def test_neither_a_larger_min_change_nor_an_exclusion_ends_what_pairs_have_found(project, pool):
    pool.cases(a=10)
    assert [pool.night(), pool.night(a=13)] == [[], ["opened"]]
    project.invoke("exclude", "--run", pool.last["incidents"][0]["since"], "--why=a test").expect(0)
    pool.commit(a=11.5)
    pool.bench()
    assert [pool.triage("--min-change=20%"), pool.triage(), len(pool.last["incidents"])] == [[], [], 1]


def test_stacked_slowdowns_keep_their_figures_and_are_accepted_together(project, pool):
    pool.cases(a=10)
    assert [pool.night(a=cost) for cost in (10, 12, 18, 15)] == [[], ["opened"], ["opened"], []]
    assert [round(incident["worst"]["ratio"], 2) for incident in pool.last["incidents"]] == [1.5, 1.2]
    project.invoke("check", "--accept", pool.last["incidents"][0]["id"]).expect(0)
    assert pool.triage() == ["closed", "closed"]


@pytest.mark.parametrize("how", ["shards", "late"])
def test_one_commit_is_one_issue_also_across_runs_and_nights(github, pool, how):
    pool.cases(a=10, b=10)
    for costs in ({}, {"a": 12, "b": 15}):
        pool.commit(**costs)
        for flags in [["--shard=1/2"], ["--shard=2/2"]] if how == "shards" else [[]]:
            pool.bench(*flags)
        pool.triage(*(["--where=case=name=a"] if how == "late" else []))
    assert pool.night(a=12) == (["updated"] if how == "late" else [])
    [issue] = github.ours()
    assert "2 cases, up to +50.0%" in issue["title"]


def test_a_failure_on_a_models_first_night_is_traced_from_another_models_run(project, github, pool):
    pool.cases(a=10)
    pool.night()
    project.write("suites/report.sh", "exit 1")
    broken = pool.commit()
    pool.on("B")
    project.bench("--suite=s").expect(6)
    assert (pool.triage(), f"the commit {broken[:10]}" in github.ours()[0]["title"]) == (["opened"], True)
