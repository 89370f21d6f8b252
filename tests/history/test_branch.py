"""A history on a branch of a real bare repository."""

import json
import re
import shlex
import shutil
from types import SimpleNamespace

import pytest

from nightbench.stores.branch import BranchStore
from support.git_server import GitServer
from support.histories import case, store_nights, store_run
from support.project import commit_all, git

pytestmark = [pytest.mark.in_process, pytest.mark.slow]

SCRIPT = """
    import pathlib, sys
    print("chatter")
    pathlib.Path(sys.argv[1], "out.json").write_text('{"latency_ms": 2.5}')
    pathlib.Path(sys.argv[1], "trace.json").write_text("[]")
"""


@pytest.fixture
def remote(project, monkeypatch):
    """The project is a shallow clone of it, and git knows no user. A refused push is repeated without a pause."""
    monkeypatch.setattr("nightbench.stores.branch.random", SimpleNamespace(uniform=lambda low, high: low))
    project.script_suite("mine", SCRIPT, ["{out}"], results="out.json")
    commit_all(project.root)
    git(project.folder, "clone", "--bare", project.root, remote := project.folder / "remote.git")
    git(remote, "config", "uploadpack.allowFilter", "true")
    shutil.rmtree(project.root)
    git(project.folder, "clone", "--depth=1", remote.as_uri(), project.root)
    project.env |= {"NIGHTBENCH_RESULTS": "git:results", "GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
    return remote


def on_branch(remote):
    return git(remote, "ls-tree", "-r", "--name-only", "results").splitlines()


def upload(project, night=0, **keys):
    name = store_run(project.folder / "made", night, [case("a", 1.0, **keys)])
    return name, project.invoke("upload", "--run", project.folder / "made" / name, "--to", "git:results")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("filters", ["true", "false"])
def test_a_run_reaches_the_branch_without_its_bulk_and_the_clone_is_untouched(project, remote, filters):
    git(remote, "config", "uploadpack.allowFilter", filters)
    before = snapshot(project.root)
    run = project.bench("--suite", "mine", "--json").expect(0).json
    assert snapshot(project.root) == before
    assert [key for key in on_branch(remote) if "evidence" not in key] == [f"{run['id']}/lock", f"{run['id']}/run.json"]
    shutil.rmtree(project.cache)
    project.invoke("upload", "--run", "latest", "--to", project.folder / "copy").expect(0)
    assert json.loads((project.folder / "copy" / run["id"] / "run.json").read_text()) == run


def test_a_large_record_leaves_its_telemetry_behind(project, remote):
    name, result = upload(project, telemetry={"gpus": [{"sm_mhz": [1410] * 300_000}]}, flags={"hot": "yes"})
    result.expect(0)
    assert json.loads(git(remote, "show", f"results:{name}/run.json"))["cases"] == [
        case("a", 1.0, flags={"hot": "yes"})
    ]


def test_a_push_that_is_overtaken_keeps_the_other_jobs_run(project, remote, monkeypatch):
    git(remote, "config", "receive.denyNonFastForwards", "true")
    first, _ = upload(project)
    git(project.folder, "clone", "--branch=results", remote, other := project.folder / "other")
    rivals, push = [], BranchStore._push

    def overtaken(store):
        if len(rivals) < 3:
            rivals.append(store_run(other, 10 + len(rivals), [case("a", 1.0)]))
            commit_all(other)
            git(other, "push")
        push(store)

    monkeypatch.setattr(BranchStore, "_push", overtaken)
    second, result = upload(project, 1)
    result.expect(0)
    assert on_branch(remote) == [f"{name}/run.json" for name in (first, second, *rivals)]


def test_a_refused_push_names_the_reason_and_loses_nothing(project, remote):
    (hook := remote / "hooks/pre-receive").write_text("#!/bin/sh\necho the branch is protected; exit 1")
    hook.chmod(0o755)
    result = project.bench("--suite", "mine", "--json").expect(7, "the branch is protected", "The run is safe")
    project.invoke("check").expect(0)
    hook.unlink()
    project.invoke("upload", "--to", "git:results").expect(0)
    assert f"{result.json['id']}/run.json" in on_branch(remote)


def test_acceptances_are_shared_and_a_deleted_run_leaves_the_history(project, remote):
    git(project.folder, "init", "--initial-branch=results", other := project.folder / "other")
    *_, slow = store_nights(other, [10] * 8 + [20])
    commit_all(other)
    git(other, "push", remote, "results")
    project.invoke("check").expect(9)
    project.invoke("check", "--accept").expect(0)
    shutil.rmtree(project.cache)
    project.invoke("check").expect(0)
    project.invoke("upload", "--run", slow, "--to", project.folder / "copy").expect(0)
    git(other, "pull", remote, "results")
    git(other, "rm", "-r", slow, "accepted")
    commit_all(other)
    git(other, "push", remote, "results")
    assert [verdict["verdict"] for verdict in project.invoke("check", "--json").expect(0).json["verdicts"]] == ["same"]
    assert not list(project.cache.glob("results/*/accepted/*"))


@pytest.mark.parametrize("loss", ["deleted", "pushed back"])
def test_a_branch_that_has_lost_runs_gets_them_back_from_the_mirror(project, remote, loss):
    git(project.folder, "init", "--initial-branch=results", other := project.folder / "other")
    store_nights(other, [10] * 3)
    early = commit_all(other)
    store_nights(other, [10] * 5 + [20], 3)
    commit_all(other)
    git(other, "push", remote, "results")
    project.invoke("check", "--accept").expect(0, "Accepted: 1")
    before = [key for key in on_branch(remote) if not key.startswith(".index")]
    git(remote, "update-ref", *(["-d", "refs/heads/results"] if loss == "deleted" else ["refs/heads/results", early]))
    for _ in range(2):
        said = project.invoke("runs").expect(0, f"lacks {9 if loss == 'deleted' else 6} runs", "only on this machine")
    project.invoke(*shlex.split(re.search("`nightbench (upload.*?)`", said.output)[1])).expect(0)
    assert [key for key in on_branch(remote) if not key.startswith(".index")] == before
    assert "lacks" not in project.invoke("check").expect(0, "1 same").output


@pytest.mark.parametrize("write", ["bench", "accept"])
def test_what_was_not_sent_goes_with_the_next_write(project, remote, write):
    (hook := remote / "hooks/pre-receive").write_text("#!/bin/sh\nexit 1")
    hook.chmod(0o755)
    unsent = [project.bench("--suite", "mine", "--json").expect(7).json["id"] for _ in range(2)]
    project.invoke("exclude", "--run", unsent[0], "--why", "the fan had failed").expect(7)
    hook.unlink()
    (project.bench("--suite", "mine") if write == "bench" else project.invoke("check", "--accept")).expect(0)
    shutil.rmtree(project.cache)
    runs = project.invoke("runs", "--json").expect(0).json["runs"]
    assert {run["id"]: run["excluded"] for run in runs[:2]} == {unsent[0]: "the fan had failed", unsent[1]: None}


@pytest.mark.parametrize(
    ("branch", "message"), [("main", "holds the project's code"), ("a..b", "allows no branch"), ("", "names no branch")]
)
def test_a_branch_that_cannot_hold_results_is_refused(project, remote, branch, message):
    project.bench("--suite", "mine", "--results", f"git:{branch}").expect(2, message)


@pytest.mark.parametrize(
    ("names", "code"),
    [
        (["README.md", "src/model.cu"], 2),
        (["pkg/pyproject.toml", "20250101T0000-old/run.json"], 2),
        (["README.md", ".gitignore", "nightly-smaller-is-better.json"], 0),
        (["index.html", "20250101T0000-old/run.json"], 0),
    ],
)
def test_an_existing_branch_is_written_to_only_if_it_is_for_results(project, remote, names, code):
    for name in names:
        project.write(f"../other/{name}", "{}")
    tip = commit_all(other := project.folder / "other")
    git(other, "push", remote, "main:results")
    upload(project)[1].expect(code, *["holds the project's code"] * bool(code))
    assert (git(remote, "rev-parse", "results") == tip) == bool(code)


def test_a_project_without_a_remote_is_told_so(project):
    project.invoke("check", "--results", "git:results").expect(2, "needs a git repository")
    commit_all(project.root)
    project.invoke("check", "--results", "git:results").expect(2, "has no such remote")


@pytest.mark.parametrize("source", ["token", "checkout", "both"])
def test_the_credentials_of_a_job_are_used_and_never_shown(project, remote, source):
    with GitServer(project.folder, token := "ghs_0123456789abcdef") as server:
        git(project.root, "remote", "set-url", "origin", f"{server.url}/remote.git")
        project.env |= {"GITHUB_ACTIONS": "true", "GITHUB_SERVER_URL": server.url, "NO_PROXY": "127.0.0.1"}
        upload(project)[1].expect(7, "give the step GITHUB_TOKEN")
        if source != "checkout":
            project.env["GITHUB_TOKEN"] = token
        if source != "token":
            included = project.folder / "credentials.config"
            git(project.root, "config", "--file", included, f"http.{server.url}/.extraheader", server.header)
            git(project.root, "config", f"includeIf.gitdir:{project.root}/.git.path", included)
        name, result = upload(project, 1)
    assert on_branch(remote) == [f"{name}/run.json"], result.output
    written = result.expect(0).output.encode() + b"".join(snapshot(project.cache).values())
    assert not [secret for secret in (token, server.header.split()[-1]) if secret.encode() in written]


def test_the_token_is_not_offered_to_another_server(project, remote):
    with GitServer(project.folder, token := "ghs_0123456789abcdef") as server:
        git(project.root, "remote", "set-url", "origin", f"{server.url}/remote.git")
        project.env |= {"GITHUB_TOKEN": token, "NO_PROXY": "127.0.0.1"}
        upload(project)[1].expect(7)
    assert server.offered == {()}
