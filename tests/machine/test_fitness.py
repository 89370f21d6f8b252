"""What is refused before a download, and what the machine's torch decides."""

import sys
import types

import pytest

from nightbench.base.errors import UnfitMachine
from nightbench.machine.selection import Selection
from nightbench.measure.plan import check_machine_fits
from nightbench.model.driver import Gpu, Inventory
from nightbench.specs.envspec import load_envspec
from support import stand_in_torch
from support.project import wait_until

CHANNEL = "--index-url https://download.pytorch.org/whl"


@pytest.mark.parametrize(
    ("torch", "cuda", "capability", "words"),
    [
        ("torch==2.13.0", 12, (8, 0), "driver 580 or later"),
        ("torch>=2.4", 12, (8, 0), "driver 580 or later"),
        ("torch==2.13.0", 13, (7, 0), "cu126"),
        (f"torch {CHANNEL}/cu130", 13, (7, 0), "capability 7.5"),
        ("torch==2.6.0", 11, (8, 0), "driver 525 or later"),
        ("torch==2.13.0", 13, (7, 5), None),
        ("torch<2.11", 12, (7, 0), None),
        (f"torch==2.13.0 {CHANNEL}/cu126", 12, (7, 0), None),
        (f"torch==2.13.0 {CHANNEL}/cpu", 12, (8, 0), None),
    ],
)
def test_a_build_that_the_driver_or_card_cannot_run_is_refused(tmp_path, monkeypatch, torch, cuda, capability, words):
    gpu = Gpu(0, "GPU-0", "Any", None, capability)
    driver = types.SimpleNamespace(inventory=lambda: Inventory([gpu], "500.1", cuda))
    monkeypatch.setattr("nightbench.envs.pipconfig._config_files", lambda _: [])
    monkeypatch.setattr("os.environ", {})
    (tmp_path / "spec.toml").write_text(f'torch = "{torch}"')
    runtime = types.SimpleNamespace(settings=types.SimpleNamespace(device="auto", tune="auto"), driver=driver)
    arguments = load_envspec(str(tmp_path / "spec.toml"), tmp_path), Selection([gpu]), runtime
    if words:
        with pytest.raises(UnfitMachine, match=words):
            check_machine_fits(*arguments)
    else:
        check_machine_fits(*arguments)


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.parametrize(("build", "name", "device"), [("rocm7.1", "AMD MI300X", "cuda"), ("xpu", "Intel B60", "xpu")])
def test_another_makers_gpu_gets_its_own_series_and_a_warning(project, build, name, device):
    stand_in_torch.install(project, build, name)
    suite = project.script_suite("any", "pass")
    run = project.bench(*suite, "--json").expect(0, f"{name} is neither tuned nor sampled").json
    assert run["cases"][0]["device"] == device
    project.bench(*suite, "--device", "cpu").expect(0)
    series = {verdict["series"] for verdict in project.invoke("check", "--json").expect(0).json["verdicts"]}
    assert {name in each for each in series} == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize(("build", "name"), [("rocm7.1", "AMD MI300X"), ("xpu", "Intel B60")])
def test_two_runs_on_another_makers_card_wait_for_each_other(project, build, name):
    stand_in_torch.install(project, build, name)
    began, may_end = project.root / "began", project.root / "may end"
    script = f"import os, time\nopen({str(began)!r}, 'w')\nwhile not os.path.exists({str(may_end)!r}): time.sleep(0.02)"
    first = project.start("invoke", "bench", "--python", sys.executable, *project.script_suite("long", script))
    wait_until(began.exists)
    second = [*project.script_suite("short", "pass"), "--gpu-wait=0"]
    project.bench(*second).expect(4, f"{name} is in use by")
    project.env["CARD"] = "another"
    project.bench(*second).expect(0)
    may_end.touch()
    project.finish(first).expect(0)


@pytest.mark.slow
@pytest.mark.in_process
def test_doctor_misses_pythons_headers(project):
    hiding = "import sysconfig; real = sysconfig.get_path; sysconfig.get_path = lambda name, *a, **k: "
    hiding += "'/nowhere' if name == 'include' else real(name, *a, **k)"
    doctor = ["doctor", "--python", sys.executable, *project.script_suite("any", "pass"), "--offline"]
    assert "there is no" not in project.invoke(*doctor, "--tune", "off").expect(0, "Python.h").output
    project.env["PYTHONPATH"] = str(project.write("site/sitecustomize.py", hiding).parent)
    project.invoke(*doctor).expect(0, "there is no /nowhere/Python.h", "python3-dev")
