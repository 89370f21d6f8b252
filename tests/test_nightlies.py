"""`bench-nightly` through real nox and both installers, against a loopback index."""

import shutil

import pytest

from support.channels import CHANNEL, FAMILY, bench, packages, stock, write_spec
from support.gpus import A100
from support.project import REPOSITORY, wait_until
from support.servers import PackageIndex
from support.wheels import add_real_torch, add_wheel, day, nightly, write_project


def family(torch_age, vision_age):
    return {"torch": nightly("2.15.0", torch_age), "torchvision": nightly("0.30.0", vision_age)}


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
    names = ["bench-pinned", "bench-triton", *(f"bench-nightly({name})" for name in ("cpu", "cu124", "cu126", "cu130"))]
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
    assert [run["environment"]["name"] for run in project.runs()] == ["nightly-cpu"]


def test_a_driver_too_old_is_named_before_any_download(project, index):
    project.gpus.add(A100)
    project.gpus.set(None, driver=550)
    write_spec(project, "nightly-cu130", torch=FAMILY.replace("cpu", "cu130"))
    bench(project, session="bench-nightly(cu130)").expect(4, "driver 580 or later", "550")
    assert not index.requests


def test_an_unreachable_index_is_named(project, index):
    write_spec(project)
    index.close()
    bench(project).expect(3, "is unreachable", "NIGHTBENCH_TORCH_INDEX")


def test_a_family_out_of_step_by_a_day(project, index, installer):
    channel = stock(index, 0, 1, 2, 3, vision_needs=1)
    add_wheel(channel, "torchvision", "0.1.6", ["torch"])
    add_wheel(index.folder / "simple", "torch", "9.0")
    write_spec(project)
    assert packages(bench(project)) == family(1, 0)
    assert packages(bench(project, "--date", day(2))) == family(2, 1)
    bench(project, "--date", "today").expect(3, "no consistent set", str(day(1)))


def test_a_date_pins_the_set_and_a_plan_resolves_it_without_installing(project, index, installer):
    channel = stock(index, 0, 1, 4, 30)
    for age in (0, 1):
        add_wheel(channel, "torchao", nightly("0.20.0", age))
    write_spec(project, torch=f"torchao {FAMILY}")
    wanted = family(1, 1) | {"torchao": nightly("0.20.0", 1)}
    bench(project, "--date", "yesterday", "--plan").expect(
        0, *(f"{name}=={version}" for name, version in wanted.items())
    )
    assert not project.cache.exists()
    assert packages(bench(project, "--date", "yesterday")) == wanted
    bench(project, "--date", day(3)).expect(3, f"no torch of {day(3)}", f"{day(4)}, {day(1)}")


def test_an_expired_pin_fails_with_the_nearest_dates(project, index, installer):
    stock(index, 20, 21)
    write_spec(project, torch=f"torch==2.2.0.dev20231017 --index-url {CHANNEL}")
    bench(project).expect(3, "torch==2.2.0.dev20231017", f"nearest dates on offer: {day(21)}, {day(20)}")
    write_spec(project, torch=f"torch=={nightly('2.15.0', 21)} --index-url {CHANNEL}")
    assert packages(bench(project)) == {"torch": nightly("2.15.0", 21)}


def test_a_stale_channel_fails_or_warns_and_names_the_live_ones(project, index, installer):
    channel = stock(index, 40)
    stock(index, 0, channel="cu134")
    stock(index, 300, channel="cu124")
    write_spec(project)
    bench(project).expect(3, f"built on {day(40)}", "Live channels: cu134.")
    add_wheel(channel, "torch", nightly("2.15.0", 0), tag="cp399-cp399-linux_x86_64")
    write_spec(project, stale="warn")
    assert "but not for Python" in bench(project).expect(0).json["warnings"][0]


@pytest.mark.parametrize("entry", ["-r dev-requirements.txt", "needy", "torch==2.13.0", "."])
def test_a_requirement_that_wants_release_torch_is_named(project, index, installer, entry):
    stock(index, 0)
    add_wheel(index.folder / "simple", "torch", "2.13.0")
    add_wheel(index.folder / "simple", "needy", "1.0", ["torch==2.13.0"])
    project.write("dev-requirements.txt", "needy\n")
    write_project(project, requires=["needy"])
    write_spec(project, install=[entry])
    bench(project).expect(3, f"'{entry}' tried to replace torch", "torch==2.13.0")
    assert not list(project.cache.glob("envs/nightly*"))


def test_a_503_is_retried_within_a_bound(project, index, installer):
    stock(index, 0, 1)
    write_spec(project)
    project.env["PIP_RETRIES"] = "0"
    index.outages = {"cpu/torch$": 2, r"torchvision.*\.whl": 1}
    assert packages(bench(project)) == family(0, 0)
    assert set(index.outages.values()) == {0}
    index.outages = {"cpu/torch$": 1000}
    bench(project).expect(3, "HTTP 503")
    assert index.outages["cpu/torch$"] == 996


def test_an_install_killed_half_way_is_never_reused(project, index, installer):
    stock(index, 0)
    write_project(project, before_build="import time; open('building', 'w'); time.sleep(300 * os.path.exists('slow'))")
    write_spec(project, install=["."], script="import mine")
    project.write("slow", "")
    process = project.start("nox", "-s", "bench-nightly")
    wait_until((project.root / "building").exists)
    project.end_processes()
    project.finish(process)
    assert list(project.cache.glob("envs/*/venv/lib/*/site-packages/torch"))
    (project.root / "slow").unlink()
    assert "reusing" not in bench(project).expect(0).output
    assert not project.leftovers()


def test_index_credentials_reach_no_log_record_or_case(project, index, installer):
    stock(index, 0)
    index.login = "robot:pa55-w0rd-of-the-index"
    write_spec(project, script="import os; assert 'pa55' not in repr(os.environ)")
    bench(project).expect(3, "HTTP 401", "credentials")
    project.env["NIGHTBENCH_TORCH_INDEX"] = f"{index.url}/whl".replace("//", f"//{index.login}@")
    assert "pa55" not in bench(project).expect(0).output
    assert not project.files_containing("pa55")
    assert not [path for path in project.cache.glob("envs/*/*.*") if "pa55" in path.read_text()]


def test_an_ordinary_dependency_may_come_from_the_usual_index_but_triton_may_not(project, index, installer):
    channel = index.folder / "whl/nightly/cpu"
    for name in ("sympy", "triton"):
        add_wheel(index.folder / "simple", name, "1.0")
    add_wheel(channel, "torch", nightly("2.15.0", 1), ["sympy"])
    add_wheel(channel, "torch", nightly("2.15.0", 0), ["triton"])
    write_spec(project, torch=f"--pre torch --index-url {CHANNEL}")
    assert packages(bench(project)) == {"sympy": "1.0", "torch": nightly("2.15.0", 1)}
