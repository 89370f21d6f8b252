"""Tuning and evidence, through the real pynvml and a simulated driver."""

import os
import signal
import subprocess
import sys

import pytest

from support.gpus import A100, H100, NOT_SUPPORTED, ON_THE_CARD, UNKNOWN_ERROR, uuid
from support.project import wait_until
from support.scenario import Scenario

# Plays the GPU's part: writes readings, waits for a few samples, and takes them back.
ACT = (
    ON_THE_CARD
    + """
    readings = json.loads(sys.argv[1])
    print("visible:", os.environ.get("CUDA_VISIBLE_DEVICES"))
    for name, value in readings.items():
        (card / name).write_text(str(os.getpid() if value == "mine" else value))
    wait_for_samples(4 if readings else 0)
    for name in readings.keys() - {"lost"}:
        (card / name).unlink()
"""
)


def act(project, *flags, readings="{}", code=0):
    return project.bench(*project.script_suite("act", ACT, [readings]), *flags, "--json").expect(code).json


def locked(gpus):
    return [gpu["locked"] for gpu in gpus.settings()]


@pytest.mark.in_process
def test_tune_gpu_with_no_gpu_says_one_line(project):
    result = project.invoke("tune-gpu").expect(4, "no GPU to tune")
    assert len(result.output.splitlines()) == 1
    project.invoke("reset-gpu").expect(0, "Nothing to undo")


def test_tuning_lasts_through_a_chain_until_it_is_reset(project, gpus):
    gpus.set(1, persistence=1, app_clock=1200, power_limit=350_000)
    before = gpus.settings()
    project.invoke("tune-gpu", "--clock", "1280", "--app-clocks", "1215,1410", "--power-limit", "300").expect(
        0, "snapped to the nearest, 1275 MHz"
    )
    project.invoke("tune-gpu", "--clock", "900").expect(0)
    tuned = [{"persistence": 1, "locked": 900, "app_clock": 1410, "power_limit": 300_000}] * 2
    assert gpus.settings() == tuned
    assert "locked clock 900 MHz" in act(project)["machine"]["clock_policy"]
    assert "were not applied" in act(project, "--clock", "1000")["warnings"][0]
    project.bench("--suite", "act", "--clock", "1000", "--tune", "require").expect(4, "reset-gpu")
    assert gpus.settings() == tuned
    project.invoke("reset-gpu").expect(0)
    assert (gpus.settings(), project.leftovers()) == (before, [])
    for clocks in (["--app-clocks", "1215,1410", "--power-limit", "300"], ["--clock", "900"]):
        project.invoke("tune-gpu", *clocks).expect(0)
    assert gpus.settings() == tuned
    project.invoke("cleanup").expect(0)
    assert (gpus.settings(), project.leftovers()) == (before, [])
    assert act(project)["machine"]["clock_policy"] == "locked clock 1095 MHz"


def test_with_no_clock_given_a_sustainable_one_is_chosen_and_explained(project):
    project.gpus.add(A100, H100)
    project.invoke("tune-gpu").expect(0, "default application clock", "75% of the 1980 MHz")
    assert locked(project.gpus) == [1095, 1485]
    project.invoke("reset-gpu", "--gpus", "1").expect(0)
    assert locked(project.gpus) == [1095, 0]


def test_clocks_per_gpu_model_come_from_the_settings(project):
    project.gpus.add(A100, H100)
    project.write(
        "pyproject.toml", {"tool": {"nightbench": {"gpu": {"*A100*": {"clock": 1275}, "*H100*": {"clock": 1500}}}}}
    )
    run = act(project, "--gpus", "all")
    assert [gpu["sm_mhz"][0] for gpu in run["cases"][0]["telemetry"]["gpus"]] == [1275, 1500]
    assert [gpu["capability"] for gpu in run["machine"]["gpus"]] == [[8, 0], [9, 0]]


@pytest.mark.parametrize(
    ("visible", "flags", "used"),
    [(None, [], [0]), ("1", [], [1]), ("1,0", [], [1, 0]), (uuid(1)[:12], [], [1]), ("1,7,0", [], [1]), ("", [], []),
     ("1,0", ["--device", "cuda:1"], [0]), (None, ["--gpus", uuid(1)], [1]), (None, ["--device", "cpu"], [])],
)  # fmt: skip
def test_only_the_gpus_in_use_are_touched_and_the_case_gets_their_uuids(project, gpus, visible, flags, used):
    if visible is not None:
        project.env["CUDA_VISIBLE_DEVICES"] = visible
    run = act(project, *flags)
    assert [index for index in (0, 1) if gpus.get(index, "changes")] == sorted(used)
    assert f"visible: {','.join(map(uuid, used))}\n" in project.log_of(run)
    assert locked(gpus) == [0, 0]


