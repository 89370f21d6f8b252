"""Reuse, the user's own code, checkouts, locks and pruning."""

import os
import shutil
import sys
import tomllib

import pytest

from support.channels import CHANNEL, INSTALLS, bench, packages, stock, write_spec
from support.project import commit_all, git, wait_until
from support.servers import PackageIndex
from support.wheels import add_wheel, nightly, write_project

pytestmark = INSTALLS


@pytest.fixture
def usual(index):
    stock(index, 2)
    return index.folder / "simple"


def reused(result):
    return "reusing" in result.expect(0).output


def log(project, result):
    return project.log_of(result.expect(0).json)


def test_reuse_is_exact(project, index, usual):
    add_wheel(usual, "helper", "1.0", ["leaf"])
    add_wheel(usual, "leaf", "1.0")
    add_wheel(usual, "other", "1.0")
    project.write("dev.txt", "helper")
    write_spec(project, install=["-r dev.txt"])
    assert not reused(bench(project))
    assert reused(bench(project))
    add_wheel(usual, "leaf", "1.1")
    assert packages(bench(project))["leaf"] == "1.1"
    stock(index, 0)
    assert packages(bench(project))["torch"] == nightly("2.15.0", 0)
    assert reused(bench(project))
    for installed in project.cache.glob("envs/*/venv/lib/*/site-packages/leaf"):
        shutil.rmtree(installed)
    assert not reused(bench(project))
    project.write("dev.txt", "other")
    assert set(packages(bench(project))) == {"torch", "torchvision", "other"}
    index.close()
    assert reused(bench(project, "--offline"))


def test_pip_builds_reuses_and_rebuilds_as_uv_does(project, index):
    """A call of pip costs as much as thirty of uv, so one night after another covers all that we ask of it."""
    project.env["NIGHTBENCH_INSTALLER"] = "pip"
    add_wheel(index.folder / "simple", "leaf", "1.0")
    wheel = add_wheel(project.root / "dist", "torch", "2.16.0a0+git1")
    write_project(project, code="WORD = 'one'", requires=["torch", "leaf"])
    script = "import leaf, mine; print(mine.WORD, mine.BUILT_AGAINST, leaf.__version__)"
    write_spec(project, torch=str(wheel.relative_to(project.root)), install=["."], script=script)
    assert "one 2.16.0a0+git1 1.0" in log(project, bench(project))
    project.write("source.txt", "WORD = 'two'")
    result = bench(project)
    assert reused(result) and "two 2.16.0a0+git1 1.0" in log(project, result)
    add_wheel(index.folder / "simple", "leaf", "1.1")
    assert "two 2.16.0a0+git1 1.1" in log(project, bench(project))


def test_pips_configuration_is_honoured(project, index, installer):
    add_wheel(index.folder / "simple", "torch", "2.12.0")
    for version in ("2.13.0", "2.14.0"):
        links = add_wheel(project.folder / "wheels", "torch", version).parent
    project.env |= {"PIP_FIND_LINKS": str(links), "PIP_CONSTRAINT": str(project.folder / "constraints.txt")}
    (project.folder / "constraints.txt").write_text("torch<2.14")
    write_spec(project, torch="torch")
    assert packages(bench(project)) == {"torch": "2.13.0"}


def test_a_local_project_is_todays_code_built_against_the_environments_torch(project, index, usual):
    add_wheel(usual, "leaf", "1.0")
    write_project(project, code="WORD = 'one'", requires=["torch", "leaf"])
    write_spec(project, install=["."], script="import leaf, mine; print(mine.WORD, mine.BUILT_AGAINST)")
    assert f"one {nightly('2.15.0', 2)}" in log(project, bench(project))
    assert "building" not in bench(project).expect(0).output
    project.write("source.txt", "WORD = 'two'")
    assert f"two {nightly('2.15.0', 2)}" in log(project, bench(project))
    stock(index, 0)
    assert f"two {nightly('2.15.0', 0)}" in log(project, bench(project))


@pytest.mark.parametrize(
    ("installer", "entry", "words"),
    [("uv", ".", ["one", "three"]), ("uv", "-e .", ["one", "three"]), ("pip", "-e .", ["one"])],
    indirect=["installer"],
)
def test_a_setuptools_project_leaves_no_build_folder_to_go_stale(project, installer, entry, words):
    index = PackageIndex(project.folder / "index")
    # setuptools comes through this machine's own pip configuration, which may hold torch below some release.
    add_wheel(index.folder / "whl/nightly/cpu", "torch", nightly("2.12.0", 0))
    project.env["NIGHTBENCH_TORCH_INDEX"] = f"{index.url}/whl"
    project.write("setup.py", "import setuptools, torch\nsetuptools.setup(name='mine', py_modules=['mine'])")
    write_spec(project, torch=f"--pre torch --index-url {CHANNEL}", install=[entry], script="import mine")
    for word in words:
        project.write("mine.py", f"print({word!r})")
        os.utime(project.root / "mine.py", (1e9, 1e9))
        assert word in log(project, bench(project))
    index.close()
    assert not (project.root / "build").exists()


