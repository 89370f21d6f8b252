"""A `function` suite's baseline, ranks, own metrics and teardown, on real torch."""

import statistics

import pytest

pytestmark = [pytest.mark.in_process, pytest.mark.slow, pytest.mark.usefixtures("probe_in_process")]


def suite(project, script, **keys):
    return project.function_suite(script, max_seconds=0.2, **keys)


def median(case, metric):
    return statistics.median(case["metrics"][metric]["samples"])


def test_implementations_take_turns_with_their_baseline_and_are_checked_against_it(project, worker_in_process):
    script = """
        import os, time, torch
        def setup(params, device):
            if (params["impl"], params["n"]) == ("eager", 9):
                raise MemoryError("too large")
            x = torch.rand(params["n"])
            def run():
                time.sleep(0.05 if params["impl"] == "eager" else 0.002)
                return x + (params["impl"] == "wrong")
            def teardown():
                with open("torn", "a") as file:
                    print(params["impl"], file=file)
            own = {"wait_ms": int(os.environ["WAIT"]), "loss": x[0]}
            return {"run": run, "teardown": teardown, "metrics": lambda: own}
    """
    left_out = [{"impl": "wrong", "n": 9}, {"impl": "eager", "n": 9}]
    matrix = {"n": [4, 9], "impl": ["mine", "eager", "wrong"], "exclude": left_out}
    flags = suite(
        project,
        script,
        baseline={"impl": "eager"},
        matrix=matrix,
        env={"WAIT": 7},
        metrics={"loss": {"better": "none"}},
    )
    result = project.bench(*flags).expect(6, "differs from the baseline", "the baseline does not run: too large")
    mine, eager, wrong, large = result.json["cases"]
    assert [case["status"] for case in (mine, eager, wrong, large)] == ["ok", "ok", "failed", "ok"]
    assert (median(mine, "speedup") > 2, median(mine, "baseline time") >= 50, mine["details"]["checked"]) == (True,) * 3
    assert "speedup" not in eager["metrics"] | large["metrics"]
    assert mine["metrics"]["wait_ms"] == {"unit": "ms", "better": "lower", "samples": [7]}
    assert mine["metrics"]["loss"]["better"] is None
    assert (project.root / "suites/torn").read_text().split()[:2] == ["mine", "eager"]
    header, small, _ = (line.split() for line in result.stderr.splitlines() if line.startswith(("suite ", "own  ")))
    assert (header, small[:2], small[-1]) == (
        ["suite", "n", "eager", "(baseline)", "mine", "wrong"],
        ["own", "4"],
        "failed",
    )


RANKS = """
    import os, time, torch, torch.distributed as dist
    def setup(params, device):
        rank, total, calls = dist.get_rank(), torch.ones(1), []
        dist.all_reduce(total)
        def run():
            calls.append(1)
            if rank == 1 and len(calls) == 4:
                {"dies": lambda: os._exit(3), "raises": lambda: 1 / 0, "well": lambda: None}[params["ending"]]()
            time.sleep(0.03 * rank)
        return {"run": run, "metrics": lambda: {"ranks": total}}
"""


def test_a_call_takes_as_long_as_its_slowest_rank_and_a_rank_that_fails_is_named(project):
    flags = suite(project, RANKS, processes=2, matrix={"ending": ["well", "dies", "raises"]})
    well, dies, raises = project.bench(*flags).expect(6).json["cases"]
    assert (well["status"], median(well, "time") >= 30, median(well, "ranks"), well["params"]["processes"]) == (
        "ok",
        True,
        2,
        2,
    )
    assert "rank 1 died with the exit code 3" in dies["error"]
    assert "rank 1: ZeroDivisionError" in raises["error"]
    assert not project.leftovers()


def test_a_rank_that_hangs_costs_the_case_its_timeout_and_leaves_no_process(project):
    script = (
        "import os, time\ndef setup(params, device):\n    time.sleep(600 * int(os.environ['RANK']))\n    return int"
    )
    [case] = project.bench(*suite(project, script, processes=2, timeout=8)).expect(6).json["cases"]
    assert (case["status"], project.leftovers()) == ("timeout", [])


def test_a_baseline_that_is_no_case_is_refused(project):
    flags = suite(project, "", baseline={"impl": "eagre"}, matrix={"impl": ["eager", "mine"]})
    project.bench(*flags).expect(2, "Did you mean 'eager'?")
