"""`runs`, `exclude` and `prune`, on a folder, in a bucket and on a branch."""

import csv
import json
import shutil
from datetime import UTC, datetime

import pytest

from support.histories import case, store_nights, store_run
from support.project import commit_all, git

pytestmark = pytest.mark.in_process

REMOTE = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


@pytest.fixture(params=["folder", pytest.param("bucket", marks=REMOTE), pytest.param("branch", marks=REMOTE)])
def publish(request, project):
    """Makes what lies in `project.results` the history. It returns a function that reads the history's files."""

    def files_in(folder):
        paths = (path for path in folder.glob("2*/**/*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in paths}

    def to_bucket():
        bucket = request.getfixturevalue("bucket")
        for key, content in files_in(project.results).items():
            bucket.put(key, content)
        project.env["NIGHTBENCH_RESULTS"] = bucket.url
        return lambda: {key: bucket.read(key) for key in bucket.names() if key.startswith("2")}

    def to_branch():
        clone = project.results.rename(project.folder / "clone")
        commit_all(clone), commit_all(project.root)
        git(project.folder, "clone", "--bare", project.root, remote := project.folder / "remote.git")
        git(project.root, "remote", "add", "origin", "../remote.git")
        git(clone, "push", remote, "main:results")
        project.env["NIGHTBENCH_RESULTS"] = "git:results"
        return lambda: git(clone, "pull", remote, "results") and files_in(clone)

    return {"folder": lambda: lambda: files_in(project.results), "bucket": to_bucket, "branch": to_branch}[
        request.param
    ]


def test_an_excluded_run_counts_for_nobody_until_it_is_brought_back(project, publish):
    *_, slow = store_nights(project.results, [10] * 8 + [20])
    publish()
    project.invoke("exclude", "--run", "latest", "--why", "the fan had failed").expect(0, slow)
    shutil.rmtree(project.cache, ignore_errors=True)
    project.invoke("check").expect(0)
    project.invoke("runs").expect(0, "excluded: the fan had failed")
    project.invoke("exclude", "--run", slow, "--undo").expect(0, "counts again")
    project.invoke("check").expect(9)


def test_the_last_word_on_a_run_holds_within_one_second(project):
    store_nights(project.results, [10])
    for flags, why in ((["--why=a"], "a"), (["--why=b"], "b"), (["--undo"], None), (["--why=c"], "c")):
        project.invoke("exclude", "--run=latest", *flags).expect(0)
        assert project.invoke("runs", "--json").json["runs"][0]["excluded"] == why


def test_prune_removes_the_bulk_of_old_runs_and_nothing_else(project, publish):
    cases = [case("a", [1.5, 2.5], telemetry={"gpus": [{"sm_mhz": [1410]}]}, flags={"throttled": "hot"})]
    old = store_run(project.results, 0, cases, started="2020-01-01T00:00:00+00:00")
    new = store_run(project.results, 1, cases, started=datetime.now(UTC).isoformat())
    bulk = ["setup.log", "cases/a/log.txt", "cases/a/out/trace.json", "cases/a/out/host.pt.trace.json.gz"]
    kept = ["lock", "cases/a/evidence.json.gz", "cases/a/out/times.csv", "cases/a/out/raytrace.json"]
    for name in (f"{run}/{file}" for run in (old, new) for file in (*bulk, *kept)):
        project.write(f"benchmark-results/{name}", name)
    before = (read := publish())()
    project.invoke("prune", "--older-than", "180d", "--plan").expect(0, "4 logs and traces", old)
    assert read() == before
    assert project.invoke("prune", "--older-than", "180d", "--json").expect(0).json["runs"] == [old]
    after = read()
    assert before.keys() - after.keys() == {f"{old}/{file}" for file in bulk}
    assert [name for name in after if after[name] != before[name]] == [f"{old}/run.json"]
    assert json.loads(after[f"{old}/run.json"])["cases"] == [case("a", [1.5, 2.5], flags={"throttled": "hot"})]
    assert project.invoke("prune", "--older-than", "180d", "--json").expect(0).json["runs"] == []


def test_prune_follows_no_link_out_of_a_run(project):
    folder = project.results / store_run(project.results, 0, [], started="2020-01-01T00:00:00+00:00")
    log = project.write("mine/train.log", "mine")
    (folder / "out").symlink_to(log.parent)
    (folder / "linked.log").symlink_to(log)
    project.invoke("prune", "--older-than=1d").expect(0, "1 logs")
    assert log.read_text() == "mine"


def test_the_table_has_every_sample_and_users_text_stays_text(project, publish):
    cases = [case("=1+1", [1.5, -2e-9], params={"n": 1}), case('é,"\n', 3, status="oom", params={"n": 2})]
    name = store_run(project.results, 0, cases, branch="@home")
    publish()
    project.invoke("runs", "--out", "values.csv").expect(0, "3 rows")
    with (project.root / "values.csv").open(newline="", encoding="utf-8") as file:
        rows = [[row[key] for key in ("run", "branch", "case", "status", "value")] for row in csv.DictReader(file)]
    assert rows == [
        [name, "'@home", "'=1+1", "ok", "1.5"],
        [name, "'@home", "'=1+1", "ok", "-2e-09"],
        [name, "'@home", 'é,"\n', "oom", ""],
    ]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [(["gpu=H*"], [1]), (["gpu=H*", "gpu=A*"], [0, 1]), (["gpu=H*", "n=1"], []), (["case=a", "metric=t*"], [0])],
)
def test_where_chooses_runs_by_their_own_facts_and_their_cases(project, rules, expected):
    names = [
        store_run(project.results, 0, [case("a", 1, params={"n": 1})]),
        store_run(project.results, 1, [case("b", 1, params={"n": 2})], gpu="H100"),
    ]
    found = project.invoke("runs", "--json", *(f"--where={rule}" for rule in rules)).expect(0).json["runs"]
    assert [run["id"] for run in found] == [names[number] for number in expected]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["runs", "--where=brnch=main"], "'branch'"),
        (["runs", "--out=values.xlsx"], "FILE.csv"),
        (["exclude", "--run=latest"], "needs --why"),
        (["exclude", "--run=nothing", "--why=x"], "there is no run 'nothing'"),
        (["prune"], "needs --older-than"),
        (["prune", "--older-than=180"], "such as 180d"),
        (["prune", "--older-than=6m"], "such as 180d"),
    ],
)
def test_bad_flags_are_named(project, words, message):
    store_nights(project.results, [10])
    project.invoke(*words).expect(2, message)
