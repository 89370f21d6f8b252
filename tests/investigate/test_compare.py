"""`compare`, `bisect` and `check --confirm` through real processes. The cases report a cost, so no clock is read."""

import json
import shutil
import signal
from datetime import datetime, timedelta

import pytest

from support.channels import CHANNEL, bench, write_spec
from support.histories import case, store_run
from support.project import commit_all, git, wait_until
from support.quick_sides import bare_python
from support.wheels import TINY_TORCH, add_wheel, day, nightly, write_project

REPORT = """
    import os, sys
    {imports}
    assert COST, "it broke"
    noise = 1 + (os.urandom(1)[0] - 128) / 50_000
    with open(sys.argv[1] + "/out.json", "w") as out:
        out.write('{{"time_ms": %s}}' % (COST * float(sys.argv[2]) * noise))
"""


def cost_suite(project, imports, scale=1, wall_time=None):
    project.env["NIGHTBENCH_BUDGET"] = "5m"
    keys = {"results": "*.json", "params": {"scale": scale}, "metrics": {"wall time": wall_time or {"better": "none"}}}
    return project.script_suite("cost", REPORT.format(imports=imports), ["{out}", "{scale}"], **keys)


def add_nightly(index, days_ago, cost, requires=()):
    version = nightly("2.15.0", days_ago)
    code = TINY_TORCH.format(version=version).replace("c0ffee", f"{days_ago:040x}") + f"COST = {cost}\n"
    add_wheel(index.folder / "whl/nightly/cpu", "torch", version, requires, code=code)


@pytest.fixture
def nightlies(project):
    write_spec(project, torch=f"--pre torch --index-url {CHANNEL}", suites=["cost"], max_age_days=99)
    cost_suite(project, "from torch import COST")


def main_verdict(result, code):
    return result.expect(code).json["verdicts"][0]


@pytest.mark.slow
@pytest.mark.in_process
def test_two_commits_with_the_same_packages_share_one_installation(project, index, nightlies, few_pairs):
    add_nightly(index, 0, 10)
    for cost in (10, 20):
        cost_suite(project, "import torch; from amount import COST")
        project.write("suites/amount.py", f"COST = {cost}")
        commit_all(project.root)
    verdict = main_verdict(project.invoke("compare", "--env=nightly-cpu", "--base=git:HEAD~1", "--json"), 9)
    assert (round(verdict["ratio"], 1), len(list(project.cache.glob("envs/nightly-*")))) == (2, 1)


@pytest.mark.slow
@pytest.mark.in_process
def test_two_dates_are_measured_in_random_pairs_until_clear(project, index, nightlies):
    cost_suite(project, "from torch import COST", wall_time={"min_change": 0.9})
    for days_ago, cost in ((2, 10), (1, 10), (0, 11)):
        add_nightly(index, days_ago, cost)
    flags = ["compare", "--env=nightly-cpu", f"--base=date:{day(2)}", "--json"]
    project.invoke(*flags, "--plan").expect(0, nightly("2.15.0", 2), nightly("2.15.0", 0))
    verdict = main_verdict(project.invoke(*flags, f"--head=date:{day(0)}"), 9)
    assert (verdict["verdict"], verdict["metric"], verdict["ratio"]) == (
        "regressed",
        "time_ms",
        pytest.approx(1.1, abs=0.01),
    )
    assert 1 < verdict["interval"][0] < verdict["ratio"] < verdict["interval"][1]
    assert verdict["packages"] == {"torch": [nightly("2.15.0", 2), nightly("2.15.0", 0)]}
    base, head = project.runs()
    assert 6 <= len(base["cases"]) == len(head["cases"]) <= 12
    assert main_verdict(project.invoke("compare", "--base", base["id"], "--head", head["id"], "--json"), 9) == verdict
    assert main_verdict(project.invoke(*flags, f"--head=date:{day(1)}"), 0)["verdict"] == "same"
    assert main_verdict(project.invoke(*flags, "--budget=0", "--metric=time_ms"), 0)["reason"].endswith("in 1 pair")
    runs = project.runs()
    firsts = {
        a["started"] < b["started"]
        for one, other in zip(runs[::2], runs[1::2], strict=True)
        for a, b in zip(one["cases"], other["cases"], strict=True)
    }
    assert firsts == {True, False}
    project.invoke("check").expect(2, "no run in", "makes a history")
    assert not project.leftovers()