def test_a_torch_from_a_wheel_or_a_folder_is_identified_by_content(project, index):
    add_wheel(index.folder / "simple", "helper", "1.0", ["torch"])
    wheel = add_wheel(project.root / "dist", "torch", "2.16.0a0+git1")
    write_spec(project, torch=str(wheel.relative_to(project.root)), install=["helper"])
    assert [reused(bench(project)) for _ in range(2)] == [False, True]
    add_wheel(project.root / "dist", "torch", "2.16.0a0+git1", files={"torch/patch.py": ""})
    write_spec(project, torch=str(wheel.relative_to(project.root)), install=["helper"], script="import torch.patch")
    assert not reused(bench(project))
    write_spec(project, torch="./pytorch", install=["helper"], script="import torch; print(torch.WORD)")
    for word, expected in (("one", False), ("one", True), ("two", False)):
        write_project(project, "pytorch", "torch", "2.16.0a0", code=f"WORD = {word!r}")
        result = bench(project)
        assert (reused(result), word in log(project, result)) == (expected, True)


@pytest.mark.in_process
def test_a_run_is_not_repeated_on_a_wheel_or_a_folder_that_has_changed(project, index):
    wheel = add_wheel(project.root / "dist", "torch", "2.16.0")
    write_project(project, outside := str(project.folder / "outside"), "helper")
    write_spec(project, torch=str(wheel.relative_to(project.root)), install=["--no-deps " + outside])
    run = bench(project).expect(0).json
    write_project(project, outside, "helper", "2.0")
    again = ["compare", "--base", run["id"], "--head", run["id"], "--suite", run["cases"][0]["suite"]]
    project.invoke(*again).expect(3, "had helper 1.0", "now gives 2.0")
    add_wheel(project.root / "dist", "torch", "2.16.0", files={"torch/patch.py": ""})
    project.invoke(*again).expect(3, f"{wheel.name} has changed")


def test_a_project_is_built_again_for_a_source_elsewhere_in_its_repository(project, usual):
    write_project(project, "python")
    project.write(".gitignore", "__pycache__")
    write_spec(project, install=["./python"])
    commit_all(project.root)
    assert ["building" in bench(project).expect(0).output for _ in range(2)] == [True, False]
    project.write("csrc/kernel.cpp", "// new")
    bench(project).expect(0, "building")


def test_a_project_is_built_again_for_code_that_git_ignores_and_for_a_build_flag(project, usual):
    write_project(project)
    project.write(".gitignore", "*.cu\n*.log\n__pycache__\n")
    write_spec(project, install=["."])
    commit_all(project.root)
    bench(project).expect(0, "building")
    project.write("notes.log", "no code")
    assert "building" not in bench(project).expect(0).output
    project.write("generated.cu", "// new")
    bench(project).expect(0, "building")
    project.env["USE_CPP"] = "0"
    bench(project).expect(0, "building")


def test_a_suites_packages_never_replace_the_users_own(project, usual):
    add_wheel(usual, "torchao", "0.18.0")
    add_wheel(usual, "tool", "1.0", ["torchao"])
    add_wheel(usual, "tool", "2.0", ["torchao>=0.18"])
    write_project(project, name="torchao", version="0.5")
    write_spec(project, install=["."])
    project.script_suite("hello", "pass", packages=["torchao>=0.18", "tool"])
    result = bench(project)
    assert (packages(result)["torchao"], packages(result)["tool"]) == ("0.5", "1.0")
    assert "keeping your 0.5" in result.json["warnings"][0]
    project.bench("--suite", "hello").expect(3, "the suite needs tool")


@pytest.mark.parametrize(
    ("code", "message"), [("raise ImportError('libcudnn.so.9')", "libcudnn"), ("import os; os.abort()", "SIGABRT")]
)
def test_a_torch_that_does_not_work_is_an_environment_failure(project, index, code, message):
    add_wheel(index.folder / "simple", "torch", "2.13.0", code=code)
    write_spec(project, torch="torch")
    for _ in range(2):
        bench(project).expect(3, "torch 2.13.0 does not work", message)


def test_a_torch_that_is_shadowed_is_refused_and_our_own_pythonpath_stays_out(project, usual):
    shutil.unpack_archive(add_wheel(project.folder / "w", "torch", "1.0"), project.root / "shadow", "zip")
    shutil.rmtree(project.root / "shadow/torch-1.0.dist-info")
    project.env["PYTHONPATH"] = str(project.root / "shadow")
    write_spec(project)
    bench(project).expect(0)
    write_spec(project, env={"PYTHONPATH": str(project.root / "shadow")})
    bench(project).expect(3, "`import torch` gives 1.0")


def test_variables_secrets_and_an_activate_script(project, usual):
    project.env |= {"HF_TOKEN": "hf_for_this_spec", "OTHER_TOKEN": "not_for_this_spec"}
    project.write("set up.sh", 'echo chatter\nexport FROM_SCRIPT="two\nlines" DEPLOY_TOKEN=from_the_script')
    script = (
        "import os; print([os.environ.get(n) for n in 'MODE FROM_SCRIPT HF_TOKEN OTHER_TOKEN DEPLOY_TOKEN'.split()])"
    )
    write_spec(project, script=script, env={"MODE": 1}, activate="set up.sh", secrets=["HF_TOKEN"])
    assert r"['1', 'two\nlines', '***', None, None]" in log(project, bench(project))


