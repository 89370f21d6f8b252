"""`init`, `doctor`, the schemas, help and limits."""

import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import jsonschema
import pytest

from nightbench.guard.command import MOST_LOG_BYTES
from support.channels import stock, write_spec
from support.project import REPOSITORY, Result, commit_all
from support.wheels import add_wheel


@pytest.mark.slow
def test_installed_from_git_the_tutorial_goes_from_init_to_a_cause_and_writes_nothing_into_site_packages(project):
    source, venv = project.folder / "source", project.folder / "venv"
    unwanted = shutil.ignore_patterns(".[!g]*", ".git", "__pycache__", "tests", "benchmark-results")
    shutil.copytree(REPOSITORY, source, ignore=unwanted)
    commit_all(source)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "--no-deps",
        f"git+{source.as_uri()}",
    ]
    subprocess.run(install, check=True, capture_output=True)
    site = next(venv.glob("lib/*/site-packages"))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(source)
    shutil.rmtree(project.root)
    project.root.mkdir()
    installed, folder = set(site.rglob("*")), project.root
    no_identity = project.write("gitconfig", "[user]\nuseConfigOnly = true\n")
    project.env |= {"GIT_CONFIG_GLOBAL": str(no_identity), "GIT_CONFIG_NOSYSTEM": "1"}

    def run(*words):
        done = subprocess.run(words, env=project.env, cwd=folder, capture_output=True, text=True, check=False)
        return Result(done.returncode, done.stdout, done.stderr)

    nightbench = venv / "bin/nightbench"
    run(nightbench, "--version").expect(0, "nightbench 0.")
    run(nightbench, "matrix", "--env=triton", "--suite=llama").expect(0, "triton-llama")
    cause = "aten::_scaled_dot_product_flash_attention_for_cpu runs in float64 instead of float32"
    expected = {
        "init": (0, "wrote suites/example.py"),
        "bench": (0, "example/length=256"),
        "compare": (9, "(time): regressed"),
        "explain": (0, f"1. {cause}"),
        "report": (0, "report.html"),
    }
    page = (REPOSITORY / "docs/start.md").read_text()
    assert f"1. {cause}" in " ".join(page.split())
    installing, *steps = re.findall(r"(?s)```sh\n(.*?)```", page)
    assert installing.endswith("pip install SOURCE\n")  # done above, without its downloads
    for line in "".join(steps).splitlines():
        tool, task, *flags = shlex.split(line)
        if tool != "nightbench":
            folder = Path(run("sh", "-c", f"{line} && pwd").expect(0).stdout.splitlines()[-1])
            (folder / "bench.py").write_text("raise SystemExit('the user has a bench.py of their own')")
        else:  # on the torch that is here, to spare its download
            here = [] if task in ("init", "report") else ["--python", sys.executable, "--suite=example"]
            run(nightbench, task, *flags, *here).expect(*expected.pop(task))
    assert not expected
    assert set(site.rglob("*")) == installed


@pytest.mark.parametrize("namespace", ["", "from invoke import Collection\nns = Collection(mine)\n"])
def test_init_overwrites_nothing_and_its_two_lines_keep_the_users_own_tasks(project, namespace):
    own = {
        "noxfile.py": "import nox\n@nox.session\ndef mine(session): pass\n",
        "tasks.py": f"from invoke import task\n@task\ndef mine(context): pass\n{namespace}",
        "suites/example.py": "mine",
    }
    for name, text in own.items():
        project.write(name, text)
    kept = project.nightbench("init", "--json").expect(0, "Add these two lines").json["kept"]
    assert {name: (project.root / name).read_text() for name in own} == own
    for name in ("noxfile.py", "tasks.py"):
        project.write(name, own[name] + "\n".join(kept[name]))
    project.env["PYTHONPATH"] = str(REPOSITORY / "bench")
    project.nox("-l").expect(0, "mine", "bench-pinned")
    project.invoke("-l").expect(0, "mine", "bench")
    again = project.nightbench("init", "--workflow=llm-perf", "--json").expect(0).json
    assert sorted(again["written"]) == [".github/workflows/llm-perf.yml", "envspecs/llm-perf-image.toml"]


