"""Whatever ends a run: settings as before, no process left, a non-zero exit, finished cases readable."""

import itertools
import json
import os
import signal
import time
from contextlib import suppress
from unittest import mock

import pytest

import nightbench
from support.gpus import UNKNOWN_ERROR
from support.needs import on_small_disk
from support.project import wait_until
from support.scenario import PHASES, Scenario

pytestmark = pytest.mark.usefixtures("gpus")
STATUSES = {
    "tuning": ["interrupted", "pending", "pending"],
    "measuring": ["interrupted", "ok", "interrupted"],
    "uploading": ["ok", "ok", "ok"],
}
TOOLS = {"nox": "nox", "invoke": "invoke", "group": "nox", "invoke-under-nox": "nox"}


def matrix():
    """KILL meets every target in every phase. Of the others, each pair of signal, target and phase occurs."""
    for row, ending in enumerate(("INT", "INT-twice", "TERM", "HUP")):
        for column, target in enumerate(TOOLS):
            yield ending, target, PHASES[(row + column) % len(PHASES)]
    yield from itertools.product(["KILL"], TOOLS, PHASES)


@pytest.mark.parametrize(("ending", "target", "phase"), list(matrix()))
def test_a_signal(project, ending, target, phase):
    number, receiver = signal.Signals[f"SIG{ending.split('-')[0]}"], target.removesuffix("-under-nox")
    scenario = Scenario(project, TOOLS[target]).hold_in(phase)
    scenario.send(number, receiver)
    if ending == "INT-twice":
        time.sleep(0.01)
        with suppress(ProcessLookupError, IndexError):
            scenario.send(number, receiver)
    if phase == "tuning":
        time.sleep(1.0 if target == "nox" else 0.1)  # for the signal to reach the host
        scenario.release()
    scenario.finish().expect(-9 if number == signal.SIGKILL and target != "invoke-under-nox" else 128 + number)
    scenario.assert_clean(STATUSES[phase])
    assert not nightbench.load_runs(scenario.copy)


class TestFailuresAndTimeouts:
    def test_failure_while_tuning(self, project):
        project.gpus.fail(1, "SetGpuLockedClocks", UNKNOWN_ERROR)
        scenario = Scenario(project, "nox", "--tune", "require").start()
        scenario.finish().expect(4, "cannot set the locked clock of GPU 1")
        assert project.gpus.get(0, "changes")
        scenario.assert_clean(STATUSES["tuning"])

    def test_failure_while_measuring(self, project):
        scenario = Scenario(project, "invoke").hold_in("measuring")
        project.write("suites/fail", "")
        scenario.let_cases_finish()
        scenario.finish().expect(6)
        scenario.assert_clean(["failed", "ok", "failed"])

    def test_failure_while_uploading(self, project):
        scenario = Scenario(project, "nox").hold_in("measuring")
        scenario.copy.write_text("in the way")
        scenario.let_cases_finish()
        scenario.finish().expect(7, "The run is safe")
        scenario.assert_clean(STATUSES["uploading"])

    def test_timeout_of_a_case(self, project):
        scenario = Scenario(project, "invoke", "--set", "timeout=3").hold_in("measuring")
        scenario.finish().expect(6)
        scenario.assert_clean(["failed", "ok", "timeout"])

    @pytest.mark.parametrize(("tool", "phase"), [("invoke", "tuning"), ("nox", "measuring"), ("invoke", "uploading")])
    def test_timeout_of_the_whole_job(self, project, tool, phase):
        scenario = Scenario(project, tool, wrapper=["timeout", "--kill-after=1", "600"]).hold_in(phase)
        scenario.process.send_signal(signal.SIGALRM)  # how timeout(1) learns that its time is up
        assert scenario.finish().code != 0
        scenario.assert_clean(STATUSES[phase])


@pytest.mark.parametrize("use_exec", [True, False])
def test_githubs_cancel_sequence(project, use_exec):
    """INT, TERM and KILL go to the step's shell alone. Then all that carries the tracking id is killed."""
    project.env["RUNNER_TRACKING_ID"] = "github_1"
    shell = ["bash", "-c", 'exec "$@"' if use_exec else '"$@"; exit $?', "step"]
    scenario = Scenario(project, "nox", wrapper=shell).hold_in("measuring")
    for number, patience in ((signal.SIGINT, 7.5 if use_exec else 0.2), (signal.SIGTERM, 2.5), (signal.SIGKILL, 1)):
        scenario.process.send_signal(number)
        with suppress(Exception):
            scenario.process.wait(patience)
    for process in project.processes():
        with suppress(Exception):
            if "RUNNER_TRACKING_ID" in process.environ():
                process.kill()
    assert scenario.finish().code == (130 if use_exec else -signal.SIGTERM)
    scenario.assert_clean(STATUSES["measuring"])


def test_term_to_every_process_at_once_as_slurm_sends_it(project):
    scenario = Scenario(project, "nox").hold_in("measuring")
    for process in project.processes():
        with suppress(Exception):
            process.terminate()
    scenario.finish().expect(143)
    scenario.assert_clean()


def test_a_closed_stdout(project):
    reader, writer = os.pipe()
    scenario = Scenario(project, "invoke", stdout=writer).hold_in("measuring")
    os.close(reader)
    os.close(writer)
    scenario.let_cases_finish()
    scenario.finish().expect(141)
    scenario.assert_clean(["interrupted", "ok", "ok"])


