"""`nightbench.chain()`."""

import signal
import sys

import psutil
import pytest

import nightbench
from support.in_process import inside
from support.project import wait_until
from support.scenario import Scenario


@pytest.fixture
def here(project):
    with inside(project):
        yield project
    assert not project.leftovers()


def appending(word):
    return ["sh", "-c", f"echo {word} >> notes"]


@pytest.mark.in_process
def test_methods_return_documents_and_raise_failures_with_theirs(here):
    here.script_suite("steps", "import sys; sys.exit(int(sys.argv[1]))", ["{code}"], params={"code": 0})
    with nightbench.chain() as night:
        with pytest.raises(TypeError, match="siute"):
            night.bench(siute="steps")
        assert not here.state.exists()
        run = night.bench(python=sys.executable, suite="steps")
        assert night.upload(to=here.root / "copy")["uploads"][0]["run"] == run["id"]
        with pytest.raises(nightbench.Failure, match="1 of 1 cases failed") as caught:
            night.bench(python=sys.executable, suite=["steps"], set="code=3")
        assert (caught.value.exit_code, [run, caught.value.result]) == (6, here.runs())
        with pytest.raises(nightbench.Failure, match="Did you mean") as caught:
            night.bench(suite="stpes")
        assert (caught.value.exit_code, caught.value.result) == (2, None)
        with pytest.raises(nightbench.Failure, match="it has made none"):
            night.upload(to="copy")
    with pytest.raises(RuntimeError, match="inside"):
        night.check()


@pytest.mark.in_process
def test_deferred_commands_run_last_first_after_the_programs_own_exception(here):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ZeroDivisionError), nightbench.chain() as night:
        night.defer(appending("first"))
        night.cleanup()
        night.defer(appending("second"))
        night.run(appending("ran"))
        assert signal.getsignal(signal.SIGTERM) == handler
        raise ZeroDivisionError
    assert (here.root / "notes").read_text().split() == ["ran", "second", "first"]


@pytest.mark.in_process
def test_a_deferred_command_that_fails_stays_owed(here):
    with pytest.raises(nightbench.Failure, match="rm absent") as caught, nightbench.chain() as night:
        night.defer(appending("done"))
        night.defer(["rm", "absent"])
    assert (caught.value.exit_code, (here.root / "notes").read_text()) == (8, "done\n")
    here.write("absent", "")
    assert "run `rm absent`" in here.invoke("cleanup", cwd=here.folder).expect(0).stdout


@pytest.mark.in_process
def test_a_started_daemon_outlives_the_tasks_and_not_the_chain(here, capfd):
    with nightbench.chain() as night:
        night.start(
            ["sh", "-c", "echo key $API_KEY; setsid sleep 300 & echo $! > new; mv new pid"],
            env={"API_KEY": "hush-hush"},
        )
        wait_until((here.root / "pid").exists)
        server = psutil.Process(int((here.root / "pid").read_text()))
        night.start(["false"])
        here.script_suite("quick", "")
        night.bench(python=sys.executable, suite="quick")
        night.cleanup()
        assert server.is_running()
    assert not server.is_running()
    said = capfd.readouterr().err
    assert "key ***" in said
    assert "false, started beside the chain, exited with code 1" in said


@pytest.mark.in_process
def test_a_bad_command_is_named(here):
    with nightbench.chain() as night:
        with pytest.raises(TypeError, match="list of words"):
            night.defer("rm -r data")
        with pytest.raises(nightbench.Failure, match="no such program"):
            night.start(["./serve"])
        with pytest.raises(nightbench.Failure, match="exited with code 3\nsorry"):
            night.run(["sh", "-c", "echo sorry; exit 3"])


@pytest.mark.parametrize(
    ("phase", "number", "code"),
    [("tuning", signal.SIGKILL, -9), ("measuring", signal.SIGKILL, -9), ("measuring", signal.SIGTERM, 143)],
)
def test_however_the_program_ends_all_is_undone(project, gpus, phase, number, code):
    scenario = Scenario(project, "chain").hold_in(phase)
    assert (project.root / "borrowed").exists() == (phase == "measuring")
    scenario.send(number, "chain")
    scenario.finish().expect(code)
    scenario.assert_clean()


def test_after_both_guardians_are_killed_too_cleanup_undoes_all(project, gpus):
    scenario = Scenario(project, "chain").hold_in("measuring")
    doomed = [psutil.Process(scenario.process.pid), *project.processes("nightbench.tasks.guardian")]
    for action in ("suspend", "kill"):
        for process in doomed:
            getattr(process, action)()
    scenario.finish()
    assert scenario.leaks()
    project.invoke("cleanup").expect(0, "rm -f borrowed")
    scenario.assert_clean()
