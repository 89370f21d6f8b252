"""What `init` writes, and where it tells CI to get nightbench."""

import subprocess
import sys

import pytest

from nightbench.base.console import Console
from nightbench.ci import starter
from nightbench.ci.starter import requirement_of
from nightbench.guard.runtime import Runtime
from nightbench.model.driver import Driver
from nightbench.specs.settings import load_settings
from nightbench.tasks.chain import guard_apart
from support.in_process import inside
from support.project import REPOSITORY, commit_all, git

pytestmark = pytest.mark.in_process


def test_the_package_is_named_by_a_place_that_a_runner_can_reach(project):
    commit = commit_all(project.root)
    clone = {"url": project.root.as_uri(), "dir_info": {}}
    with inside(project), guard_apart(None) as guard:
        runtime = Runtime(load_settings({}), Console(), guard, Driver())
        remote = {"url": "https://me:pw@host.test/a.git", "vcs_info": {"commit_id": "ab"}, "subdirectory": "pkg"}
        assert requirement_of(remote, runtime) == "git+https://host.test/a.git@ab#subdirectory=pkg"
        assert (
            requirement_of({"url": "https://host.test/a.whl", "archive_info": {}}, runtime) == "https://host.test/a.whl"
        )
        git(project.root, "remote", "add", "origin", "git@host.test:acme/nightbench.git")
        assert (requirement_of({}, runtime), requirement_of(clone, runtime)) == (None, None)
        git(project.root, "update-ref", "refs/remotes/origin/main", commit)
        assert requirement_of(clone, runtime) == f"git+https://host.test/acme/nightbench.git@{commit}"


@pytest.mark.slow
def test_with_no_such_place_a_wheel_is_written_and_unrelated_workflows_are_left_alone(project, monkeypatch):
    monkeypatch.setattr(starter, "package_requirement", lambda runtime: None)
    theirs = [project.write(f".github/workflows/{name}.yml", "name: theirs") for name in ("benchmarks", "nightbench")]
    project.invoke("init").expect(0, "benchmarks.yml is another workflow", "nightbench.yml is another workflow")
    assert [path.read_text() for path in theirs] == ["name: theirs"] * 2
    ours, [wheel] = (
        (project.root / ".github/workflows/benchmarks-2.yml").read_text(),
        project.root.glob(".github/*.whl"),
    )
    assert ("workflows/nightbench-2.yml" in ours, f"./.github/{wheel.name}" in ours, "vars." in ours) == (
        True,
        True,
        False,
    )
    assert project.invoke("init", "--json").expect(0).json["written"] == []
    site = project.folder / "site"
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", site, wheel], check=True
    )
    env = project.env | {"PYTHONPATH": str(site)}
    subprocess.run([site / "bin/nightbench", "init"], cwd=project.tmp, env=env, check=True, capture_output=True)
    assert (project.tmp / "suites/example.py").exists()


@pytest.fixture
def _published(monkeypatch):
    monkeypatch.setattr(starter, "package_requirement", lambda runtime: "https://host.test/nightbench.whl")


@pytest.mark.usefixtures("_published")
def test_below_the_repositorys_top_init_says_that_github_will_not_run_the_workflow(project):
    below = project.write("pkg/pyproject.toml", "").parent
    commit_all(project.root)
    project.invoke("init", cwd=below).expect(0, "GitHub will not run")
    assert "GitHub will not run" not in project.invoke("init").expect(0).output


@pytest.mark.usefixtures("_published")
@pytest.mark.parametrize("comment", ["# ", ""])
def test_a_workflow_is_ours_only_if_it_calls_ours(project, comment):
    call = f"    {comment}uses: ./.github/workflows/nightbench.yml\n    secrets: inherit\n    with:\n      package: x\n"
    project.write(".github/workflows/benchmarks.yml", f"name: benchmarks\njobs:\n  benchmark:\n{call}")
    written = project.invoke("init", "--json").expect(0).json["written"]
    assert (".github/workflows/benchmarks-2.yml" in written) == bool(comment)


@pytest.mark.usefixtures("_published")
def test_the_lines_for_tasks_py_keep_the_users_tasks_that_have_our_names(project):
    own = "# nightbench comes later\nfrom invoke import task\n"
    own += "@task\ndef check(c): print('my check')\n@task(name='upload')\ndef send(c): print('my upload')\n"
    project.write("tasks.py", own)
    lines = project.invoke("init", "--json").expect(0, "check, upload").json["kept"]["tasks.py"]
    project.write("tasks.py", own + "\n".join(lines))
    project.env["PYTHONPATH"] = str(REPOSITORY / "bench")
    both = project.start("invoke", "check", "upload", "nightbench.check")
    project.finish(both).expect(2, "my check", "my upload", "there are no runs")
    assert project.invoke("init", "--json").expect(0).json["kept"]["tasks.py"] == []
