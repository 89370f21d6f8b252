"""Hosts with several GPUs, on the simulator."""

import os
import sys

import pytest

from support.gpus import A100, H100, uuid
from support.project import REPOSITORY, wait_until

SHOW = "import os; print('visible:', os.environ['CUDA_VISIBLE_DEVICES'], os.environ.get('CUDA_DEVICE_ORDER'))"
HOLD = """
    import os, pathlib, time
    pathlib.Path(os.environ["CUDA_VISIBLE_DEVICES"]).touch()
    while not os.path.exists("go on"):
        time.sleep(0.01)
"""
CHAIN = """
    import os, pathlib, sys, time, nightbench
    card = pathlib.Path(os.environ["NVML_SIMULATOR"], "1")
    serve = "import os, sys, time; print(os.getpid(), 5 * 10**9, file=open(sys.argv[1], 'w')); time.sleep(99)"
    with nightbench.chain() as night:
        night.start([sys.executable, "-c", serve, str(card / "processes")])
        while not (card / "processes").exists() or not (card / "processes").read_text():
            time.sleep(0.01)
        (card / "memory").write_text("5000000000"), (card / "utilisation").write_text("90")
        night.bench(python=sys.executable, suite="show", gpu_wait=0)
"""


def cards_of(run):
    return [gpu["index"] for gpu in run["machine"]["gpus"]]


def test_runs_started_together_use_a_card_each_and_none_takes_another_model(project):
    project.gpus.add(A100, H100, A100)
    suite = project.script_suite("hold", HOLD)
    both = [project.start("invoke", "bench", "--python", sys.executable, *suite) for _ in range(2)]
    wait_until(lambda: all((project.root / "suites" / uuid(index)).exists() for index in (0, 2)))
    assert [card["locked"] for card in project.gpus.settings()] == [1095, 0, 1095]
    project.bench(*suite, "--gpu-wait", "0").expect(4, "GPU 0 (Simulated A100) is in use", "GPU 2", "gave up")
    project.write("suites/go on", "")
    for process in both:
        project.finish(process).expect(0)
    assert sorted(cards_of(run) for run in project.runs() if run["status"] == "ok") == [[0], [2]]


def test_a_card_that_others_compute_on_is_passed_over_or_waited_for(project, gpus):
    gpus.set(0, utilisation=80, pid=os.getpid())
    suite = project.script_suite("show", SHOW)
    run = project.bench(*suite, "--json").expect(0).json
    assert (cards_of(run), run["cases"][0]["flags"]) == ([1], {})
    project.bench(*suite, "--gpus", "0", "--gpu-wait", "0").expect(4, "busy with another program's work")
    assert not gpus.get(0, "changes")
    waiting = project.start("invoke", "bench", "--python", sys.executable, *suite, "--gpus", "0")
    assert any("waiting up to" in line for line in iter(waiting.stdout.readline, ""))
    gpus.set(0, pid=0, utilisation=0)
    project.finish(waiting).expect(0)
    assert not project.runs()[-1]["cases"][0]["flags"]


def test_work_that_begins_between_two_cases_is_waited_for(project, gpus):
    script = "import os, pathlib; pathlib.Path(os.environ['NVML_SIMULATOR'], '0/utilisation').write_text('70')"
    project.bench(*project.script_suite("two", script, matrix={"n": [1, 2]}), "--gpu-wait", "0").expect(4, "gave up")
    first, second = project.runs()[0]["cases"]
    assert ("70% busy" in first["flags"]["shared"], second["status"]) == (True, "interrupted")


def test_a_chain_measures_on_the_card_of_its_own_busy_server(project, gpus):
    project.script_suite("show", SHOW)
    project.write("night.py", CHAIN)
    project.env["PYTHONPATH"] = os.pathsep.join([str(project.root), str(REPOSITORY / "bench")])
    project.finish(project.start("night")).expect(0)
    [run] = project.runs()
    assert (cards_of(run), run["cases"][0]["flags"]) == ([1], {})


def test_a_run_does_not_leave_the_card_that_was_tuned_for_it(project, gpus):
    gpus.set(0, utilisation=80)
    bench = ["bench", "--python", sys.executable, *project.script_suite("show", SHOW), "--gpu-wait", "0"]
    project.invoke("tune-gpu", "--clock", "900", *bench).expect(0)
    [run] = project.runs()
    assert (cards_of(run), run["machine"]["clock_policy"]) == ([1], "locked clock 900 MHz")
    project.invoke("tune-gpu", "--gpus", "0", "--clock", "900").expect(0)
    project.invoke(*bench).expect(4, "GPU 0")


@pytest.mark.parametrize(
    ("variables", "flags", "used", "visible"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1"}, [], [1], "1 PCI_BUS_ID"),
        ({"CUDA_VISIBLE_DEVICES": "{card}"}, ["--gpus", "all"], [0, 1], "1 PCI_BUS_ID"),
        ({"CUDA_VISIBLE_DEVICES": ""}, [], [], " None"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, ["--device", "cpu"], [], " None"),
        ({"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ["--gpus", "1"], [1], "1 PCI_BUS_ID"),
    ],
)
def test_the_card_that_a_suite_names_is_the_one_that_is_locked(project, gpus, variables, flags, used, visible):
    suite = project.script_suite("show", SHOW, env=variables, params={"card": 1})
    run = project.bench(*suite, *flags, "--json").expect(0).json
    assert [index for index in (0, 1) if gpus.get(index, "changes")] == used
    assert f"visible: {visible}\n" in project.log_of(run)


def test_a_suite_that_names_another_card_than_the_flag_is_refused(project, gpus):
    suite = project.script_suite("show", SHOW, env={"CUDA_VISIBLE_DEVICES": "1"})
    project.bench(*suite, "--gpus", "0", "--tune", "require").expect(2, "show.toml", "GPU 1", "this run has GPU 0")


def test_two_runs_that_took_different_cards_are_compared_on_one(project, gpus):
    suite = project.script_suite("show", SHOW)
    first = project.bench(*suite, "--json").expect(0).json
    gpus.set(0, utilisation=80)
    second = project.bench(*suite, "--json").expect(0).json
    project.invoke("compare", "--base", first["id"], "--head", second["id"], *suite, "--gpu-wait", "0").expect(0)
    assert sorted(map(cards_of, project.runs())) == [[0], [1], [1], [1]]


def test_an_env_specs_card_is_used_and_ranks_get_a_card_each(project):
    project.gpus.add(A100, A100, A100)
    project.write(
        "envspecs/second.toml", {"from": f"venv:{sys.prefix}", "env": {"CUDA_VISIBLE_DEVICES": "2"}, "suites": ["show"]}
    )
    project.script_suite("show", SHOW)
    assert "set GPU 2" in project.invoke("bench", "--env", "second", "--plan", "--offline").expect(0).output
    project.write("suites/ranks.toml", {"workload": "function", "entry": "show.py:main", "processes": 2})
    project.bench("--suite", "ranks", "--plan").expect(0, "set GPU 0", "set GPU 1", "in use, GPU 2")
