"""A suite's [server], in `bench` and in `compare`."""

import signal
import sys
from contextlib import suppress
from itertools import groupby

import psutil
import pytest

import nightbench
from nightbench.guard.readiness import free_port
from nightbench.model.driver import Driver, Gpu, Inventory, Usage
from nightbench.workloads import server as one_server
from support.in_process import inside
from support.project import commit_all, wait_until
from support.served import SERVER, Served

pytestmark = pytest.mark.slow
in_process = pytest.mark.in_process


@pytest.fixture
def served(project):
    yield (served := Served(project))
    wait_until(lambda: not project.leftovers())
    assert not served.ports_in_use()


def verdicts(result, metric="latency_ms"):
    return [verdict["verdict"] for verdict in result.json["verdicts"] if verdict["metric"] == metric]


def turns(served):
    return [name for name, _ in groupby(event["name"] for event in served.events())]


@in_process
def test_one_start_serves_the_cases_that_share_its_parameters(project, served):
    served.behave(megabytes=60)
    suite = served.command_suite([1, 2], SERVER | {"run": [*SERVER["run"], "{size}"]}, matrix={"size": ["s", "l"]})
    run = project.bench(*suite, "--json").expect(0).json
    assert [event["event"] for event in served.events()] == ["start", "1", "2"] * 2
    assert [case["name"] for case in run["cases"]][:2] == ["level=1,size=s", "level=1,size=l"]
    logs = [(project.results / run["id"] / case["details"]["server_log"]).read_text() for case in run["cases"]]
    assert [log.splitlines()[1] for log in logs] == ["loading s", "loading l"] * 2
    metrics = run["cases"][0]["metrics"]
    assert [name for name, metric in metrics.items() if metric["better"]] == ["latency_ms"]
    assert metrics["server memory"]["samples"][0] > 0.06
    assert metrics["server start-up"]["samples"][0] > 0 < metrics["wall time"]["samples"][0]


@in_process
def test_a_function_finds_the_port_in_its_parameters(project, served):
    script = """
        from urllib.request import urlopen
        def setup(params, device):
            return {"run": lambda: urlopen(params["url"]).read(), "metrics": lambda: {"output_tokens": 7}}
    """
    server, params = {"run": SERVER["run"]}, {"url": "http://127.0.0.1:{port}/work/1"}
    [case] = project.bench(*project.function_suite(script, 0.05, server=server, params=params)).expect(0).json["cases"]
    assert case["params"]["url"] == params["url"]
    assert case["metrics"]["time"]["better"] == "lower"
    assert case["output"]["calls"]
    assert case["output"]["work"] == {"output tokens": 7}
    assert len(served.events("start")) == 1 < len(served.events("1"))


@in_process
@pytest.mark.parametrize(
    ("mood", "statuses", "starts", "error"),
    [
        ({"crashes": True}, "failed failed", 2, "exited with code 1 before it was ready: no such model"),
        ({"never_ready": True}, "failed failed", 2, "was not ready after 2 s (http://127.0.0.1:"),
        ({"dies_at": "1", "has_engine": True}, "failed ok", 2, "exited with code 3 under load: the engine is dead"),
        ({"dies_at": "1", "last_words": "CUDA out of memory"}, "oom ok", 2, "out of memory"),
        ({"sticks_at": "1"}, "failed ok", 2, "stopped being ready under load"),
    ],
)
def test_a_bad_server_fails_the_case_and_is_started_again(project, served, monkeypatch, mood, statuses, starts, error):
    monkeypatch.setattr(one_server, "_RECOVERY_SECONDS", 1 if "sticks_at" in mood else 10)
    served.behave(**mood)
    patience = ["--set", "server.timeout=2"] if "never_ready" in mood else []
    result = project.bench(*served.command_suite([1, 2]), *patience, "--json").expect(6, error, "the server's log")
    assert [case["status"] for case in result.json["cases"]] == statuses.split()
    assert "The end of its log:\nloading" in result.json["cases"][0]["error"]
    assert len(served.events("start")) == starts


@in_process
def test_a_client_that_would_wait_for_ever_ends_with_its_server(project, served):
    served.behave(dies_at="1")
    script = """
        import socket, sys, time
        socket.create_connection(("127.0.0.1", int(sys.argv[1]))).sendall(b"GET /work/1 HTTP/1.0\\r\\n\\r\\n")
        time.sleep(3600)
    """
    project.bench(*project.script_suite("hang", script, ["{port}"], server=SERVER)).expect(6, "under load")


@in_process
@pytest.mark.parametrize(
    ("server", "error"),
    [
        (None, "{port}. It needs a [server] table"),
        ({"ready": SERVER["ready"]}, "server.run"),
        (SERVER | {"ready": "127.0.0.1:{port}"}, "should be http://HOST:PORT/PATH"),
        (SERVER | {"ready": "http://127.0.0.1:8000/"}, "{port} belongs both"),
        (SERVER | {"run": ["serve", "{prot}"]}, "unknown placeholder {prot}. Did you mean 'port'"),
        (SERVER | {"run": ["serve"]}, "{port} belongs both"),
        (SERVER | {"run": ["serve", "{port}", "{levle}"]}, "Did you mean 'level'"),
    ],
)
def test_a_mistake_is_refused_before_anything_starts(project, server, error):
    keys = {"server": server} if server else {}
    project.bench(*project.script_suite("load", "", ["{port}"], params={"level": 1}, **keys)).expect(2, error)