def test_a_bad_gpu_or_power_limit_changes_nothing(project, gpus):
    project.invoke("tune-gpu", "--gpus", "5").expect(4, uuid(1))
    project.invoke("tune-gpu", "--power-limit", "900").expect(4, "100 to 400 W")
    assert not gpus.get(0, "changes")


@pytest.mark.parametrize("error", [UNKNOWN_ERROR, NOT_SUPPORTED, 26])
def test_tuning_that_fails_half_way_is_undone(project, gpus, error):
    project.invoke("tune-gpu", "--gpus", "0", "--clock", "900").expect(0)
    before = gpus.settings()
    gpus.fail(1, "SetGpuLockedClocks", error)
    project.invoke("tune-gpu", "--clock", "1275").expect(4, "GPU 1")
    assert gpus.settings() == before


def test_a_killed_tune_gpu_is_undone(project, gpus):
    before = gpus.settings()
    gpus.path(1, "hang.nvmlDeviceSetGpuLockedClocks").touch()
    process = project.start("invoke", "tune-gpu")
    wait_until(lambda: gpus.get(1, "locked"))
    process.kill()
    project.finish(process)
    assert gpus.settings() == before


def test_the_three_modes_without_permission(project, gpus):
    gpus.set(None, no_permission=1)
    run = act(project)
    assert "going on untuned" in run["warnings"][0] and "sudo -n nvidia-smi" in run["warnings"][0]
    assert run["machine"]["clock_policy"] == "untuned"
    project.bench("--suite", "act", "--tune", "require").expect(4, "no permission")
    gpus.set(None, no_permission=0)
    assert not act(project, "--tune", "off")["warnings"]
    assert not gpus.get(0, "changes") and not project.leftovers()


@pytest.mark.parametrize("phase", ["measuring", "tuning"])
def test_without_root_sudo_tunes_and_the_guardian_restores_through_it(project, gpus, phase):
    gpus.set(None, no_permission=1, sudo_allowed=1)
    scenario = Scenario(project, "invoke").hold_in(phase)
    scenario.send(signal.SIGKILL, "invoke")
    scenario.finish()
    scenario.assert_clean()
    calls = gpus.path(None, "sudo.log").read_text()
    for call in ("0 -lgc 1275,1275", "0 -rgc", "0 -ac 1215,1200", "1 -rac", "1 -pl 350", "1 -pm 0"):
        assert f"-n nvidia-smi -i {uuid(int(call[0]))}{call[1:]}\n" in calls


def test_an_old_driver_gives_unknowns_not_zeros(project, gpus):
    project.env["LD_LIBRARY_PATH"] = str(project.simulator / "old")
    for function in ("GetPowerUsage", "GetUtilizationRates", "SetPersistenceMode", "GetSupportedMemoryClocks"):
        gpus.fail(0, function, NOT_SUPPORTED)
    [case] = act(project, readings='{"reasons": 64}')["cases"]
    [telemetry] = case["telemetry"]["gpus"]
    assert set(telemetry["power_w"]) == set(telemetry["utilisation_percent"]) == {None}
    assert set(telemetry["sm_mhz"]) == {1095}
    assert list(case["flags"]) == ["throttled"]


@pytest.mark.parametrize(
    ("readings", "flag", "reason"),
    [
        ('{"reasons": 3, "pid": "mine", "pid_memory": 5000000000, "memory": 5000000000, "utilisation": 99}', None, ""),
        ('{"reasons": 64}', "throttled", "hardware thermal slowdown"),
        (f'{{"pid": {os.getpid()}}}', "shared", "used it during the case"),
        ('{"pid": "mine", "pid_memory": 1000000000, "memory": 9000000000}', "shared", "no visible process"),
    ],
    ids=["alone", "throttled", "visible-neighbour", "hidden-neighbour"],
)
def test_what_happens_during_a_case_is_stored_and_flagged(project, gpus, readings, flag, reason):
    [case] = act(project, readings=readings)["cases"]
    assert (case["status"], list(case["flags"])) == ("ok", [flag] if flag else [])
    assert reason in case["flags"].get(flag, "")
    [telemetry] = case["telemetry"]["gpus"]
    assert len(telemetry["seconds"]) >= 3
    assert (telemetry["temperature_c"][0], telemetry["power_w"][0], telemetry["memory_mhz"][0]) == (35, 60, 1215)