def test_doctor_names_each_trouble_with_its_fix_and_changes_nothing(project, gpus, hub, index):
    stock(index, 30)
    write_spec(project, suites=["llama"])
    write_spec(project, "nightly-cu130", torch="--pre torch --index-url https://download.pytorch.org/whl/nightly/cu130")
    project.invoke("tune-gpu", "--gpus=0").expect(0)
    gpus.set(None, driver=550)
    gpus.set(1, memory=5 << 30)
    hub.token, project.env["CC"] = "hf_not_given", "no-such-compiler"
    before = (gpus.settings(), sorted(project.state.rglob("*")))
    flags = ["doctor", "--set=model=acme/tiny", "--upload=tasks.py/runs", "--json"]
    found = {f["topic"]: (f["status"], f["text"]) for f in project.invoke(*flags).expect(3).json["findings"]}
    expected = {
        "GPU 0": ("ok", "idle"),
        "GPU 1": ("warning", "--gpus"),
        "journal": ("warning", "Run `cleanup`"),
        "compiler": ("warning", "set CC"),
        "nightly-cpu: index": ("problem", "stale"),
        "nightly-cpu: token": ("problem", "set HF_TOKEN"),
        "nightly-cu130: driver": ("problem", "Update the driver"),
        "destination": ("problem", "not a folder"),
    }
    assert {
        topic: (found[topic][0], fix if fix in found[topic][1] else found[topic][1])
        for topic, (_, fix) in expected.items()
    } == expected
    index.requests.clear()
    hub.requests.clear()
    project.invoke("doctor", "--env=nightly-cpu", "--offline").expect(0, "skipped  nightly-cpu: index")
    assert index.requests == hub.requests == []
    assert (gpus.settings(), sorted(project.state.rglob("*"))) == before
    assert not project.cache.exists()


def test_doctor_finds_nothing_on_a_sound_machine(project, index):
    add_wheel(index.folder / "simple", "torch", "2.13.0")
    result = project.invoke("doctor", *project.script_suite("quick", ""), "--tune=off", "--json").expect(
        0, "torch==2.13.0"
    )
    assert {finding["status"] for finding in result.json["findings"]} == {"ok"}


@pytest.mark.in_process
def test_doctor_says_what_an_interpreter_lacks(project):
    flags = ["doctor", "--python", sys.executable]
    project.invoke(*flags, *project.script_suite("fine", "", packages=["torch"])).expect(0, "has what the suite needs")
    project.invoke(*flags, *project.script_suite("needy", "", packages=["absent"])).expect(3, "the suite needs absent")
    assert not project.cache.exists()


@pytest.mark.in_process
def test_the_schemas_take_what_is_shipped_and_refuse_a_typo(project):
    schemas = {kind: project.invoke("schema", "--kind", kind).expect(0).json for kind in ("env", "suite", "run")}
    for kind, folder in (("env", "envspecs"), ("suite", "suites")):
        paths = [
            path
            for top in (".", "bench/nightbench", "examples", "examples/starter")
            for path in (REPOSITORY / top / folder).glob("*.toml")
        ]
        assert len(paths) > 6
        for path in paths:
            jsonschema.validate(tomllib.loads(path.read_text()), schemas[kind])
    jsonschema.validate({"workload": "micro", "env": {"OMP_NUM_THREADS": 1}}, schemas["suite"])
    jsonschema.validate(project.bench(*project.script_suite("quick", ""), "--json").expect(0).json, schemas["run"])
    for kind, wrong in (("env", {"torhc": "torch"}), ("suite", {"workload": "llama", "matrix": {"complie": [True]}})):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(wrong, schemas[kind])


def test_flags_complete_in_a_shell(project):
    project.nightbench("--print-completion-script", "zsh").expect(0, "_complete_nightbench")
    project.nightbench("--complete", "--", "nightbench", "compare", "--").expect(0, "--budget")


def test_a_flood_of_output_grows_neither_our_memory_nor_the_log(project):
    script = """
        import os, psutil
        def resident():
            return sum(process.memory_info().rss for process in psutil.Process().parents()[:2])
        before = resident()
        for _ in range(150):
            os.write(1, b"x" * 999_999 + b"\\n")
        print("grew", resident() - before)
    """
    run = project.bench(*project.script_suite("flood", script), "--json").expect(0).json
    log = project.log_of(run)
    assert (len(log) < MOST_LOG_BYTES + 40_000, "bytes are left out" in log) == (True, True)
    assert int(log.rpartition("grew")[2]) < 20e6
    shutil.rmtree(project.results)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * 4_000_001, "larger than 4.0 MB"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        (
            'workload = "command"\nrun = ["true"]\n[matrix]\n' + "".join(f"a{n} = [1, 2]\n" for n in range(40)),
            "limit is 100,000",
        ),
    ],
    ids=range(3),
)
@pytest.mark.in_process
def test_a_file_past_a_limit_is_refused(project, content, message):
    project.write("suites/big.toml", content)
    project.bench("--suite", "big").expect(2, "big.toml", message)
