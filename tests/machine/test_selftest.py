"""`selftest`: on the CPU, on the simulator under a stand-in torch, and its timer check in virtual time."""

import json
import os
import sys
import types

import pytest
import torch

from nightbench.investigate.selftest import checks
from nightbench.investigate.selftest.running import Failed
from nightbench.worker import timer_check, timers, timing
from support import stand_in_torch
from support.gpus import A100, HABITS
from support.histories import as_case
from support.project import REPOSITORY
from support.virtual_cuda import VirtualCuda

# transformers is hidden, as its two checks take a minute. The workloads' own tests run them.
WITHOUT_TRANSFORMERS = """
import importlib.metadata as metadata
every = metadata.distributions
metadata.distributions = lambda **options: (each for each in every(**options) if each.name != "transformers")
"""


SHORTENED = """
    import os
    from nightbench.investigate.selftest import checks
    checks._LOAD_SECONDS = 1.25
    checks.CHECKS[:] = [check for check in checks.CHECKS if check.name in os.environ["CHECKS"].split(",")]
    import nightbench.__main__
"""


def selftest(project, *flags, code, only=None):
    words = ["selftest", "--python", sys.executable, "--json", *flags]
    if only:
        project.env["CHECKS"] = only
    result = (project.finish(project.start("shortened", *words)) if only else project.invoke(*words)).expect(code)
    return {check["name"]: (check["status"], check["detail"]) for check in result.json["checks"]}


@pytest.mark.slow
@pytest.mark.in_process
def test_without_a_gpu_it_checks_the_timer_and_the_workloads_and_says_why_not_the_rest(project):
    project.env["PYTHONPATH"] = str(project.write("site/sitecustomize.py", WITHOUT_TRANSFORMERS).parent)
    found = selftest(project, code=0)
    assert [name for name, (status, _) in found.items() if status == "ok"] == ["timer", "llama", "micro"]
    assert "needs an NVIDIA GPU" in found["flags"][1] and "lacks transformers" in found["dynamo"][1]
    [saved] = project.results.glob("selftest/*/selftest.json")
    assert len(json.loads(saved.read_text())["checks"]) == len(found)
    assert not project.runs() and not project.leftovers()


def test_on_the_simulator_it_reads_the_driver_and_changes_a_setting_only_when_asked(project):
    """The stand-in cannot run a workload, so that check fails."""
    project.gpus.add(A100 | HABITS | {"capped_clock": 1200})
    project.gpus.fail(0, "GetPowerUsage", 3)
    stand_in_torch.install(project, "cu130", "Simulated A100")
    project.env["NIGHTBENCH_TUNE"], before = "require", project.gpus.settings()
    project.write("../stand-in/shortened.py", SHORTENED)
    project.env["PYTHONPATH"] += f"{os.pathsep}{REPOSITORY / 'bench'}"
    found = selftest(project, code=4, only="driver,flags,clock lock,llama")
    assert found["driver"][0] == found["flags"][0] == "ok"
    assert "210 MHz when idle, 1200 under load" in found["driver"][1] and "GetPowerUsage" in found["driver"][1]
    assert (found["clock lock"][0], found["llama"][0], project.gpus.get(0, "changes")) == ("skipped", "failed", 0)
    found = selftest(project, "--tune", "require", code=0, only="clock lock")
    assert found["clock lock"] == ("ok", "set locked clock 1095 MHz, read 1095 MHz under load, and restored")
    status, detail = selftest(project, "--tune", "require", "--clock", "1410", code=4, only="clock lock")["clock lock"]
    assert status == "failed" and "at 1200 MHz instead of the 1410" in detail
    assert project.gpus.settings() == before


