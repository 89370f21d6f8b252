"""The chain from outside: cases, secrets, plans and uploads."""

import json
import os
import pty
import signal

import pytest

import nightbench
from support.wheels import add_wheel

FATES = """
    import os, signal, sys, time
    print("hello from", sys.argv[1])
    if sys.argv[1] == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if sys.argv[1] == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    sys.exit("it went wrong" if sys.argv[1] == "fail" else 0)
"""


def test_a_crashing_or_hanging_case_costs_that_case_only(project):
    suite = project.script_suite(
        "fates", FATES, ["{fate}"], timeout=2, matrix={"fate": ["crash", "hang", "fail", "fine"]}
    )
    result = project.bench(*suite, "--upload", "copy").expect(6, "3 of 4 cases failed", "SIGSEGV", "it went wrong")
    [run] = project.runs()
    assert [case["status"] for case in run["cases"]] == ["failed", "timeout", "failed", "ok"]
    assert [list(case["metrics"]) for case in run["cases"]] == [[], [], [], ["wall time"]]
    assert "hello from hang" in project.log_of(run, 1)
    assert str(project.results / run["id"]) in result.stdout
    assert nightbench.load_runs(project.root / "copy") == [run]
    assert not project.leftovers()


def test_a_worker_that_dies_or_hangs_costs_its_case_only(project):
    project.write(
        "suites/work.py", "import os\ndef setup(params, _):\n    os.kill(os.getpid(), params['n'])\n    return int"
    )
    for name, number, timeout in (("dies", signal.SIGSEGV, 300), ("hangs", signal.SIGSTOP, 1), ("works", 0, 300)):
        params = {"max_seconds": 0.1, "n": int(number)}
        project.write(
            f"suites/{name}.toml",
            {"workload": "function", "entry": "work.py:setup", "params": params, "timeout": timeout},
        )
    project.bench("--suite=dies", "--suite=hangs", "--suite=works").expect(6, "SIGSEGV")
    assert [case["status"] for case in project.runs()[0]["cases"]] == ["failed", "timeout", "ok"]


def test_parameters_are_arguments_and_never_reach_a_shell(project):
    script = "import os, sys; print(sys.argv[1:], os.environ['MODE'])"
    suite = project.script_suite(
        "echo", script, ["{text}", "{{text}}", '{"a": 1}'], params={"on": True}, env={"MODE": "{on}"}
    )
    run = project.bench(*suite, "--set", "text=$(touch x); y", "--json").expect(0).json
    assert """['$(touch x); y', '{text}', '{"a": 1}'] true""" in project.log_of(run)


def test_a_program_that_is_missing_fails_its_case(project):
    project.write("suites/gone.toml", {"workload": "command", "run": ["no-such-program"]})
    project.bench("--suite", "gone").expect(6, "cannot start no-such-program")


def test_secrets_reach_no_case_log_or_record(project, hub):
    hub.token = project.env["HF_TOKEN"] = "hf_very_secret_value"
    project.env["AWS_SECRET_ACCESS_KEY"] = "another/secret+value"
    script = """
        import os, sys, time
        print("seen:", [name for name in os.environ if name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY")])
        open(sys.argv[2] + "/dump.txt", "w").write(sys.argv[3])
        for letter in sys.argv[3]:
            os.write(1, letter.encode())
            time.sleep(0.01)
        sys.exit(os.path.basename(sys.argv[1]) + sys.argv[3])
    """
    suite = project.script_suite("leaky", script, ["{checkpoint}", "{out}", "{word}"], params={"model": "acme/tiny"})
    result = project.bench(*suite, "--set", f"word={hub.token}", "--json").expect(6, "model.pth***")
    assert "seen: []\n***" in project.log_of(result.json)
    assert hub.token not in result.output
    assert not project.files_containing(hub.token)


def test_a_plan_shows_every_step_and_changes_nothing(project, hub, index, gpus):
    add_wheel(index.folder / "simple", "torch", "2.13.0")

    def everything():
        return sorted(path for path in project.folder.rglob("*") if not {"__pycache__", "hf"} & set(path.parts))

    before = everything()
    flags = ["bench", "--set", "model=acme/tiny", "--set", "max_new_tokens=8", "--upload", "copy", "--clock", "1280"]
    phrases = ("torch==2.13.0", "model.safetensors", "model.pth", "1275 MHz", "compile=true", "upload to")
    project.invoke(*flags, "--plan").expect(0, *phrases)
    assert set(project.invoke("--dry", *flags, "--json").expect(0).json["plan"]) >= {"environment", "cases"}
    for task in (["download", "--model", "acme/tiny"], ["convert", "--model", "acme/tiny"], ["tune-gpu"], ["cleanup"]):
        project.invoke(*task, "--plan").expect(0, "Nothing was changed")
    assert everything() == before
    assert not hub.fetched("safetensors")


def test_upload_repeats_only_what_is_missing(project):
    run = project.bench(*project.script_suite("quick", "print(1)"), "--json").expect(0).json
    project.invoke("upload", "--run", "latest", "--to", "copy").expect(0, "files sent: 3")
    (project.root / "copy" / run["id"] / "lock").unlink()
    project.invoke("upload", "--run", run["id"], "--to", "copy").expect(0, "files sent: 1")
    project.invoke("upload", "--run", project.results / run["id"], "--to", "copy").expect(0, "already there")
    project.invoke("upload", "--run", run["id"][:-1], "--to", "copy").expect(2, f"Did you mean '{run['id']}'")


def test_a_bad_destination_is_found_before_the_benchmark(project):
    project.bench(*project.script_suite("quick", "print(1)"), "--upload", "tasks.py/runs").expect(7, "not a folder")
    assert not project.results.exists()


def test_a_damaged_or_newer_run_is_passed_over(project):
    run = project.bench(*project.script_suite("quick", "print(1)"), "--json").expect(0).json
    project.write("benchmark-results/cut/run.json", '{"format": 1, "id"')
    project.write("benchmark-results/newer/run.json", json.dumps(run | {"format": 2}))
    with pytest.warns(UserWarning, match="damaged|newer nightbench") as caught:
        assert project.runs() == [run]
    assert len(caught) == 2


def test_a_terminal_gets_colour_and_a_progress_bar(project, hub):
    ours, theirs = pty.openpty()
    project.env["TERM"] = "xterm"
    project.invoke("download", "--model", "acme/tiny", stdout=theirs).expect(0)
    os.close(theirs)
    shown = os.read(ours, 65536)
    os.close(ours)
    assert b"\x1b[1m==> Checkpoint" in shown
    assert b"model.safetensors" in shown
