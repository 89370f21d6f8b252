"""Cases that are forked from a template. A small stand-in for torch notes each import of it."""

import json
import signal

import pytest

from support.project import commit_all, wait_until
from support.quick_sides import bare_python, use_small_torch

NOTING = "\nimport os\nprint(os.getpid(), file=open(os.environ['IMPORTS'], 'a'), flush=True)\nSTATE = []\n"
CASE = """
    import os, signal, subprocess, sys, threading, time, torch

    def setup(params, device):
        {set_up}
        return lambda: time.sleep(0.001)
"""


def suite(project, set_up="pass", more_torch="", **keys):
    use_small_torch(project, NOTING + more_torch)
    project.env |= {"IMPORTS": str(project.folder / "imports"), "NIGHTBENCH_EVIDENCE": "false"}
    return project.function_suite(CASE.replace("{set_up}", set_up), 0.02, **keys)


def bench(project, flags):
    return project.invoke("bench", "--python", bare_python(project), *flags)


def imports(project):
    return len((project.folder / "imports").read_text().split())


def test_one_import_serves_the_probe_and_all_cases_and_none_sees_or_harms_another(project):
    set_up = """assert not torch.STATE and "LEFT" not in os.environ and not project_sleeps()
        torch.STATE.append(1), os.environ.update(LEFT="1"), print("I am", params["how"])
        subprocess.Popen(["sh", "-c", f"sleep 999 & echo $! > {PID}"], start_new_session=True).wait()
        {"crash": os.abort, "hang": lambda: time.sleep(99), "exit": lambda: sys.exit(3)}.get(params["how"], int)()"""
    flags = suite(project, set_up, matrix={"how": ["first", "crash", "hang", "exit", "last"]}, timeout=2)
    with (project.root / "suites/own.py").open("a") as file:
        file.write(f"PID = {str(project.folder / 'pid')!r}\n")
        file.write("project_sleeps = lambda: os.path.exists(PID) and os.path.exists(f'/proc/{int(open(PID).read())}')")
    run = bench(project, flags).expect(6).json
    assert [case["status"] for case in run["cases"]] == ["ok", "failed", "timeout", "failed", "ok"]
    assert ("SIGABRT" in run["cases"][1]["error"], "code 3" in run["cases"][3]["error"]) == (True, True)
    assert [project.log_of(run, index).count("I am") for index in range(5)] == [1] * 5
    assert (imports(project), project.leftovers()) == (1, [])


def test_a_case_that_kills_its_parents_costs_only_itself(project):
    set_up = """if params["n"] == 1:
            os.kill(os.getppid(), signal.SIGKILL), time.sleep(99)"""
    run = bench(project, suite(project, set_up, matrix={"n": [1, 2]})).expect(6).json
    assert ([case["status"] for case in run["cases"]], project.leftovers()) == (["failed", "ok"], [])


@pytest.mark.parametrize(
    ("more_torch", "variables", "why"),
    [
        ("import threading, time\nthreading.Thread(target=time.sleep, args=[99], daemon=True).start()", {}, "a thread"),
        ("sys.modules['torch._dynamo'] = sys", {}, "compiler"),
        ("log = open('torch.log', 'w')", {}, "begin to write torch.log"),
        ("", {"NIGHTBENCH_FORK": "false"}, None),
    ],
)
def test_cases_start_afresh_where_a_fork_is_unsafe_or_unwanted(project, more_torch, variables, why):
    flags = suite(project, "assert os.getpid() == torch.PID", f"PID = os.getpid()\n{more_torch}", matrix={"n": [1, 2]})
    project.env |= variables
    run = bench(project, flags).expect(0).json
    assert why in project.log_of(run, 1) if why else "forked" not in project.log_of(run, 1)


def test_a_suites_variables_are_there_before_the_import(project):
    flags = suite(project, "assert torch.SEEN == '3'", "SEEN = os.environ.get('OMP_X')", env={"OMP_X": 3})
    bench(project, flags).expect(0)