@pytest.fixture
def cuda(monkeypatch):
    """With a profiler that sees the true length of each kernel."""
    cuda, kernels = VirtualCuda(monkeypatch), []
    cuda.keep_time_in(timer_check)
    launch = cuda.launch
    monkeypatch.setattr(cuda, "launch", lambda seconds: (kernels.append(seconds), launch(seconds)))

    class Profiler:
        def __init__(self, activities):
            kernels.clear()

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def events(self):
            spans = (types.SimpleNamespace(elapsed_us=lambda each=each: each * 1e6) for each in kernels)
            return [types.SimpleNamespace(device_type=torch.autograd.DeviceType.CUDA, time_range=s) for s in spans]

    monkeypatch.setattr(torch.profiler, "profile", Profiler)
    return cuda


def check_timer(device):
    return checks.timer(
        types.SimpleNamespace(device=device, readings={}, job=lambda _, device: timer_check.run(device))
    )


def test_the_gpu_timers_pass_in_virtual_time_and_fail_once_they_time_the_host(cuda, monkeypatch):
    assert check_timer("cuda").startswith("8 readings")
    monkeypatch.setattr(timers, "LONGEST_LAUNCH_SECONDS", 0)
    with pytest.raises(Failed, match=r"a kernel with a slow launch of 8\.8 us"):
        check_timer("cuda")


def test_a_wall_timer_that_does_not_wait_for_the_gpu_fails(cuda, monkeypatch):
    monkeypatch.setattr(timing, "now", lambda device: cuda.host)
    with pytest.raises(Failed, match="by the wall clock"):
        check_timer("cuda")


@pytest.mark.slow
def test_a_cpu_timer_that_is_a_quarter_off_fails(monkeypatch):
    timed = timing.timed
    monkeypatch.setattr(timing, "timed", lambda work, device: (None, timed(work, device)[1] * 1.25))
    monkeypatch.setattr(timer_check, "_SAMPLING_SECONDS", 0.02)
    monkeypatch.setattr("gc.freeze", lambda: None)
    with pytest.raises(Failed, match="a loop"):
        check_timer("cpu")


def on_a_gpu(cases=(), kernels=()):
    records = [as_case(**case) for case in cases]
    reply = {"kernels": [dict(zip(("name", "skipped", "error"), kernel, strict=True)) for kernel in kernels]}
    return types.SimpleNamespace(
        device="cuda", readings={}, require_cuda=lambda: None, cases=lambda _: records, job=lambda *_, **__: reply
    )


def decoding(launches):
    return {"details": {"graph_launches_per_token": launches, "agreement_with_eager_db": 41}}


def generating(share, joules):
    return {
        "details": {"token_times_over_wall_time": share},
        "metrics": {"decode energy": {"unit": "", "better": None, "samples": [joules]}},
    }


@pytest.mark.parametrize(
    ("check", "trials", "passes", "words"),
    [
        (checks.llama, on_a_gpu([decoding(1.0)]), True, "41 dB"),
        (checks.llama, on_a_gpu([decoding(3.0)]), False, "3 CUDA graphs per token"),
        (checks.llama, on_a_gpu([{"flags": {"no-cuda-graphs": "one was skipped"}}]), False, "skipped"),
        (
            checks.micro,
            on_a_gpu([{"metrics": {"time": {"unit": "", "better": None, "samples": [t]}}} for t in (0.02, 0.021)]),
            True,
            "5.0%",
        ),
        (checks.llm_perf, on_a_gpu([generating(0.97, 2.5)]), True, "2.5 J"),
        (checks.llm_perf, on_a_gpu([generating(0.97, 0)]), False, "did not rise"),
        (checks.llm_perf, on_a_gpu([generating(0.4, 2.5)]), False, "40% of the wall time"),
        (checks.quantized_kernels, on_a_gpu(kernels=[("a", "too few", "no"), ("b", None, None)]), True, "(a)"),
        (checks.quantized_kernels, on_a_gpu(kernels=[("a", None, "no")]), False, "would not be skipped"),
        (checks.quantized_kernels, on_a_gpu(kernels=[("a", "too few", None)]), False, "a works"),
    ],
)
def test_what_a_gpu_reports_passes_or_fails_its_check(check, trials, passes, words):
    if passes:
        assert words in check(trials)
    else:
        with pytest.raises(Failed, match=words):
            check(trials)