def test_a_full_disk_under_the_results_and_the_journal(project, gpus):
    before, disk = gpus.settings(), project.folder / "disk"
    project.env["NIGHTBENCH_STATE_DIR"] = str(disk / "state")
    script = "import sys; print('x' * int(sys.argv[1]))"
    suite = project.script_suite("fill", script, ["{size}"], matrix={"size": [1, 5_000_000, 2]})
    project.bench(*suite, "--results", disk / "runs", wrapper=on_small_disk(disk, "1m")).expect(6, "the disk is full")
    assert gpus.get(0, "changes") and gpus.settings() == before
    assert not project.processes()
    [run] = nightbench.load_runs(project.folder / "disk.after/runs")
    assert [run["status"], *(case["status"] for case in run["cases"])] == [
        "interrupted",
        "ok",
        "interrupted",
        "pending",
    ]


def kill_host_and_guardian(project):
    scenario = Scenario(project, "invoke").hold_in("measuring")
    guardian = project.guardian()
    guardian.suspend()
    scenario.process.kill()
    scenario.process.wait()
    guardian.kill()
    scenario.finish()
    assert project.gpus.get(0, "locked") == 1275 and project.processes()
    return scenario


@pytest.mark.parametrize("finisher", ["cleanup", "bench"])
def test_when_the_guardian_is_killed_too_the_next_task_finishes_the_job(project, finisher):
    scenario = kill_host_and_guardian(project)
    assert project.runs()[0]["status"] == "interrupted"
    project.invoke("cleanup", "--plan").expect(0, "restore locked clock")
    assert project.gpus.get(0, "locked") == 1275
    if finisher == "cleanup":
        project.invoke("cleanup").expect(0, "restore locked clock")
    else:
        project.bench(*project.script_suite("quick", "pass"), "--results", "other").expect(0, "after an earlier run")
    scenario.assert_clean(STATUSES["measuring"])
    assert json.loads(next(project.results.glob("*/run.json")).read_text())["status"] == "interrupted"


def test_when_only_the_guardian_is_killed_the_host_cleans_up(project):
    scenario = Scenario(project, "invoke").hold_in("measuring")
    project.guardian().kill()
    scenario.finish().expect(6, "guardian process was killed")
    scenario.assert_clean(STATUSES["measuring"])


def test_settings_from_before_a_reboot_are_not_restored(project, gpus):
    kill_host_and_guardian(project)
    for path in project.state.glob("journal-*/*/*.entry"):
        entry = json.loads(path.read_text())
        path.write_text(json.dumps(entry | {"data": entry["data"] | {"boot_id": "an earlier one"}}))
    project.invoke("cleanup").expect(0)
    assert gpus.get(0, "locked") == 1275
    assert not project.leftovers()


def test_a_failing_step_exits_8_stays_in_the_journal_and_stops_no_other(project, gpus):
    scenario = Scenario(project, "nox").hold_in("measuring")
    gpus.fail(1, "ResetGpuLockedClocks", UNKNOWN_ERROR)
    scenario.let_cases_finish()
    scenario.finish().expect(8, "restore locked clock of GPU-00000001")
    assert gpus.settings() == [scenario.before[0], scenario.before[1] | {"locked": 1275}]
    assert len(nightbench.load_runs(scenario.copy)) == 1
    project.invoke("cleanup").expect(8)
    gpus.fail(1, "ResetGpuLockedClocks", 0)
    project.invoke("cleanup").expect(0)
    scenario.assert_clean(STATUSES["uploading"])


def test_cleanup_leaves_a_live_run_alone(project, gpus):
    scenario = Scenario(project, "invoke").hold_in("measuring")
    tuned, processes = gpus.settings(), project.processes()
    project.invoke("cleanup").expect(0, "Nothing to undo")
    project.invoke("reset-gpu").expect(0, "Nothing to undo")
    project.invoke("bench", "--resume", "latest").expect(2, "still going on")
    assert (gpus.settings(), project.runs()[0]["status"]) == (tuned, "running")
    assert all(process.is_running() for process in processes)
    scenario.let_cases_finish()
    scenario.finish().expect(0)
    scenario.assert_clean(STATUSES["uploading"])


def test_hup_is_ignored_under_nohup(project):
    scenario = Scenario(project, "nox", wrapper=["nohup"]).hold_in("measuring")
    scenario.send(signal.SIGHUP, "group")
    scenario.let_cases_finish()
    scenario.finish().expect(0)


def test_a_killed_run_is_resumed_only_as_it_was(project):
    scenario = Scenario(project, "invoke").hold_in("measuring")
    scenario.send(signal.SIGKILL, "invoke")
    scenario.finish()
    wait_until(lambda: not project.processes())
    scenario.let_cases_finish()
    [interrupted] = project.runs()

    project.write("extra/extra-1.0.dist-info/METADATA", "Name: extra\nVersion: 1.0\n")
    with mock.patch.dict(project.env, PYTHONPATH=str(project.root / "extra")):
        project.bench("--resume", "latest").expect(3, "extra was absent and is 1.0")
    assert project.runs() == [interrupted]
    project.invoke("bench", "--resume", "latest", "--set", "step=third").expect(2, "cases have changed")
    project.invoke("bench", "--resume", "latest", "--clock", "900").expect(4, "its clocks were")
    assert project.runs()[0]["cases"] == interrupted["cases"]

    run = project.invoke("bench", "--resume", interrupted["id"], "--json").expect(0).json
    assert [run] == project.runs()
    assert (run["id"], run["status"]) == (interrupted["id"], "ok")
    assert run["cases"][0] == interrupted["cases"][0]
    assert project.log_of(run).count("working on") == 1