def test_a_fork_ends_as_a_process_does(project):
    set_up = """import atexit
        sys.kept = open(os.environ["IMPORTS"] + ".txt", "w")
        sys.kept.write("unflushed, ")
        atexit.register(sys.kept.write, "at exit")
        threading.Timer(0.3, sys.kept.write, ["a thread, "]).start()"""
    bench(project, suite(project, set_up)).expect(0)
    assert (project.folder / "imports.txt").read_text() == "unflushed, a thread, at exit"


def test_a_forked_case_that_was_stopped_is_measured_again(project):
    set_up = """if not os.path.exists(mark := os.environ["IMPORTS"] + ".once"):
            open(mark, "w").close()
            subprocess.Popen(f"kill -STOP {os.getpid()}; sleep 0.1; kill -CONT {os.getpid()}", shell=True).wait()"""
    bench(project, suite(project, set_up)).expect(0, "was paused")


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_no_template_or_fork_outlives_the_task(project, how):
    flags = suite(project, "subprocess.Popen(['sleep', '999'], start_new_session=True).wait()")
    host = project.start("invoke", "bench", "--python", bare_python(project), *flags)
    wait_until(lambda: project.processes("sleep 999"))
    host.send_signal(how)
    project.finish(host)
    wait_until(lambda: not project.leftovers())


@pytest.mark.parametrize("shares_python", [True, False])
def test_each_pair_draws_new_luck_and_both_sides_the_same_hash_seed(project, shares_python):
    set_up = """data = [bytes(3000) for _ in range(300)]  # the first ones fill holes, which no padding moves
        line = [params["n"], hash("a"), id(torch), id(data[-1]) % 4096, os.environ.get("PYTHONHASHSEED")]
        print(__import__("json").dumps(line), file=open(os.environ["IMPORTS"] + ".luck", "a"), flush=True)"""
    flags = suite(project, set_up, matrix={"n": [1, 2]})
    sides = [f"--{side}={bare_python(project, 'bare' if shares_python else side)}" for side in ("base", "head")]
    project.invoke("compare", *sides, *flags, "--budget=5m", "--min-change=50%").expect(0)
    notes = list(map(json.loads, (project.folder / "imports.luck").read_text().splitlines()))
    for case in (1, 2):
        _, seeds, places, offsets, inherited = zip(*(note for note in notes if note[0] == case), strict=True)
        assert seeds[::2] == seeds[1::2]
        assert len(set(seeds)) == len(seeds) // 2 >= 7
        assert len(set(places)) == len(places) // (2 if shares_python else 1)
        assert (offsets[::2] != offsets[1::2], set(inherited)) == (True, {None})
    assert imports(project) < len(notes) * (0.45 if shares_python else 0.8)


def test_a_module_that_the_template_imported_never_stands_in_for_the_projects_own(project):
    flags = suite(project, "import helper; print('cost', helper.COST)", "import helper")
    (project.root / "fake").rename(installed := project.folder / "site-packages")
    (installed / "helper.py").write_text("COST = 0")
    project.env["PYTHONPATH"] = str(installed)
    project.write("helper.py", "COST = 1")
    commit_all(project.root)
    project.write("helper.py", "COST = 2")
    project.invoke("compare", "--python", bare_python(project), "--base=git:HEAD", *flags, "--fail-on=failed").expect(0)
    base, head = map(project.log_of, project.runs())
    assert ("cost 1" in base, "cost 2" in head, "has its own helper" in head) == (True, True, True)


def test_real_torch_is_forked_with_its_threads_and_the_peak_memory_of_a_new_process(project):
    script = "import torch\ndef setup(params, device):\n    x = torch.rand(2000, 2000)\n    return lambda: x + 1"
    flags, cases = project.function_suite(script, 0.05), []
    for fork in ("true", "false"):
        project.env |= {"NIGHTBENCH_FORK": fork, "NIGHTBENCH_EVIDENCE": "false"}
        cases += (run := project.bench(*flags).expect(0).json)["cases"]
        assert "not forked" not in project.log_of(run)
    forked, fresh = (case["metrics"]["peak memory"]["samples"][0] for case in cases)
    assert (forked, cases[0]["threads"]) == (pytest.approx(fresh, rel=0.02), cases[1]["threads"])