def test_a_neighbour_in_another_container_shows_in_memory(project, gpus):
    gpus.set(0, memory=3_000_000_000)
    assert "3.0 GB" in act(project)["cases"][0]["flags"]["shared"]


def test_a_lock_that_no_longer_holds_is_flagged(project, gpus):
    project.invoke("tune-gpu", "--clock", "900").expect(0)
    assert not act(project)["cases"][0]["flags"]
    gpus.set(0, locked=0)
    assert "1095 MHz, above its lock of 900" in act(project)["cases"][0]["flags"]["unlocked"]


def test_an_idle_desktop_is_no_neighbour(project, gpus):
    gpus.set(0, memory=1200 << 20, desktop_memory=1100 << 20)
    assert not act(project)["cases"][0]["flags"]


def test_a_card_in_mig_mode_is_not_tuned_and_its_other_instances_are_no_neighbours(project, gpus):
    gpus.set(0, mig=1)
    project.invoke("tune-gpu", "--gpus=0").expect(4, "MIG mode")
    gpus.path(7, "").mkdir()
    gpus.set(7, instance=1)
    gpus.set(0, memory=30 << 30, pid=os.getpid())
    project.env["CUDA_VISIBLE_DEVICES"] = "MIG-7"
    run = act(project)
    assert ("MIG mode" in run["warnings"][0], run["cases"][0]["flags"], gpus.get(0, "changes")) == (True, {}, 0)
    assert "visible: MIG-7" in project.log_of(run)


def test_a_lost_gpu_keeps_the_results_and_the_journal(project, gpus):
    run = act(project, "--gpus", "0,1", readings='{"lost": 1}', code=8)
    assert "gpu-lost" in run["cases"][0]["flags"]
    assert locked(gpus) == [1095, 0]
    gpus.set(0, lost=0)
    project.invoke("cleanup").expect(0)
    assert locked(gpus) == [0, 0]


def test_a_second_run_waits_for_the_gpu_and_says_for_whom(project, gpus):
    first = Scenario(project, "invoke").hold_in("measuring")
    suite = project.script_suite("quick", "pass")
    project.bench(*suite, "--gpu-wait", "0.3s").expect(4, f"(pid {first.process.pid}, since", "gave up")
    second = project.start("invoke", "bench", "--python", sys.executable, *suite, "--clock", "900")
    assert any("waiting up to" in line for line in iter(second.stdout.readline, ""))
    assert locked(gpus) == [1275, 1275]
    first.send(signal.SIGKILL, "invoke")
    project.finish(second).expect(0)
    first.finish()
    first.assert_clean()
    assert set(project.runs()[-1]["cases"][0]["telemetry"]["gpus"][0]["sm_mhz"]) == {900}


def test_locks_are_open_to_other_users_whatever_the_umask(project, gpus):
    project.invoke("tune-gpu", "--gpus", "0", umask=0o077).expect(0)
    locks = project.state / "locks"
    assert [oct(path.stat().st_mode)[-4:] for path in (locks, *locks.iterdir())] == ["1777", "0666", "0666"]
    assert oct(next(project.state.glob("journal-*")).stat().st_mode)[-3:] == "700"


def test_reset_gpu_does_not_move_the_clocks_under_a_live_run(project, gpus):
    project.invoke("tune-gpu", "--clock", "1275").expect(0)
    scenario = Scenario(project, "invoke").hold_in("measuring")
    project.invoke("reset-gpu").expect(8, "is using the GPU")
    assert locked(gpus) == [1275, 1275]
    scenario.let_cases_finish()
    scenario.finish().expect(0)


def test_a_cpu_run_records_the_load_and_flags_a_busy_machine(project):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in os.sched_getaffinity(0)]
    try:
        [case] = (
            project.bench(*project.script_suite("nap", "import time; time.sleep(0.6)"), "--json")
            .expect(0)
            .json["cases"]
        )
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
    assert "other processes used" in case["flags"]["busy"]
    assert {"governor", "load_before", "steal_percent"} <= set(case["telemetry"]["cpu"])
