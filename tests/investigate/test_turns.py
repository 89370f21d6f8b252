"""Two live workers that take turns. A small stand-in for torch keeps each pair quick, except where the test says."""

import signal
import sys
from itertools import groupby

import psutil
import pytest

from nightbench.measure import rounds
from support.project import wait_until
from support.quick_sides import bare_python, use_small_torch

WORK = """
    import os, subprocess, sys, threading, time
    SIDE = os.environ["SIDE"]
    diary = os.open(os.environ["DIARY"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def note(what):
        os.write(diary, f"{time.monotonic_ns()} {SIDE} {what}\\n".encode())

    def case(params, device):
        {set_up}
        def run():
            note("call")
            time.sleep(0.002)
        return run
"""


def sides(project, set_up="pass", **keys):
    use_small_torch(project)
    project.write("suites/work.py", WORK.replace("{set_up}", set_up))
    project.write("suites/work.toml", {"workload": "function", "entry": "work.py:case", **keys})
    project.env["DIARY"] = str(project.root / "diary")
    project.write("pyproject.toml", {"tool": {"nightbench": {"evidence": False}}})
    pythons = [f"--{side}={bare_python(project, side)}" for side in ("base", "head")]
    return ["compare", *pythons, "--suite=work", "--json"]


def diary(project):
    """In the order of the notes' times, as the kernel may finish a write after its process was stopped."""
    lines = [line.split() for line in (project.root / "diary").read_text().splitlines()]
    return [words for _, *words in sorted(lines, key=lambda line: int(line[0]))]


@pytest.mark.slow
@pytest.mark.in_process
def test_the_sides_alternate_and_the_one_that_waits_runs_no_thread_and_no_child(project):
    set_up = """if not os.fork():
            os.setsid()
            while True:
                note("child"), time.sleep(0.002)
        notes = ((note("thread"), time.sleep(0.001)) for _ in range(10**6))
        threading.Thread(target=list, args=[notes], daemon=True).start()
        time.sleep(0.2)"""
    project.invoke(*sides(project, set_up)).expect(0)
    base, head = (run["cases"][0] for run in project.runs())
    rounds = len(base["details"]["turns"])
    assert rounds == len(head["details"]["turns"]) >= 2
    assert sum(head["details"]["turns"]) == len(head["metrics"]["time"]["samples"])
    lines = diary(project)
    assert {what for _, what in lines} == {"call", "thread", "child"}
    stretches = len(list(groupby(side for side, _ in lines)))
    # The set-up, each round and the ending give each side one stretch at most.
    assert rounds < stretches <= 2 * (rounds + 2)
    assert not project.leftovers()


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.parametrize(
    ("set_up", "why"),
    [
        ("sys.modules['nightbench_worker.timing']._free_host_bytes = lambda own: own", "do not fit in memory"),
        ("import fcntl; fcntl.flock(diary, fcntl.LOCK_EX | fcntl.LOCK_NB)", "fails while both sides are alive"),
    ],
    ids=["memory", "lock"],
)
def test_sides_that_cannot_live_together_run_one_after_the_other(project, set_up, why):
    project.invoke(*sides(project, set_up, params={"max_seconds": 0.05})).expect(0, "one after the other", why)
    for run in project.runs():
        [case] = run["cases"]
        assert (case["status"], case["pair"], "turns" in case["details"]) == ("ok", 0, False)


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.parametrize(("fault", "said"), [("os._exit(3)", "exited with code 3"), ("time.sleep(99)", "timeout")])
def test_a_side_that_breaks_in_its_turn_fails_and_the_other_keeps_its_result(project, fault, said):
    set_up = f"""if SIDE == "head":
            timing = sys.modules["nightbench_worker.timing"]
            timing.queueing.clear = lambda: {fault}"""
    flags = sides(project, set_up, params={"max_seconds": 0.05}, timeout=3 if "sleep" in fault else 60)
    [verdict] = project.invoke(*flags).expect(9).json["verdicts"]
    assert (verdict["verdict"], said in verdict["reason"]) == ("failed", True)
    assert ([run["status"] for run in project.runs()], project.leftovers()) == (["ok", "failed"], [])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_worker_and_its_children_do_not_outlive_the_task(project, how):
    set_up = """subprocess.Popen(["sleep", "999"], start_new_session=True)
        sys.modules["nightbench_worker.timing"].queueing.clear = lambda: (note("turn"), time.sleep(999))"""
    host = project.start("invoke", *sides(project, set_up))
    wait_until(
        lambda: (project.root / "diary").exists() and diary(project)[-1:] in ([["base", "turn"]], [["head", "turn"]])
    )
    assert sorted(p.status() == psutil.STATUS_STOPPED for p in project.processes("sleep 999")) == [False, True]
    host.send_signal(how)
    project.finish(host)
    wait_until(lambda: not project.leftovers())
    assert [run["status"] for run in project.runs()] == ["interrupted"] * 2