def test_a_cache_that_is_not_understood_is_rebuilt(project, usual):
    write_spec(project)
    bench(project).expect(0)
    [manifest] = project.cache.glob("envs/*/finished.json")
    manifest.write_text('{"format": 1, "key": "0"}')
    bench(project, "--offline").expect(3, "has not been built")
    assert not reused(bench(project))


def test_a_missing_python_is_an_error_and_never_a_skip(project, usual):
    write_spec(project, python="3.99")
    bench(project).expect(3, "Python 3.99 is not installed")


@pytest.fixture
def upstream(project):
    for name in ("inner", "upstream"):
        (project.folder / name).mkdir()
        (project.folder / name / f"{name}.txt").write_text("first")
        commit_all(project.folder / name)
    git(project.folder / "upstream", "submodule", "add", "../inner")
    commit_all(project.folder / "upstream")
    return project.folder / "upstream"


def test_a_checkout_is_set_up_recorded_and_follows_its_ref(project, usual, upstream):
    add_wheel(usual, "pip", "1.0")
    first = git(upstream, "rev-parse", "HEAD")
    git(upstream, "tag", "-am", "one", "v1")
    setup = [["python", "-c", "import torch; open('made.txt', 'w').write(torch.__version__)"]]
    table = {"repo": str(upstream), "ref": "main", "submodules": True, "setup": setup}
    write_spec(project)
    run = ["cat", "upstream.txt", "inner/inner.txt", "made.txt"]
    for ref, word in (("main", "first"), ("main", "second"), ("v1", "first"), (first[:8], "first")):
        project.write(
            "suites/hello.toml",
            {"workload": "command", "run": run, "cwd": "{checkout}", "checkout": table | {"ref": ref}},
        )
        result = bench(project)
        assert f"{word}first{nightly('2.15.0', 2)}" in log(project, result)
        commit = result.json["environment"]["checkouts"][0]["commit"]
        assert (commit == first) == (word == "first")
        (upstream / "upstream.txt").write_text("second")
        commit_all(upstream)
    write_spec(project, checkout=table | {"ref": "mian"})
    bench(project).expect(3, "no branch, tag or commit 'mian'")


def test_a_set_up_command_cannot_replace_torch(project, usual, upstream):
    add_wheel(usual, "pip", "1.0")
    add_wheel(usual, "torch", "2.13.0")
    for words, message in (
        (["install", "torch==2.13.0"], "exited with code 1"),
        (["--isolated", "uninstall", "-y", "torch"], "tried to replace torch"),
    ):
        command = [sys.executable, "-m", "pip", "--python", "{python}", *words]
        write_spec(project, checkout={"repo": str(upstream), "setup": [command]})
        bench(project).expect(3, message)


def test_a_runs_lock_rebuilds_the_same_environment(project, index, usual, upstream):
    add_wheel(usual, "helper", "1.0", ["leaf"])
    add_wheel(usual, "leaf", "1.0")
    add_wheel(usual, "tool", "1.0")
    project.write("dev.txt", "helper")
    write_project(project)
    write_spec(project, install=["-r dev.txt", "."], checkout={"repo": str(upstream), "ref": "main"})
    project.script_suite("hello", "pass", packages=["tool"])
    earlier = bench(project).expect(0).json
    stock(index, 0)
    commit_all(upstream)
    for name in ("helper", "leaf", "tool"):
        add_wheel(usual, name, "2.0")
    (project.root / "dev.txt").unlink()
    shutil.rmtree(project.cache)
    lock = project.results / earlier["id"] / "lock"
    assert index.url not in lock.read_text() and tomllib.loads(lock.read_text())["lock"]["format"] == 1
    again = project.invoke("bench", "--env", lock, "--json").expect(0).json
    assert again["environment"] | {"prefix": None} == earlier["environment"] | {"prefix": None}


def test_old_environments_are_pruned_but_not_one_in_use(project, index, usual):
    write_spec(project, "busy", script="import os, time\nopen('on', 'w')\nwhile os.path.exists('on'): time.sleep(0.01)")
    busy = project.start("invoke", "bench", "--env", "busy")
    wait_until((project.root / "suites/on").exists)
    write_spec(project, "old")
    write_spec(project, "new")
    project.invoke("bench", "--env", "old").expect(0)
    project.env["NIGHTBENCH_CACHE_LIMIT"] = "1kB"
    project.invoke("bench", "--env", "new").expect(0, "pruning old")
    assert sorted(path.name.split("-")[0] for path in project.cache.glob("envs/[!.]*")) == ["busy", "new"]
    assert not list(project.cache.glob("downloads/uv/archive*/*"))
    (project.root / "suites/on").unlink()
    project.finish(busy).expect(0)
