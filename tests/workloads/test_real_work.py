"""The number is the work: what a call leaves undone, does only once or does only now and then, on real torch."""

import statistics
import sys

import pytest

from support.project import commit_all
from support.quick_sides import bare_python, use_small_torch

pytestmark = [pytest.mark.in_process, pytest.mark.slow, pytest.mark.usefixtures("probe_in_process")]


def suite(project, script, **keys):
    return project.function_suite(script, max_seconds=0.1, **keys)


def by_kind(result):
    return {case["params"]["kind"]: case for case in result.json["cases"]}


def milliseconds(case, metric="time"):
    return statistics.median(case["metrics"][metric]["samples"])


def test_a_call_that_returns_before_its_work_is_done_is_timed_to_its_end(project, worker_in_process):
    script = """
        import asyncio, concurrent.futures, time
        def work(*_):
            time.sleep(0.02)
            return 7
        async def coroutine():
            await asyncio.sleep(0.02)
            return 7
        def generator():
            yield work()
        async def stream():
            yield await coroutine()
        async def setup(params, device):
            pool = concurrent.futures.ThreadPoolExecutor(1)
            others = {"map": lambda: map(work, [1]), "future": lambda: pool.submit(work), "wrapped": lambda: stream()}
            others |= {"nested": lambda: [1, generator()], "futures": lambda: {"all": [pool.submit(work)]}}
            run = others.get(params["kind"]) or globals()[params["kind"]]
            return {"run": run, "reference": coroutine, "teardown": pool.shutdown}
    """
    kinds = ["coroutine", "generator", "stream", "map", "future", "wrapped", "nested", "futures"]
    cases = by_kind(project.bench(*suite(project, script, matrix={"kind": kinds})).expect(6))
    assert "returned a generator among its values" in cases.pop("nested")["error"]
    assert "returned a Future among its values" in cases.pop("futures")["error"]
    assert {kind: milliseconds(case) >= 20 for kind, case in cases.items()} == dict.fromkeys(kinds[:-2], True)


def test_a_harness_that_would_time_only_the_making_of_a_coroutine_fails_the_case(project):
    project.env.pop("PYTEST_XDIST_WORKER", None)
    project.write("tests/test_lazy.py", "async def work(): pass\ndef test_it(benchmark): benchmark(work)")
    project.write("benchmarks/__init__.py", "async def time_awaits(): pass\ndef time_yields(): yield")
    for name in ("pytest-benchmark", "asv"):
        project.write(f"suites/{name}.toml", {"workload": name})
    cases = project.bench("--suite=pytest-benchmark", "--suite=asv", "--json").json["cases"]
    assert ["never runs" in case["error"] for case in cases] == [True] * 3


FIRST_CALLS = """
    import functools, time, torch
    from lib import in_the_project
    remembered = functools.cache(lambda: time.sleep(0.05))
    def setup(params, device):
        kind, x, items = params["kind"], torch.full([4], 9.0), iter(range(5))
        def clips():
            if x.max() > 1:
                time.sleep(0.05)
            x.clamp_(max=1)
        def drains():
            for _ in items:
                time.sleep(0.01)
        def starts_a_library():
            x + 1
            if not hasattr(time, params["mark"]):
                setattr(time, params["mark"], time.sleep(0.05))
        if kind == "is_reset":
            return {"run": clips, "reset": lambda: x.fill_(9)}
        return (locals() | globals())[kind]
"""


def test_work_that_only_the_first_call_has_is_flagged_and_a_librarys_start_is_not(project, worker_in_process):
    project.write("lib.py", "import functools, time\nin_the_project = functools.cache(lambda: time.sleep(0.05))")
    kinds = ["clips", "drains", "remembered", "in_the_project", "starts_a_library", "is_reset"]
    result = project.bench(*suite(project, FIRST_CALLS, matrix={"kind": kinds}, params={"mark": "has_started"}))
    result.expect(0, "Restore its input in `reset`", "starts_a_library: the first call took")
    assert [kind for kind, case in by_kind(result).items() if "first-call" in case["flags"]] == kinds[:4]


def test_a_comparison_of_calls_without_work_proves_nothing(project):
    use_small_torch(project)
    script = "import time\ndef setup(p, d):\n    left = [0.05]\n    return lambda: left and time.sleep(left.pop())"
    flags = suite(project, script)
    commit_all(project.root)
    result = project.invoke("compare", "--python", bare_python(project), "--base=git:HEAD", *flags, "--metric=time")
    result.expect(6, "nothing was compared", "the first call has work that later ones lack")