@pytest.mark.slow
@pytest.mark.in_process
def test_a_case_takes_turns_with_a_baseline_beside_it(project):
    keys = {"matrix": {"impl": ["a", "b"]}, "baseline": {"impl": "a"}, "params": {"max_seconds": 0.1}}
    project.invoke(*sides(project, **keys), "--only=*impl=b").expect(0)
    base, head = (run["cases"][-1] for run in project.runs())
    assert sum(head["details"]["turns"]) == len(head["metrics"]["speedup"]["samples"])
    starts, ends = zip(*base["details"]["timed"], *head["details"]["timed"], strict=True)
    assert max(starts) < min(ends)


SHIPPED = {
    "llama": "model=tiny max_new_tokens=8 num_samples=3 compile=false",
    "micro": "shape=4x64x64 quantization=baseline compile_mode=default max_seconds=0.1",
    "llm-perf": "model=tiny subset=unquantized dtype=float32 attention=sdpa prompt_length=8 max_seconds=0.2",
    "dynamo": "model=resnet18 layers=1 batch_size=1 max_seconds=0.1",
}


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.usefixtures("model", "shared_headers", "one_import")
@pytest.mark.parametrize(
    "suite",
    SHIPPED,
)
def test_each_shipped_workload_takes_turns(project, suite):
    project.env["NIGHTBENCH_EVIDENCE"] = "false"
    if suite == "dynamo":  # micro has the turns of compiled code, at a fraction of the cost
        project.env["TORCHDYNAMO_DISABLE"] = "1"
    flags = [f"--base={sys.executable}", f"--head={sys.executable}", f"--suite={suite}", "--fail-on=failed,missing"]
    project.invoke("compare", *flags, *(f"--set={text}" for text in SHIPPED[suite].split())).expect(0)
    base, head = (run["cases"][0] for run in project.runs())
    assert len(base["details"]["turns"]) == len(head["details"]["turns"])
    # Samples can be paired by turn only if the main metric has one for each call.
    assert sum(head["details"]["turns"]) == len(next(iter(head["metrics"].values()))["samples"])


STALLING = """
    import itertools, os, time

    def setup(params, device):
        calls, is_head = itertools.count(1), os.environ["SIDE"] == "head" and params["k"] == "b"

        def run():
            time.sleep(params["call"] * (params["factor"] if is_head else 1))
            if is_head and next(calls) % params["every"] == 0:
                time.sleep(2 * params["every"] * params["call"])

        return run
"""


@pytest.mark.slow
@pytest.mark.in_process
@pytest.mark.parametrize(
    ("call", "factor", "every", "budget"),
    [(0.001, 1.1, 100, "0.1s"), (0.003, 1, 40, "0")],
    ids=["after a glance", "in the call that warms a turn up"],
)
def test_a_rare_stall_fails_however_short_the_budget(project, monkeypatch, call, factor, every, budget):
    monkeypatch.setattr(rounds, "_MOST_IN_OVERTIME", 1 if budget != "0" else 0)
    use_small_torch(project)
    project.env["NIGHTBENCH_EVIDENCE"] = "false"
    flags = project.function_suite(
        STALLING, 5, params={"call": call, "factor": factor, "every": every}, matrix={"k": ["a", "b"]}
    )
    pythons = [f"--{side}={bare_python(project, side)}" for side in ("base", "head")]
    verdicts = (
        project.invoke("compare", *pythons, *flags, f"--budget={budget}", "--metric=time").expect(9).json["verdicts"]
    )
    assert verdicts[1]["ratio"] > 1.7
