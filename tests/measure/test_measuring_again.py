"""A stored run is repeated as it was, or not at all; `--skip-finished` skips only what cannot have changed."""

import json
import shutil
import sys

import pytest

from support.project import commit_all, git

pytestmark = pytest.mark.slow
HERE = ["--python", sys.executable]
SCRIPT = """
    import json, os, pathlib, sys
    sys.path.insert(0, "..")
    import cost
    with open("../calls.txt", "a") as calls:
        print(sys.executable, os.environ.get("CUDA_VISIBLE_DEVICES"), file=calls)
    pathlib.Path(sys.argv[1], "r.json").write_text(json.dumps({"latency_ms": cost.MS * float(sys.argv[2])}))
"""


@pytest.fixture
def suite(project):
    project.write("cost.py", "import sys; MS = 10")
    project.write(".gitignore", "calls.txt\ngenerated/\n__pycache__/\n")
    return project.script_suite("work", SCRIPT, ["{out}", "{n}"], results="*.json", params={"n": 1})


def night(project, *flags):
    return project.bench(*flags, "--json").expect(0).json


def latency(result):
    return next(verdict for verdict in result.json["verdicts"] if "latency" in verdict["metric"])


@pytest.mark.in_process
def test_each_stored_side_runs_its_own_commit_and_parameters(project, suite):
    commit_all(project.root)
    base = night(project, *suite, "--set", "n=3")
    project.write("cost.py", "MS = 20")
    commit_all(project.root)
    head = night(project, *suite, "--set", "n=3")
    project.write("cost.py", "MS = 999")
    found = latency(project.invoke("compare", "--base", base["id"], "--head", head["id"], *suite, "--json"))
    assert (found["base"], found["head"]) == pytest.approx((30, 60))
    found = latency(project.invoke("compare", "--base", base["id"], *HERE, "--json"))
    assert (found["base"], found["head"]) == pytest.approx((30, 2997))


@pytest.mark.in_process
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ("no git", "cost.py has changed"),
        ("untracked", "cost.py has changed"),
        ("ignored", "cost.py has changed"),
        ("dirty", "never committed"),
    ],
)
def test_code_that_no_commit_holds_is_not_passed_off_as_todays(project, suite, state, message):
    if state == "ignored":
        project.write(".gitignore", "cost.py\n")
    if state == "untracked":
        (project.root / "cost.py").unlink()
    if state != "no git":
        commit_all(project.root)
    project.write("cost.py", "MS = 11")
    base = night(project, *suite)
    project.write("cost.py", "MS = 222")
    head = ["--head", night(project, *suite)["id"], *suite]
    project.invoke("compare", "--base", base["id"], *head).expect(2, message)
    assert latency(project.invoke("compare", "--base", head[1], *head, "--json"))["base"] == 222


def test_confirm_uses_the_runs_interpreter_card_and_clock(project, gpus, suite):
    commit_all(project.root)
    first = night(project, *suite, "--gpus", 1, "--clock", 1275)
    for day in range(1, 7):
        copy = shutil.copytree(project.results / first["id"], project.results / f"2020010{day}-copy")
        dated = {"id": copy.name, "started": f"2020-01-0{day}T00:00:00.000+00:00"}
        (copy / "run.json").write_text(json.dumps(first | dated))
    project.write("cost.py", "MS = 20")
    commit_all(project.root)
    project.invoke("tune-gpu", "--gpus", 1, "--clock", 1275, "bench", *HERE, *suite).expect(0)
    project.invoke("check", "--confirm", "--where", "metric=latency*", "--budget", "60s").expect(9, "confirmed")
    machines = [run["machine"] for run in project.runs() if run.get("purpose")]
    assert [(one["gpus"][0]["index"], one["clock_policy"]) for one in machines] == [(1, "locked clock 1275 MHz")] * 2
    assert len(set((project.root / "calls.txt").read_text().splitlines())) == 1


