"""The sessions, through real nox."""

import shutil
import sys
from types import SimpleNamespace

import pytest

from nightbench.cli import sessions
from nightbench.guard.processes import suspend
from support.channels import FAMILY, bench, stock, write_spec
from support.gpus import A100
from support.project import REPOSITORY, wait_until
from support.servers import PackageIndex
from support.wheels import add_real_torch, nightly, write_project


@pytest.mark.slow
def test_the_shipped_specs_run_the_llama_chain_on_real_torch(project, model):
    index = PackageIndex(project.folder / "index")
    add_real_torch(index.folder / "whl/nightly/cpu", nightly("2.13.0", 0))
    project.env["NIGHTBENCH_TORCH_INDEX"] = f"{index.url}/whl"
    result = bench(project, "--set", "model=tiny", "--set", "compile=false", "--set", "max_new_tokens=8")
    index.close()
    shutil.rmtree(index.folder)
    run = result.expect(0, "nightly-cu126 needs an NVIDIA GPU").json
    assert run["environment"]["torch"]["version"] == nightly("2.13.0", 0)
    assert run["cases"][0]["metrics"]["tok/s"]["samples"]
    assert "nox" not in run["environment"]["packages"]


def test_bare_nox_lists_the_sessions_and_changes_nothing(project):
    shutil.copytree(REPOSITORY / "envspecs", project.root / "envspecs")
    names = [
        "bench-pinned",
        "bench-newest",
        "bench-triton",
        *(f"bench-nightly({name})" for name in ("cpu", "cu124", "cu126", "cu130", "cu132", "cu134")),
    ]
    project.nox().expect(0, *names)
    assert not project.cache.exists() and not project.state.exists()


def test_a_matrix_skips_what_cannot_run_and_goes_on_after_a_failure(project, index):
    stock(index, 0)
    for name in ("cu126", "cu130"):
        write_spec(project, f"nightly-{name}", torch=FAMILY.replace("cpu", name))
    bench(project).expect(6, "needs an NVIDIA GPU", "no entry ran")
    bench(project, session="bench-nightly(cu126)").expect(4, "needs an NVIDIA GPU")
    write_spec(project, "nightly-broken", torch=FAMILY.replace("cpu", "gone"))
    write_spec(project)
    bench(project).expect(3, "has no torch")
    statuses = {run["environment"]["name"]: run["status"] for run in project.runs()}
    assert statuses == {"nightly-broken": "failed", "nightly-cpu": "ok"}


def test_a_driver_too_old_is_named_before_any_download(project, index):
    project.gpus.add(A100)
    project.gpus.set(None, driver=550)
    write_spec(project, "nightly-cu130", torch=FAMILY.replace("cpu", "cu130"))
    bench(project, session="bench-nightly(cu130)").expect(4, "driver 580 or later", "550")
    assert not index.requests


def test_an_install_killed_half_way_is_never_reused(project, index):
    stock(index, 0)
    write_project(project, before_build="import time; open('building', 'w'); time.sleep(300 * os.path.exists('slow'))")
    write_spec(project, install=["."], script="import mine")
    project.write("slow", "")
    process = project.start("nox", "-s", "bench-nightly")
    wait_until((project.root / "building").exists)
    suspend(project.processes())  # or the last to be killed would have time to clean up
    project.end_processes()
    project.finish(process)
    assert list(project.cache.glob("envs/*/venv/lib/*/site-packages/torch"))
    (project.root / "slow").unlink()
    assert "reusing" not in bench(project).expect(0).output
    assert not project.leftovers()


@pytest.mark.slow
@pytest.mark.in_process
def test_index_credentials_reach_no_log_record_or_case(project, index, installer):
    stock(index, 0)
    index.login = "robot:pa55-w0rd-of-the-index"
    write_spec(project, script="import os; assert 'pa55' not in repr(os.environ)")
    bench(project).expect(3, "HTTP 401", "credentials")
    project.env["NIGHTBENCH_TORCH_INDEX"] = f"{index.url}/whl".replace("//", f"//{index.login}@")
    assert "pa55" not in bench(project).expect(0).output
    assert not project.files_containing("pa55")
    assert not [path for path in project.cache.glob("envs/*/*.*") if "pa55" in path.read_text()]


@pytest.mark.parametrize(("asked", "expected"), [("--session=bench-nightly(cpu)", True), ("bench-nightly", False)])
def test_a_nox_without_its_private_attribute_still_tells_how_a_session_was_named(monkeypatch, asked, expected):
    monkeypatch.setattr(sys, "argv", ["nox", asked])
    assert sessions._named_in_full(SimpleNamespace(name="bench-nightly(cpu)")) is expected
