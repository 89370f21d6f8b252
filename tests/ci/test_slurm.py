"""What `submit` asks of Slurm, on a stand-in, and what `matrix` hands its cells."""

import json
import sys

import pytest

from nightbench.checkpoints import hub
from nightbench.ci import slurm
from support.gpus import HERE

pytestmark = [pytest.mark.slow, pytest.mark.in_process]


@pytest.fixture
def submit(project, monkeypatch):
    monkeypatch.setitem(slurm._POLL_SECONDS, "slurm", (0.01, 0.01))
    project.env["SLURM_STATE"] = str(project.folder / "job.json")
    for name in ("sbatch", "squeue", "scancel", "srun"):
        (project.bin / name).write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -IS "{HERE}/stand_in_slurm.py" {name} "$@"'
        )
        (project.bin / name).chmod(0o755)

    def submit(*options):
        suite = project.script_suite("hello", "pass")
        project.invoke("submit", *suite, *(f"--slurm={option}" for option in options)).expect(6, "missing")
        return json.loads((project.folder / "job.json").read_text())

    return submit


@pytest.mark.parametrize(
    ("options", "variables"),
    [
        (["partition=hidden", "clusters=east,west"], {}),
        ([], {"SBATCH_CLUSTERS": "west", "SBATCH_JOB_NAME": "x", "SQUEUE_PARTITION": "x", "SCANCEL_PARTITION": "x"}),
    ],
)
def test_a_job_is_followed_and_cancelled_wherever_it_went(project, submit, options, variables):
    project.env |= variables
    job = submit(*options)
    assert (job["cluster"], job["listings"], job["cancelled"]) == ("west", 2, True)


def test_a_cell_asks_for_processors_and_memory_unless_the_user_does(project, submit):
    job = submit()
    assert (job["cpus-per-task"], job["mem"], "--cpus-per-task=4" in job["srun"]) == ("4", "16G", True)
    job = submit("cpus-per-task=12", "mem=64G")
    assert (job["cpus-per-task"], job["mem"], "--cpus-per-task=12" in job["srun"]) == ("12", "64G", True)
    project.env["SBATCH_MEM_PER_CPU"] = "2G"
    assert {"cpus-per-task", "mem"}.isdisjoint(submit("cpus-per-gpu=6"))


def test_all_shards_get_the_ranking_that_matrix_saw(project, monkeypatch):
    rankings = [["acme/one", "acme/two"]]
    monkeypatch.setattr(hub, "most_downloaded", lambda count: rankings.pop())
    project.env["BENCHMARK_TOP_N"] = "2"
    cells = project.invoke("matrix", "--suite=llm-perf", "--suite=llama", "--shards=2", "--json").expect(0).json
    sets = [cell["set"] for cell in cells["include"]]
    assert sets == [['model=["acme/one", "acme/two"]']] * 2 + [[]] * 2
    project.bench("--suite=llm-perf", "--shard=2/2", "--set", sets[1][0], "--plan").expect(0, "acme/two")