@pytest.mark.in_process
@pytest.mark.parametrize("edited", ["helper.py", "generated/table.py", "generated/sizes.json", "../elsewhere/lib.py"])
def test_an_edit_that_git_does_not_see_is_measured(project, suite, edited):
    commit_all(project.root)
    project.env["PYTHONPATH"] = str(project.folder / "elsewhere")
    project.write(edited, "1")
    night(project, *suite, "--upload", "copy")
    assert night(project, *suite, "--skip-finished")["cases"][0]["status"] == "skipped"
    project.write(edited, "2")
    assert night(project, *suite, "--skip-finished")["cases"][0]["status"] == "ok"


@pytest.mark.in_process
def test_a_night_that_does_not_build_is_a_failed_run(project, index, suite):
    project.write("envspecs/broken.toml", 'torch = "torch==0.0.1"')
    project.invoke("bench", "--env", "broken", *suite, "--upload", "copy", "--upload", "hud#format=v3").expect(3)
    [run] = project.runs()
    assert (run["status"], run["environment"]["name"], run["cases"][0]["status"]) == ("failed", "broken", "failed")
    assert "torch" in run["error"]
    assert ((project.root / "copy" / run["id"]).exists(), (project.root / "hud").exists()) == (True, False)
    project.invoke("check").expect(9, "did not build")
    project.invoke("bench", "--resume", "latest").expect(2, "did not build")


@pytest.mark.in_process
def test_git_says_whether_a_detached_commit_is_on_the_default_branch(project):
    project.write("r.json", '{"score": 1}')
    first = commit_all(project.root)
    commit_all(project.root)

    def place():
        source = project.invoke("ingest", "--path", "r.json", "--json").expect(0).json["source"]
        return source["repo_id"], source["on_default_branch"]

    git(project.root, "checkout", "--detach", first)
    assert place() == (first, True)
    project.write("aside.txt", "")
    commit_all(project.root)
    assert place() == (first, False)


@pytest.mark.in_process
def test_a_parameter_in_another_letter_case_is_warned_of(project, suite):
    project.bench(*suite, "--set", "N=5", "--plan").expect(0, "--set N adds a new parameter", "Did you mean 'n'?")


@pytest.mark.in_process
def test_a_link_that_the_user_names_is_followed(project, suite):
    night(project, *suite)
    page = project.write("site/index.md", "old")
    (project.root / "report.md").symlink_to(page)
    project.invoke("report", "--out", "report.md").expect(0)
    assert ((project.root / "report.md").is_symlink(), "nightbench" in page.read_text()) == (True, True)


@pytest.mark.in_process
@pytest.mark.parametrize("tracked", [True, False])
def test_a_run_is_not_resumed_on_other_uncommitted_code(project, suite, tracked):
    if tracked:
        commit_all(project.root)
    project.write("cost.py", "MS = 11")
    run = night(project, *suite)
    run["status"] = run["cases"][0]["status"] = "interrupted"
    (project.results / run["id"] / "run.json").write_text(json.dumps(run))
    project.write("cost.py", "MS = 500")
    project.invoke("bench", "--resume", "latest").expect(3, "uncommitted changes" if tracked else "cost.py has changed")
    project.write("cost.py", "MS = 11")
    project.invoke("bench", "--resume", "latest").expect(0)


@pytest.mark.in_process
def test_a_renamed_default_branch_is_known_without_origins_head(project):
    project.write("r.json", '{"score": 1}')
    commit_all(project.root)
    git(project.root, "remote", "add", "origin", "https://host.test/acme/models")
    git(project.root, "branch", "feature")
    git(project.root, "branch", "--move", "main", "trunk")
    assert project.invoke("ingest", "--path", "r.json", "--json").expect(0).json["source"]["default_branch"] == "trunk"


@pytest.mark.in_process
def test_skip_finished_sees_the_shells_variables_and_a_file_that_a_parameter_names(project, suite):
    commit_all(project.root)
    flags = [*suite, f"--set=data={project.write('../data.bin', '1').resolve()}", "--skip-finished"]

    def status():
        return night(project, *flags)["cases"][0]["status"]

    assert status() == "ok"
    project.env |= {"GITHUB_RUN_ID": "2", "TERM_SESSION_ID": "2"}
    assert status() == "skipped"
    project.env["BATCH"] = "8"
    assert status() == "ok"
    for name in ("../data.bin", ".env"):
        project.write(name, "2")
        assert [status(), status()] == ["ok", "skipped"]