STALLS = """
    import itertools, time, lib
    def setup(params, device):
        calls = itertools.count(1)
        return lambda: time.sleep(lib.seconds(next(calls)))
"""


def test_a_stall_on_every_eighth_call_is_a_slowdown(project):
    use_small_torch(project)
    project.write("lib.py", "seconds = lambda call: 0.006")
    flags = ["--python", bare_python(project), *suite(project, STALLS, params={"max_seconds": 0.3})]
    commit_all(project.root)
    project.write("lib.py", "seconds = lambda call: 0.006 + 0.1 * (call % 8 == 0)")
    [case] = project.invoke("bench", *flags).expect(0, "recurring stalls").json["cases"]
    assert milliseconds(case) > 14
    verdict = project.invoke("compare", *flags, "--base=git:HEAD", "--budget=1m", "--metric=time").expect(9).json
    assert verdict["verdicts"][0]["ratio"] > 1.8


def test_calls_that_get_slower_are_flagged(project):
    use_small_torch(project)
    project.write("lib.py", "seconds = lambda call: 0.002 * call")
    flags = ["--python", bare_python(project), *suite(project, STALLS, params={"max_seconds": 1.5})]
    project.invoke("bench", *flags).expect(0, "drifting: the calls got steadily slower")


def test_compiled_code_that_runs_eagerly_is_flagged_and_a_graph_break_is_not(project, worker_in_process):
    script = """
        import torch
        def broken(graph, inputs):
            raise RuntimeError("no such kernel")
        def breaks(x, word):
            x = x + 1
            print(end="")
            return x * 2
        def gives_up(x, word):
            for _ in range(2):
                x = x + 1
                print(end="")
            return x
        def setup(params, device):
            kind, x = params["kind"], torch.ones(2)
            torch._dynamo.utils.clear_compilation_metrics()
            function = globals().get(kind) or (lambda x, word: x + len(word))
            compiled = torch.compile(function, backend=broken if kind == "error" else "eager")
            for length in range(12 if kind == "limit" else 1):
                compiled(x, "a" * length)
            return lambda: compiled(x, "a" * length)
    """
    flags = suite(project, script, matrix={"kind": ["limit", "error", "gives_up", "breaks", "whole"]})
    with sys.modules["torch._dynamo.config"].patch(suppress_errors=True):  # monkeypatch would delete it afterwards
        cases = project.bench(*flags).json["cases"]
    limit, error, gives_up, *fine = (case["flags"].get("eager") for case in cases)
    assert ("recompile limit" in limit, "no such kernel" in error, "no graph" in gives_up) == (True,) * 3
    assert fine == [None, None]


def test_neither_a_baseline_nor_its_rival_meets_the_others_set_up(project):
    script = """
        import os, time, torch
        def setup(params, device):
            is_mine = params["impl"] == "mine"
            if is_mine:
                torch.nn.Identity.forward = lambda self, x: x
            elif torch.nn.Identity.forward.__name__ == "forward":
                torch.nn.Identity.forward = lambda self, x: time.sleep(0.03) or x
            torch.set_float32_matmul_precision(wanted := "medium" if is_mine else "highest")
            def run():
                assert torch.get_float32_matmul_precision() == wanted
                return torch.nn.Identity()(torch.ones(2))
            return run
    """
    flags = suite(project, script, baseline={"impl": "eager"}, matrix={"impl": ["eager", "mine"]})
    [mine] = project.bench(*flags, "--only=impl=mine").expect(0).json["cases"]
    assert (milliseconds(mine, "baseline time") >= 30, milliseconds(mine, "speedup") > 3) == (True, True)
    assert not project.leftovers()


@pytest.mark.parametrize(("calls", "code", "said"), [(1, 0, "the baseline does not run"), (3, 6, "process died")])
def test_a_baseline_that_crashes_leaves_nothing_stopped(project, calls, code, said):
    use_small_torch(project)
    script = f"""
        import itertools, os
        def setup(params, device):
            count = itertools.count(1)
            return lambda: os._exit(3) if (params["impl"], next(count)) == ("eager", {calls}) else None
    """
    flags = suite(project, script, baseline={"impl": "eager"}, matrix={"impl": ["eager", "mine"]}, timeout=60)
    project.invoke("bench", "--python", bare_python(project), *flags, "--only=impl=mine").expect(code, said)
    assert not project.leftovers()
