"""A comparison that runs short of time, and one that goes on. A shell script reports the costs, so no clock is read."""

import os
import shlex
import signal

import pytest

from nightbench.measure import rounds
from support.project import commit_all, wait_until
from support.quick_sides import bare_python

REPORT = """
    read time memory < ../costs
    echo "{\\"time_ms\\": $time, \\"memory_mb\\": $memory}" > "$1/out.json"
    echo "cache $TORCHINDUCTOR_CACHE_DIR"
"""
in_process = pytest.mark.in_process


def change(project, before, after, **keys):
    """Commits the first costs, and leaves the second in the working tree."""
    project.write("suites/cost.sh", REPORT)
    suite = {"workload": "command", "run": ["sh", "cost.sh", "{out}"], "results": "*.json"}
    project.write("suites/cost.toml", suite | {"metrics": {"wall time": {"better": "none"}}} | keys)
    project.write("costs", f"{before}\n")
    commit_all(project.root)
    project.write("costs", f"{after}\n")
    return ["compare", "--python", bare_python(project), "--base=git:HEAD", "--suite=cost", "--json"]


def words(result):
    return [verdict["verdict"] for verdict in result.json["verdicts"]]


def pair_counts(project):
    return [len(run["cases"]) for run in project.runs()]


@pytest.mark.slow
@in_process
@pytest.mark.parametrize(
    ("after", "verdicts", "count"),
    [
        ("22 100", ["regressed", "same"], 3),
        ("22 110", ["regressed"] * 2, 3),
        ("10 300", ["same", "regressed"], 9),
    ],
)
def test_a_large_slowdown_needs_three_pairs_and_stops_no_other_metric(project, after, verdicts, count):
    result = project.invoke(*change(project, "10 100", after), "--budget=5m").expect(9, "one after the other")
    assert (words(result), pair_counts(project)) == (verdicts, [pytest.approx(count, rel=0.3)] * 2)


@pytest.mark.slow
@in_process
def test_an_undecided_slowdown_is_loud_and_resuming_settles_it(project, monkeypatch):
    flags = [*change(project, "10 100", "11 300"), "--metric=time*", "--min-change=4%"]
    project.write("suites/cost.toml", "params = { size = 2 }\n" + (project.root / "suites/cost.toml").read_text())
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "MOST_PAIRS", 4)
        first = project.invoke(*flags, "--budget=5m").expect(0)
    assert "warning: undecided: cost (time_ms) looks 10.0% worse, and about" in first.stderr
    assert f"compare --resume {first.json['head']}" in first.stderr

    project.write("costs", "10 100\n")
    project.invoke("compare", "--resume", first.json["head"]).expect(2, "never committed")
    project.write("costs", "11 300\n")
    second = project.invoke("compare", "--resume", first.json["base"], "--budget=5m", "--json").expect(9)
    assert (words(second), second.json["head"], project.leftovers()) == (["regressed"], first.json["head"], [])
    for run in project.runs():
        assert [case["pair"] for case in run["cases"]] == list(range(8))
        assert (run["status"], run["request"]["judged"]["min_change"]) == ("ok", 0.04)


@pytest.mark.slow
@in_process
def test_the_suggested_command_resumes_it_and_keeps_its_comment(project, github, monkeypatch, few_pairs):
    project.env["GITHUB_EVENT_PATH"] = str(project.write("../event.json", '{"pull_request": {"number": 7}}'))
    flags = [*change(project, "10 1", "11 1"), "--metric=time*", "--only=cost", "--results=../other runs"]
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "MOST_PAIRS", 2)
        first = project.invoke(*flags, "--budget=5m", "--notify=github").expect(0)
    suggested = first.stderr.partition("add pairs with `")[2].partition("`")[0]
    project.invoke(*shlex.split(suggested), "--budget=5m", "--notify=github").expect(9)
    assert ["regressed" in comment["body"] for comment in github.comments] == [True]


def test_ctrl_c_names_the_command_that_finishes_the_comparison(project):
    hold, flags = project.folder / "hold", change(project, "10 100", "22 100")
    project.env["HOLD"] = str(hold)
    project.write("suites/cost.sh", f'{REPORT}    mkdir "$HOLD" && sleep 600\n    true')
    process = project.start("nightbench", *flags)
    wait_until(hold.exists)
    process.send_signal(signal.SIGINT)
    suggested = project.finish(process).expect(130).stderr.partition("Finish it with `")[2].partition("`")[0]
    assert words(project.invoke(*shlex.split(suggested), "--json").expect(9)) == ["regressed", "same"]
    assert [run["status"] for run in project.runs()] == ["ok", "ok"]


@pytest.mark.slow
@in_process
def test_an_advantage_of_going_first_is_no_slowdown(project, monkeypatch):
    flags = change(project, "0 1", "0 1")
    project.env["TURN"] = str(project.write("turn", "10"))
    script = 'time=$(cat "$TURN"); echo $((40 - time)) > "$TURN"; echo "{\\"time_ms\\": $time}" > "$1/out.json"'
    project.write("suites/cost.sh", script)
    commit_all(project.root)
    monkeypatch.setattr(rounds, "MOST_PAIRS", 4)
    monkeypatch.setattr("random.SystemRandom.sample", lambda *_: [0, 1])
    assert words(project.invoke(*flags, "--budget=5m", "--fail-on=none").expect(0)) == ["inconclusive"]


@pytest.mark.slow
@in_process
def test_only_a_comparison_can_be_resumed(project):
    change(project, "1 1", "1 1")
    run = project.bench("--suite=cost", "--json").expect(0).json
    project.invoke("compare", "--resume", run["id"]).expect(2, "not one of the two sides")
    project.invoke("compare", "--resume", run["id"], "--suite=cost").expect(2, "takes no --suite")


def test_each_process_on_a_gpu_autotunes_anew(project, gpus):
    project.invoke(*change(project, "10 100", "22 100"), "--budget=5m").expect(9)
    logs = [project.log_of(run, index) for run in project.runs() for index in range(3)]
    assert (len({log.splitlines()[-1] for log in logs}), project.leftovers()) == (6, [])


@pytest.mark.slow
@in_process
@pytest.mark.parametrize(
    "line", ['ln "$OWN/notes" "$1/notes"', 'rmdir "$1"; ln -s "$OWN" "$1"', 'ln -s "$OWN" "$1/own"']
)
def test_tidying_changes_no_file_outside_the_run(project, line):
    notes = project.write("own/notes", "it is correct-horse-battery")
    project.env |= {"SERVICE_TOKEN": "correct-horse-battery", "OWN": str(notes.parent)}
    project.write("suites/link.sh", line)
    project.write("suites/link.toml", {"workload": "command", "run": ["sh", "link.sh", "{out}"]})
    project.bench("--suite=link").expect(0)
    assert (notes.read_text(), notes.stat().st_nlink) == ("it is correct-horse-battery", 1)
    for copy in (os.path.join(folder, "notes") for folder, _, names in os.walk(project.results) if "notes" in names):
        with open(copy) as file:
            assert file.read() == "it is " + "*" * 21