@pytest.mark.slow
@pytest.mark.in_process
def test_git_refs_run_the_heads_suite_on_each_sides_code_and_leave_the_repository_alone(project, few_pairs):
    project.write("lib.py", "COST = 10")
    commit_all(project.root)
    git(project.root, "switch", "-c", "feature")
    project.write("lib.py", "COST = 5")
    suite = cost_suite(project, "sys.path.insert(0, '..'); from lib import COST", scale=3)
    commit_all(project.root)
    project.write("lib.py", "COST = 0")
    flags = ["compare", "--python", bare_python(project), "--base=git:main", *suite, "--json"]
    verdict = main_verdict(project.invoke(*flags, "--head=git:feature"), 0)
    assert (verdict["verdict"], round(verdict["base"]), round(verdict["head"])) == ("improved", 30, 15)
    assert [run["source"]["sha"] for run in project.runs()] == git(project.root, "rev-parse", "main", "feature").split()
    assert main_verdict(project.invoke(*flags), 9)["verdict"] == "failed"
    assert (len(git(project.root, "worktree", "list").splitlines()), project.leftovers()) == (1, [])
    project.invoke(*flags, "--head=git:gone").expect(2, "no such commit")


@pytest.mark.slow
@pytest.mark.in_process
def test_a_commit_is_built_from_its_own_code_in_a_reused_environment(project, index):
    write_project(project, code="COST = 10")
    add_wheel(index.folder / "simple", "torch", "2.13.0")
    write_spec(project, "own", torch="torch", install=["."], suites=["cost"])
    cost_suite(project, "from mine import COST")
    for before, now in ((10, 20), (20, 40)):
        commit_all(project.root)
        project.write("source.txt", f"COST = {now}")
        verdict = main_verdict(project.invoke("compare", "--env=own", "--base=git:HEAD", "--budget=0", "--json"), 9)
        assert (round(verdict["base"]), round(verdict["head"])) == (before, now)
    assert len(list(project.cache.glob("envs/own-*"))) == 2


@pytest.mark.slow
@pytest.mark.in_process
def test_a_commit_borrows_the_specs_uncommitted_files(project, index):
    project.write(".gitignore", "dist\nsite.sh")
    project.write("site.sh", "export COST=7")
    wheel = add_wheel(project.root / "dist", "torch", "2.16.0")
    write_spec(project, "own", torch=str(wheel.relative_to(project.root)), activate="site.sh", suites=["cost"])
    cost_suite(project, "import os; COST = int(os.environ['COST'])")
    commit_all(project.root)
    verdict = main_verdict(project.invoke("compare", "--env=own", "--base=git:HEAD", "--budget=0", "--json"), 0)
    assert (round(verdict["base"]), wheel.exists(), project.leftovers()) == (7, True, [])


@pytest.mark.slow
@pytest.mark.in_process
def test_pythonpath_is_pointed_at_each_sides_own_folder(project):
    project.write("deep/er/lib.py", "COST = 10")
    suite = cost_suite(project, "from lib import COST")
    commit_all(project.root)
    project.write("deep/er/lib.py", "COST = 20")
    flags = ["compare", "--python", bare_python(project), "--base=git:HEAD", *suite, "--budget=0", "--json"]
    project.env["PYTHONPATH"] = str(project.root / "deep/er")
    assert main_verdict(project.invoke(*flags), 9)["ratio"] == pytest.approx(2, abs=0.1)


@pytest.mark.in_process
def test_stored_runs_allow_for_noise_and_other_hardware_is_not_comparable(project):
    base = store_run(project.results, 0, [case(name, [10, 10.01]) for name in ("near", "far", "gone", "old", "hot")])
    cases = [
        case("near", [10.5, 10.51]),
        case("far", 20),
        case("old", 20, workload_version=2),
        case("hot", 20, flags={"throttled": "x"}),
    ]
    head, other = store_run(project.results, 1, cases), store_run(project.results, 2, cases, gpu="T4")
    verdicts = project.invoke("compare", "--base", base, "--head", head, "--json").expect(9).json["verdicts"]
    assert [v["verdict"] for v in verdicts] == ["inconclusive", "regressed", "missing", "inconclusive", "inconclusive"]
    assert ("not comparable" in verdicts[3]["reason"], verdicts[4]["flags"]) == (True, {"throttled": "x"})
    project.invoke("compare", "--base", head, "--head", other).expect(6, "not comparable: the hardware is A100")