@pytest.mark.parametrize("guardians_too", [False, True])
def test_kill_9_leaves_no_server(project, served, guardians_too):
    served.behave(has_engine=True)
    suite = project.script_suite("wait", "import time; time.sleep(600)", server=SERVER)
    process = project.start("nightbench", "bench", "--python", sys.executable, *suite)
    wait_until(lambda: project.processes("wait.py"))
    assert served.ports_in_use()
    victims = [psutil.Process(process.pid), *(project.processes("tasks.guardian") if guardians_too else ())]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for victim in victims:
            victim.send_signal(number)
    project.finish(process)
    if guardians_too:
        project.invoke("cleanup").expect(0)


@in_process
def test_each_side_has_its_own_server_and_the_other_sleeps(project, served):
    served.command_suite()
    result = served.compare({"spins": True}, {"token_ms": 2.4, "spins": True}).expect(9, "in 4 starts of each server")
    assert verdicts(result) == ["regressed"] * 3
    assert "the benchmark itself differs" not in result.output
    assert len({event["pid"] for event in served.events("start")}) == 8
    # A server that spins while the other is asked would cut that one's turn in many pieces.
    assert 2 * 4 < len(turns(served)) <= 2 * 3 * len(served.events("1"))


@in_process
def test_a_server_imports_the_project_from_its_own_commit(project, served):
    project.write("src/engine/__init__.py", "SLOWER = 1")
    project.write(
        "suites/serve.py",
        (project.root / "suites/serve.py")
        .read_text()
        .replace("\nnote(", "\nimport engine\nTOKEN_SECONDS *= engine.SLOWER\nnote("),
    )
    served.command_suite([1], env={"PYTHONPATH": str(project.root / "src")})
    commit_all(project.root)
    project.write("src/engine/__init__.py", "SLOWER = 2.0")
    result = project.invoke("compare", "--python", sys.executable, "--base", "git:HEAD", "--suite", "load").expect(9)
    assert "+100.0%" in result.stdout
    assert [run["cases"][0]["code"]["origins"]["engine"] for run in project.runs()] == ["src/engine/__init__.py"] * 2


@in_process
def test_equal_servers_are_the_same_and_less_work_is_no_gain(project, served):
    served.command_suite([1])
    assert verdicts(served.compare({}, {}).expect(0)) == ["same"]
    assert len(served.events("start")) == 6
    result = served.compare({}, {"token_ms": 0.2, "tokens": 10}).expect(9, "output tokens are 10 instead of 100")
    assert (verdicts(result), verdicts(result, "output")) == (["inconclusive"], ["changed"])
    assert "not comparable: the work differs" in result.output


@in_process
@pytest.mark.parametrize("start", [2, 4])
def test_a_crash_by_chance_is_not_put_down_to_the_other_server(project, served, start):
    served.command_suite([1])
    result = served.compare({"crashes_at_start": start}, {"crashes_at_start": start})
    assert "one after the other" not in result.output
    assert [case["status"] for run in project.runs() for case in run["cases"]].count("failed") == 1


class SmallCard(Driver):
    """Each live server holds most of it."""

    def __init__(self, served):
        self._served = served

    def inventory(self):
        return Inventory([Gpu(0, "small-0", "Small", 10 * 10**9)], "1")

    def usage(self, uuid):
        alive = 0
        for event in self._served.events("start"):
            with suppress(psutil.Error):
                alive += psutil.Process(event["pid"]).status() != psutil.STATUS_ZOMBIE
        return Usage([], 0, alive * 6 * 10**9, 10**10, 0)


@in_process
@pytest.mark.parametrize("obstacle", ["card", "lock", "port"])
def test_servers_that_cannot_both_be_up_alternate(project, served, obstacle):
    mood = {"lock": str(project.folder / "lock")} if obstacle == "lock" else {}
    served.command_suite([1, 2], params={"port": free_port()} if obstacle == "port" else {})
    if obstacle == "card":
        project.driver = SmallCard(served)
    result = served.compare(mood, mood | {"token_ms": 4}, 600, "--tune", "off")
    result.expect(9, "one after the other", "do not fit in memory" if obstacle == "card" else "beside the first")
    assert verdicts(result) == ["regressed"] * 2
    assert len(served.events("start")) <= 2 * 3 + 3  # finding a lock or a port costs up to three
    if obstacle == "card":
        case = project.runs()[0]["cases"][0]
        assert case["metrics"]["server GPU memory"]["samples"] == [6]
        assert case["telemetry"]["gpus"][0]["memory_used_bytes"][0] == 6 * 10**9


@in_process
def test_a_chain_can_wait_for_its_server(project, served):
    port, folder = free_port(), project.root / "suites"
    line, ready = [sys.executable, "serve.py", port], f"http://127.0.0.1:{port}/health"
    with inside(project), nightbench.chain() as night:
        served.behave(crashes=True)
        with pytest.raises(nightbench.Failure, match="exited with code 1\nloading\nno such model"):
            night.start(line, cwd=folder, ready=ready)
        served.behave(never_ready=True)
        with pytest.raises(nightbench.Failure, match="not ready after 1 s"):
            night.start(line, cwd=folder, ready=ready, timeout=1)
        served.behave()
        night.start(line, cwd=folder, ready=ready)
        assert served.ports_in_use()
        with pytest.raises(nightbench.Failure, match="already listens"):
            night.start(line, cwd=folder, ready=ready)
