"""Cells: listed, run by the shipped workflow's own shell lines or by submitit, and merged."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from support.channels import stock, write_spec
from support.histories import case, days_ago, store_run
from support.needs import program
from support.project import REPOSITORY, wait_until

WORKFLOW = REPOSITORY / ".github/workflows/nightbench.yml"
SCRIPT = """
    import os, sys, time
    print(sys.argv[2])
    open(f"started-{sys.argv[1]}", "w").close()
    time.sleep(60 * os.path.exists("hang"))
    sys.exit(os.path.exists(f"fail-{sys.argv[1]}"))
"""


@pytest.fixture
def grid(project, index):
    stock(index, 0)
    write_spec(project, suites=["grid"])
    project.script_suite("grid", SCRIPT, ["{n}", "{word}"], params={"word": "x"}, matrix={"n": [1, 2, 3]})


@pytest.mark.in_process
def test_cells_cross_environments_suites_machines_and_shards(project):
    machines = {"1xT4": {"runs-on": {"group": "t4"}}, "big": {"runs-on": ["self-hosted", "A100"]}}
    project.write("pyproject.toml", {"tool": {"nightbench": {"machines": machines}}})
    flags = ["--env=nightly", "--suite=llama", "--suite=micro", "--shards=3", "--set=batch_size=2", "--json"]
    result = project.invoke("matrix", *flags).expect(0)
    assert len(result.stdout.splitlines()) == 1
    cells = result.json["include"]
    assert len({cell["name"] for cell in cells}) == 6 * 2 * 2 * 2
    assert cells[1] == {
        "name": "nightly-cpu-llama-1xT4-2of2",
        "env": "nightly-cpu",
        "suite": "llama",
        "machine": "1xT4",
        "shard": "2/2",
        "runs-on": {"group": "t4"},
        "set": ["batch_size=2"],
    }
    assert cells[-1]["set"] == []
    project.invoke("matrix", "--machine=1xT5").expect(2, "Did you mean '1xT4'?")
    plans = [
        project.bench("--suite=micro", f"--shard={i}/2", "--plan", "--json").expect(0).json["plan"] for i in (1, 2)
    ]
    assert [(len(plan["cases"]), "baseline," in plan["cases"][0]) for plan in plans] == [(6, True)] * 2
    project.bench("--suite=micro", "--shard=3/3").expect(2, "at most 2 parts")


@pytest.mark.in_process
def test_names_with_a_dot_stay_whole_and_merge_knows_their_runs(project):
    for version in ("2.12", "2.13"):
        project.write(f"envspecs/torch-{version}.toml", {"torch": f"torch=={version}.0"})
    suite = project.script_suite("llama3.1", "")
    cells = project.invoke("matrix", *suite, "--json").expect(0).json["include"]
    assert [cell["name"] for cell in cells] == ["torch-2.12-llama3.1", "torch-2.13-llama3.1"]
    project.bench(*suite, "--results=artifacts").expect(0)
    project.invoke("merge", "--path=artifacts").expect(0, "python-llama3.1")


@pytest.mark.in_process
def test_two_env_specs_of_one_name_are_refused_and_two_spellings_of_one_are_one_cell(project):
    suite = project.script_suite("quick", "")
    for folder in ("envspecs", "other"):
        project.write(f"{folder}/x.toml", {"torch": "torch"})
    project.invoke("matrix", *suite, "--env=x", "--env=other/x.toml").expect(2, "two env specs are named 'x'")
    cells = project.invoke("matrix", *suite, "--env=x", "--env=envspecs/x.toml", "--json").expect(0).json["include"]
    assert [cell["name"] for cell in cells] == ["x-quick"]


def start_step(project, job, name, **variables):
    (project.bin / "nightbench").write_text(
        f'#!/bin/sh\nPYTHONPATH="{REPOSITORY}/bench" exec {sys.executable} -m nightbench "$@"'
    )
    (project.bin / "nightbench").chmod(0o755)
    step = next(step for step in yaml.safe_load(WORKFLOW.read_text())["jobs"][job]["steps"] if step.get("name") == name)
    env = project.env | {key: "" if "${{" in text else text for key, text in step["env"].items()} | variables
    argv = ["bash", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.Popen(
        argv, env=env, cwd=project.root, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def run_step(project, job, name, **variables):
    result = project.finish(start_step(project, job, name, **variables))
    return result.code, result.output


@pytest.mark.slow
def test_a_cancelled_cell_publishes_its_finished_cases(project, grid):
    project.script_suite(
        "grid", "import sys, time; open(sys.argv[1], 'w'); time.sleep(int(sys.argv[1]))", ["{n}"], matrix={"n": [0, 60]}
    )
    output = project.folder / "output"
    variables = {"MACHINE": "t4", "UPLOAD": "to-{machine}#format=v3", "GITHUB_OUTPUT": str(output)}
    cell = start_step(
        project,
        "bench",
        "Benchmark",
        CELL_ENV="nightly-cpu",
        SUITE="grid",
        RUNNER_TEMP=str(project.folder),
        **variables,
    )
    wait_until((project.root / "suites/60").exists)
    cell.send_signal(signal.SIGINT)
    project.finish(cell).expect(130)
    opening, folder, closing = output.read_text().splitlines()
    assert opening == f"runs<<{closing}"
    code, said = run_step(project, "bench", "Publish what a cancelled cell had finished", RUNS=folder, **variables)
    assert code == 0, said
    [published] = project.root.glob("to-t4/*.json")
    assert [record["model"]["name"] for record in json.loads(published.read_text())] == ["n=0"]


def test_the_workflows_steps_run_a_matrix_and_name_the_missing_cell(project, grid):
    output, summary, temp = (project.folder / name for name in ("output", "summary", "temp"))
    project.env |= {"GITHUB_ACTIONS": "true", "GITHUB_OUTPUT": str(output), "GITHUB_STEP_SUMMARY": str(summary)}
    word = "$(touch injected); 'a b'"
    assert (
        run_step(project, "cells", "List the cells", SHARDS="2", SET=f"word={word}\n", NIGHTBENCH_MACHINES="t4")[0] == 0
    )
    matrix = output.read_text().removeprefix("matrix=")
    first, second = json.loads(matrix)["include"]

    def run_cell(cell):
        variables = {
            "CELL_ENV": cell["env"],
            "SUITE": cell["suite"],
            "MACHINE": cell["machine"],
            "SHARD": cell["shard"],
        }
        variables |= {"SET": "\n".join(cell["set"]), "UPLOAD": "to-{machine}", "FLAGS": "--tune=off\n"}
        return run_step(project, "bench", "Benchmark", RUNNER_TEMP=str(temp / "cells" / cell["name"]), **variables)

    code, said = run_cell(first)
    assert (code, said.count("::group::")) == (0, said.count("::endgroup::")), said
    assert said.index("::endgroup::", said.index("::group::Cases")) < said.index("median")
    assert word in next(project.root.glob("to-t4/*/cases/*/log.txt")).read_text()
    assert not list(project.root.rglob("injected"))
    code, said = run_step(project, "merge", "Join the cells", RUNNER_TEMP=str(temp), MATRIX=matrix)
    assert (code, f"::error::1 of 2 cells are not ok: {second['name']} (missing)" in said) == (6, True), said
    project.invoke("merge", "--path", temp / "cells").expect(6, "2of2 (missing)")
    assert (
        run_cell(second)[0]
        == run_step(project, "merge", "Join the cells", RUNNER_TEMP=str(temp), MATRIX=matrix)[0]
        == 0
    )
    assert len(list(temp.glob("runs/*/cases/*/log.txt"))) == 3
    assert "| grid/n=3 | wall time |" in summary.read_text()


@pytest.mark.in_process
@pytest.mark.parametrize("others", [[], [{"group": "t4"}, ["self-hosted", "A100"]]])
def test_each_other_kind_of_machine_is_listed_once_for_triage(project, others):
    machines = {f"m{n}": {"runs-on": kind} for n, kind in enumerate(["z", *others, "z", *others])}
    project.write("pyproject.toml", {"tool": {"nightbench": {"machines": machines}}})
    matrix = project.invoke("matrix", "--suite=micro", "--shards=2", "--json").expect(0).stdout
    output = project.folder / "output"
    code, said = run_step(project, "cells", "List the other kinds of machine", MATRIX=matrix, GITHUB_OUTPUT=str(output))
    assert code == 0, said
    listed = json.loads(output.read_text().removeprefix("others="))
    assert [entry["runs-on"] for entry in listed] == others
    assert (output.read_text() == "others=[]\n") == (not others)


def test_triage_on_another_machine_tells_nobody_and_passes_with_an_open_incident(project, github):
    for night, cost in enumerate([10] * 6 + [20]):
        store_run(project.results, days_ago(7 - night), [case("a", cost)])
    project.write("pyproject.toml", {"tool": {"nightbench": {"notify": ["github"]}}})
    flags = "--notify=github\n--fail-on\nregressed\n--notify\ngithub\n--format=markdown\n"
    variables = {
        "NIGHTBENCH_RESULTS": str(project.results),
        "FLAGS": flags,
        "GITHUB_TOKEN": project.env["GITHUB_TOKEN"],
    }
    code, said = run_step(project, "triage-others", "Triage and tell nobody", **variables)
    assert (code, github.writes, "slower" in said) == (0, [], True), said
    code, said = run_step(project, "triage", "Triage", RUNNER_TEMP=str(project.folder), **variables | {"FLAGS": ""})
    assert (code, len(github.ours())) == (9, 1), said


@pytest.mark.in_process
def test_a_cases_words_cannot_command_the_runner(project):
    project.env["GITHUB_ACTIONS"] = "true"
    project.write("suites/x.toml", {"workload": "command", "run": ["true"], "matrix": {"a": ["\n::stop-commands::x"]}})
    lines = project.bench("--suite", "x").expect(0).output.splitlines()
    assert not [line for line in lines if line.strip().startswith("::stop")]


@pytest.mark.slow
def test_actionlint_passes_and_no_input_is_pasted_into_a_shell(tmp_path):
    folder = shutil.copytree(WORKFLOW.parent, tmp_path / ".github/workflows")
    shutil.copy(REPOSITORY / "examples/starter/benchmarks.yml", folder)
    shutil.copytree(REPOSITORY / "examples/workflows", folder, dirs_exist_ok=True)
    (tmp_path / ".git").mkdir()
    linted = subprocess.run([program("actionlint")], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert linted.returncode == 0, linted.stdout + linted.stderr
    jobs = [job for path in folder.iterdir() for job in yaml.safe_load(path.read_text())["jobs"].values()]
    assert len(jobs) == 14
    assert not [step for job in jobs for step in job.get("steps", []) if "${{" in step.get("run", "")]


@pytest.mark.slow
def test_submit_merges_and_a_failed_cell_is_submitted_again_alone(project, grid):
    failing = project.write("suites/fail-2", "")
    result = project.invoke("submit", "--executor=local", "--shards=3", "--json").expect(
        6, "grid-2of3 (failed)", "--resume"
    )
    assert [cell["status"] for cell in result.json["cells"]] == ["ok", "failed", "ok"]
    failing.unlink()
    project.invoke("submit", "--resume=latest", "--upload=copy").expect(0)
    assert sorted(run["cases"][0]["name"] for run in project.runs()) == ["n=1", "n=2", "n=2", "n=3"]
    assert len(list(project.root.glob("copy/*/run.json"))) == 3


@pytest.mark.slow
def test_ctrl_c_cancels_the_cells(project, grid):
    project.write("suites/hang", "")
    process = project.start("invoke", "submit", "--executor=local")
    wait_until((project.root / "suites/started-1").exists)
    process.send_signal(signal.SIGINT)
    project.finish(process).expect(130)
    wait_until(lambda: not project.leftovers(), 30)
    assert not (project.root / "suites/started-2").exists()


def test_the_array_asks_for_a_gpu_and_is_found_and_cancelled_by_its_name(project, grid):
    """On stand-ins for Slurm's commands, which run nothing."""
    bodies = {
        "sbatch": 'cp "$1" script; echo Submitted batch job 7',
        "squeue": "echo 7_0 PENDING",
        "scancel": "",
        "srun": "",
    }
    for name, body in bodies.items():
        (project.bin / name).write_text(f'#!/bin/sh\necho "$@" > "{project.root}/{name}.args"\n{body}')
        (project.bin / name).chmod(0o755)
    process = project.start("invoke", "submit", "--shards=2", "--slurm=partition=gpu", "--time=1h")
    wait_until((project.root / "squeue.args").exists)
    process.kill()
    project.finish(process)
    wait_until(lambda: not project.leftovers())
    options = [line.removeprefix("#SBATCH ") for line in (project.root / "script").read_text().splitlines()]
    assert {"--array=0-1%2", "--gpus-per-node=1", "--partition=gpu", "--time=60", "--signal=TERM@60"} <= set(options)
    [name] = [option.replace("job-", "") for option in options if option.startswith("--job-name")]
    assert all(name in (project.root / f"{command}.args").read_text().split() for command in ("squeue", "scancel"))