@pytest.mark.slow
@pytest.mark.in_process
def test_a_swap_ends_with_the_comparison(project, index, nightlies, few_pairs):
    add_nightly(index, 0, 1)
    for version, cost in (("1.0", 10), ("2.0", 12)):
        add_wheel(index.folder / "simple", "triton", version, code=f"COST = {cost}")
    cost_suite(project, "from triton import COST")
    keys = {"install": ["triton==1.0"], "swap": {"install": "triton"}, "suites": ["cost"]}
    write_spec(project, "triton", torch=f"--pre torch --index-url {CHANNEL}", **keys)
    result = bench(project, "--upload=out#format=v3", session="bench-triton").expect(
        9, "regressed", "triton 1.0 -> 2.0"
    )
    assert result.json[1]["verdicts"][0]["ratio"] == pytest.approx(1.2, abs=0.01)
    assert [len(json.loads(path.read_text())) for path in project.root.glob("out/*")] == [2, 2]
    first = project.invoke("compare", "--env=triton", "--budget=0", "--fail-on=none", "--json").expect(0).json
    assert main_verdict(project.invoke("compare", "--resume", first["head"], "--json"), 9)["verdict"] == "regressed"


@pytest.mark.slow
@pytest.mark.in_process
def test_bisect_finds_a_slowdown_among_30_nightlies_and_resumes(project, index, nightlies, few_pairs):
    for days_ago in set(range(30)) - {14, 20}:
        add_nightly(index, days_ago, 20 if days_ago <= 18 else 10, ["not-on-any-index"] * (days_ago in (15, 22)))
    for days_ago, on_main in ((19, "a"), (18, "b")):
        commit = index.folder / f"repos/pytorch/pytorch/git/commits/{days_ago:040x}"
        commit.parent.mkdir(parents=True, exist_ok=True)
        commit.write_text(json.dumps({"message": f"{day(days_ago)} nightly release ({on_main * 40})"}))
    project.env["NIGHTBENCH_GITHUB_API"] = index.url
    flags = ["bisect", "--env=nightly-cpu", f"--good={day(29)}", f"--bad={day(0)}", "--json"]
    first = project.start("invoke", *flags)
    wait_until(lambda: list(project.results.glob(".bisections/*.json")), 120)
    first.send_signal(signal.SIGINT)
    project.finish(first).expect(130)
    found = project.invoke(*flags).expect(0, "going on from", f"First bad: date:{day(18)}").json
    assert found["packages"] == {"torch": [nightly("2.15.0", 19), nightly("2.15.0", 18)]}
    assert found["commits"]["url"].endswith(f"pytorch/compare/{'a' * 40}...{'b' * 40}")
    assert len(list(project.cache.glob("envs/nightly-*"))) <= len(found["steps"]) <= 2 + 7
    assert "skipped" in {step["mark"] for step in found["steps"]}


@pytest.mark.slow
@pytest.mark.in_process
def test_bisect_finds_the_commit_that_broke_a_case(project, few_pairs):
    suite, commits = cost_suite(project, "sys.path.insert(0, '..'); from lib import COST"), []
    for cost in (10, 10, 10, 0, 0, 0):
        project.write("lib.py", f"COST = {cost}")
        commits.append(commit_all(project.root))
    flags = ["bisect", "--python", bare_python(project), f"--good=git:{commits[0]}", *suite]
    project.invoke(*flags, "--bad=git:HEAD").expect(0, f"First bad: git:{commits[3]}")
    project.invoke(*flags, f"--bad=git:{commits[2]}").expect(6, "is not worse than")


@pytest.mark.slow
@pytest.mark.in_process
def test_confirm_rebuilds_from_the_locks_and_clears_a_false_suspicion(project, index, nightlies, few_pairs):
    project.env["NIGHTBENCH_FAIL_ON"] = "regressed"
    cost_suite(project, "import os, torch; COST = torch.COST * float(os.environ.get('BAD_NIGHT', 1))")

    def night(days_ago, cost):
        add_nightly(index, days_ago, cost)
        project.invoke("bench", "--env=nightly-cpu").expect(0)

    night(3, 10)
    [run] = project.runs()
    for hours in range(1, 7):  # earlier runs like it
        started = datetime.fromisoformat(run["started"]) - timedelta(hours=hours)
        name = f"{started:%Y%m%dT%H%M%SZ}-earlier"
        copy = shutil.copytree(project.results / run["id"], project.results / name)
        (copy / "run.json").write_text(json.dumps(run | {"id": name, "group": name, "started": started.isoformat()}))
    project.env["BAD_NIGHT"] = "1.3"
    night(2, 10)
    del project.env["BAD_NIGHT"]
    flags = ["check", "--where=metric=time_ms", "--json"]
    assert main_verdict(project.invoke(*flags), 9)["verdict"] == "regressed"
    assert main_verdict(project.invoke(*flags, "--confirm"), 0)["reason"].startswith("not confirmed")
    night(1, 13)
    assert main_verdict(project.invoke(*flags, "--confirm"), 9)["reason"].startswith("confirmed")
